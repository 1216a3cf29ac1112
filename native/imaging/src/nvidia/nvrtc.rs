//! Compiles a user's CUDA C with NVRTC, NVIDIA's run-time compiler.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use gpu_mat_core::{Reason, Result};

use super::loader::functions;

type Raw = *mut c_void;
type Text = *const c_char;

functions! {
    Nvrtc in "nvrtc" or "GPU_MAT_NVRTC":
    nvrtcCreateProgram(*mut Raw, Text, Text, c_int, *const Text, *const Text);
    nvrtcDestroyProgram(*mut Raw);
    nvrtcAddNameExpression(Raw, Text);
    nvrtcCompileProgram(Raw, c_int, *const Text);
    nvrtcGetLoweredName(Raw, Text, *mut Text);
    nvrtcGetProgramLogSize(Raw, *mut usize);
    nvrtcGetProgramLog(Raw, *mut u8);
    nvrtcGetPTXSize(Raw, *mut usize);
    nvrtcGetPTX(Raw, *mut u8);
    nvrtcGetCUBINSize(Raw, *mut usize);
    nvrtcGetCUBIN(Raw, *mut u8);
    nvrtcGetNumSupportedArchs(*mut c_int);
    nvrtcGetSupportedArchs(*mut c_int);
}

pub struct Compiled {
    pub ptx: Vec<u8>,
    /// Machine code, which is preferred because it also loads on a driver that is older than NVRTC.
    /// It is empty if the GPU is too new for NVRTC to know.
    pub cubin: Vec<u8>,
    pub symbol: CString,
}

pub fn compile(
    source: &[u8],
    name: &[u8],
    options: &[Vec<u8>],
    capability: c_int,
) -> Result<Compiled> {
    let text = |bytes: &[u8]| {
        CString::new(bytes).map_err(|_| Reason::Argument.because("expected text with no zero byte"))
    };
    let (api, source, name, mut program) = (Nvrtc::get()?, text(source)?, text(name)?, null_mut());
    let target = target(api, capability);
    let options = [target.as_bytes()]
        .into_iter()
        .chain(options.iter().map(Vec::as_slice))
        .map(text)
        .collect::<Result<Vec<_>>>()?;
    let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    // SAFETY: every text ends in a zero and outlives the program, which is destroyed last. Each
    // output has the size that NVRTC has asked for.
    unsafe {
        if (api.nvrtcCreateProgram)(
            &mut program,
            source.as_ptr(),
            c"kernel.cu".as_ptr(),
            0,
            null(),
            null(),
        ) != 0
        {
            return Err(Reason::Compile.because("NVRTC cannot make a program"));
        }
        let output = |size: unsafe extern "C" fn(Raw, *mut usize) -> c_int,
                      get: unsafe extern "C" fn(Raw, *mut u8) -> c_int| {
            let mut len = 0;
            size(program, &mut len);
            let mut bytes = vec![0; len];
            if len > 0 {
                get(program, bytes.as_mut_ptr());
            }
            bytes
        };
        let mut symbol = null();
        let compiled = (api.nvrtcAddNameExpression)(program, name.as_ptr()) == 0
            && (api.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr()) == 0
            && (api.nvrtcGetLoweredName)(program, name.as_ptr(), &mut symbol) == 0;
        let result = if compiled {
            let (ptx, cubin) = (
                output(api.nvrtcGetPTXSize, api.nvrtcGetPTX),
                output(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
            );
            Ok(Compiled { ptx, cubin, symbol: CStr::from_ptr(symbol).into() })
        } else {
            let log = output(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog);
            let log = String::from_utf8_lossy(&log);
            Err(Reason::Compile.because(format!(
                "{name:?} does not compile:\n{}",
                log.trim_end_matches(['\0', '\n'])
            )))
        };
        (api.nvrtcDestroyProgram)(&mut program);
        result
    }
}

/// The option that asks for this GPU's machine code. If NVRTC does not know the GPU, it asks for
/// the newest PTX that the GPU can run.
fn target(api: &Nvrtc, capability: c_int) -> String {
    let mut count = 0;
    // SAFETY: the list has the length that NVRTC has asked for.
    let known = unsafe {
        (api.nvrtcGetNumSupportedArchs)(&mut count);
        let mut known = vec![0; count as usize];
        (api.nvrtcGetSupportedArchs)(known.as_mut_ptr());
        known
    };
    match known.into_iter().filter(|&it| it <= capability).max() {
        Some(older) if older < capability => format!("--gpu-architecture=compute_{older}"),
        _ => format!("--gpu-architecture=sm_{capability}"),
    }
}

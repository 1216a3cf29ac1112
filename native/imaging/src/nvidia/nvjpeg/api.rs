//! nvJPEG's decoders and encoder. Each has a handle and a stream of its own, and is kept until
//! a failure spoils it.

mod decoder;
mod encoder;

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;

use gpu_mat_core::{Device, Error, Mat, Reason, Result, Stream};

use super::Mode;
use crate::library::functions;
pub use decoder::Decoder;
pub use encoder::Encoder;

type Raw = *mut c_void;

/// `nvjpegImage_t`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Planes {
    address: [u64; 4],
    pitch: [u64; 4],
}

impl Planes {
    /// Of a mat whose pixels are packed.
    pub fn of(mat: &Mat) -> Result<Self> {
        Ok(Self { address: [mat.address()?, 0, 0, 0], pitch: [mat.layout.strides()[0], 0, 0, 0] })
    }
}

functions! {
    Api in "nvjpeg" or "GPU_MAT_NVJPEG":
    nvjpegCreateEx(c_int, Raw, Raw, c_uint, *mut Raw);
    nvjpegGetHardwareDecoderInfo(Raw, *mut c_uint, *mut c_uint);
    nvjpegJpegStateCreate(Raw, *mut Raw);
    nvjpegJpegStreamCreate(Raw, *mut Raw);
    nvjpegJpegStreamParseHeader(Raw, *const u8, usize, Raw);
    nvjpegJpegStreamGetFrameDimensions(Raw, *mut c_uint, *mut c_uint);
    nvjpegDecodeBatchedSupported(Raw, Raw, *mut c_int);
    nvjpegDecodeBatchedInitialize(Raw, Raw, c_int, c_int, c_int);
    nvjpegDecodeBatched(Raw, Raw, *const *const u8, *const usize, *mut Planes, Raw);
    nvjpegDecoderCreate(Raw, c_int, *mut Raw);
    nvjpegDecoderStateCreate(Raw, Raw, *mut Raw);
    nvjpegBufferPinnedCreate(Raw, Raw, *mut Raw);
    nvjpegBufferDeviceCreate(Raw, Raw, *mut Raw);
    nvjpegStateAttachPinnedBuffer(Raw, Raw);
    nvjpegStateAttachDeviceBuffer(Raw, Raw);
    nvjpegDecodeParamsCreate(Raw, *mut Raw);
    nvjpegDecodeParamsSetOutputFormat(Raw, c_int);
    nvjpegJpegStreamParse(Raw, *const u8, usize, c_int, c_int, Raw);
    nvjpegDecodeJpeg(Raw, Raw, Raw, Raw, *mut Planes, Raw, Raw);
    nvjpegEncoderStateCreate(Raw, *mut Raw, Raw);
    nvjpegEncoderParamsCreate(Raw, *mut Raw, Raw);
    nvjpegEncoderParamsSetQuality(Raw, c_int, Raw);
    nvjpegEncoderParamsSetSamplingFactors(Raw, c_int, Raw);
    nvjpegEncodeImage(Raw, Raw, Raw, *const Planes, c_int, c_int, c_int, Raw);
    nvjpegEncodeYUV(Raw, Raw, Raw, *const Planes, c_int, c_int, c_int, Raw);
    nvjpegEncodeRetrieveBitstream(Raw, Raw, *mut u8, *mut usize, Raw);
    nvjpegDestroy(Raw);
    nvjpegJpegStateDestroy(Raw);
    nvjpegJpegStreamDestroy(Raw);
    nvjpegDecoderDestroy(Raw);
    nvjpegDecodeParamsDestroy(Raw);
    nvjpegBufferPinnedDestroy(Raw);
    nvjpegBufferDeviceDestroy(Raw);
    nvjpegEncoderStateDestroy(Raw);
    nvjpegEncoderParamsDestroy(Raw);
}

/// Without it, colour edges differ from libjpeg's.
const INTERPOLATE_CHROMA: c_uint = 1 << 5;

/// With too little free memory to start the engines, nvJPEG reports that the GPU has none.
const LEAST_FREE_BYTES: usize = 64 << 20;

/// Calls a function and checks its status. Needs an `unsafe` block around it.
macro_rules! nv {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        $crate::jpeg::nvjpeg::check(stringify!($function), ($api.$function)($($argument),*))
    };
}
use nv;

/// Makes an object that a session will destroy. `_` stands for where the function puts it. Needs an
/// `unsafe` block around it.
macro_rules! make {
    ($session:ident, $create:ident($($before:expr),*; _ $(, $after:expr)*), $destroy:ident) => {{
        let mut made = std::ptr::null_mut();
        nv!($session.api, $create($($before,)* &mut made $(, $after)*)).map(|()| {
            $session.objects.push((made, $session.api.$destroy));
            made
        })
    }};
}
use make;

/// Whether a failure to make a session says that this machine cannot have one. A shortage of memory
/// has several names, so this lists the others.
pub fn is_unsupported(error: &Error) -> bool {
    let names = ["INVALID_PARAMETER", "ARCH_MISMATCH", "IMPLEMENTATION_NOT_SUPPORTED"];
    Api::get().is_err() || has_status(error, &names)
}

/// Whether a call failed midway, so that its session's buffers may be half made.
pub fn spoils_session(error: &Error) -> bool {
    has_status(error, &["ALLOCATOR_FAILURE", "EXECUTION_FAILED", "INTERNAL_ERROR"])
}

fn has_status(error: &Error, names: &[&str]) -> bool {
    error.message.split_once(" gave ").is_some_and(|(_, name)| names.contains(&name))
}

fn check(call: &str, status: c_int) -> Result<()> {
    const NAMES: [&str; 10] = [
        "NOT_INITIALIZED",
        "INVALID_PARAMETER",
        "BAD_JPEG",
        "JPEG_NOT_SUPPORTED",
        "ALLOCATOR_FAILURE",
        "EXECUTION_FAILED",
        "ARCH_MISMATCH",
        "INTERNAL_ERROR",
        "IMPLEMENTATION_NOT_SUPPORTED",
        "INCOMPLETE_BITSTREAM",
    ];
    let Some(index) = (status as usize).checked_sub(1) else { return Ok(()) };
    Err(Reason::Unavailable
        .because(format!("{call} gave {}", NAMES.get(index).unwrap_or(&"an unknown status"))))
}

/// Both `nvjpegOutputFormat_t` and, for colour, `nvjpegInputFormat_t`.
fn format(mode: Mode) -> c_int {
    match mode {
        Mode::Gray => 2,
        Mode::Rgb => 5,
        Mode::Bgr => 6,
    }
}

/// A handle with its stream and objects. One thread uses it at a time.
struct Session {
    api: &'static Api,
    handle: Raw,
    state: Raw,
    /// A decoder's parsed header, or an encoder's parameters.
    extra: Raw,
    stream: Stream,
    /// All that has been made, in order, each with the function that destroys it.
    objects: Vec<(Raw, unsafe extern "C" fn(Raw) -> c_int)>,
}

// SAFETY: nvJPEG's objects may move between threads, and this is not `Sync`.
unsafe impl Send for Session {}

impl Session {
    fn new(device: Device, backend: c_int) -> Result<Self> {
        // Making the stream binds the GPU's context, which nvJPEG then takes for its own.
        let (api, stream, null) = (Api::get()?, Stream::new(device)?, null_mut());
        if cudarc::driver::result::mem_get_info().is_ok_and(|(free, _)| free < LEAST_FREE_BYTES) {
            return Err(
                Reason::Unavailable.because("the GPU has too little free memory to start nvJPEG")
            );
        }
        let mut it =
            Self { api, handle: null, state: null, extra: null, stream, objects: Vec::new() };
        // SAFETY: null asks for the default allocators.
        it.handle = unsafe {
            make!(it, nvjpegCreateEx(backend, null, null, INTERPOLATE_CHROMA; _), nvjpegDestroy)?
        };
        Ok(it)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // This also makes the context current. If it fails, CUDA is broken and nothing can be freed.
        if self.stream.cuda().and_then(|stream| stream.synchronize()).is_ok() {
            for (object, destroy) in self.objects.drain(..).rev() {
                // SAFETY: it is ours and idle, and goes before the objects that it was made from.
                unsafe { destroy(object) };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortage_of_memory_is_not_taken_for_a_missing_back_end() {
        let failure = |status| check("nvjpegCreateEx", status).unwrap_err();
        for status in [5, 6, 8] {
            assert!(spoils_session(&failure(status)));
            assert_eq!(is_unsupported(&failure(status)), Api::get().is_err());
        }
        assert!(is_unsupported(&failure(7)) && !spoils_session(&failure(3)));
    }
}

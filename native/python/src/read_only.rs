//! The one rule for giving a read-only mat to a library that may ignore that flag, as PyTorch, CuPy
//! and JAX do. Memory that is write-protected goes in place, and this module explains the fault that
//! a write causes. Other memory goes as a copy.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Once, OnceLock};

use gpu_mat_core::{Access, Device, Error, Mat};
use pyo3::prelude::*;

use crate::runtime::{blocking, node};

/// A copy of this size is logged.
const LARGE_BYTES: u64 = 16 << 20;
const ILLEGAL_ADDRESS: u32 = 700;
const REMEDY: &str = "Write to a copy, such as torch.from_dlpack(mat).clone(), or compute out of \
    place, as x = x / 255 does";
/// `launch.py` knows the explanation of a crash by these words.
const HOST_FAULT: &str = "\ngpu_mat: this process wrote to a read-only mat. ";

/// The GPU on which another library has been given write-protected memory, if any.
static PROTECTED_GPU: OnceLock<Device> = OnceLock::new();
static EARLIER_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();

/// Whether a library that is given this mat must get a copy, unless it has asked for none.
pub fn needs_copy(mat: &Mat) -> bool {
    mat.reference.access() == Access::Read && !mat.reference.is_write_protected()
}

/// Logs the first large copy that `needs_copy` has caused on a GPU.
pub fn note_copy(py: Python<'_>, mat: &Mat) -> PyResult<()> {
    static LOGGED: AtomicBool = AtomicBool::new(false);
    let bytes = mat.layout.bytes();
    if bytes < LARGE_BYTES || mat.reference.device() == Device::Host || LOGGED.swap(true, SeqCst) {
        return Ok(());
    }
    let line = format!(
        "a read-only mat of {} MiB was copied, because the driver cannot protect its memory from \
         writes. To use such mats in place, make them with `memory: :vmm`, or pass copy=False to \
         from_dlpack and never write to them",
        bytes >> 20
    );
    let logger = py.import("logging")?.call_method1("getLogger", ("gpu_mat",))?;
    logger.call_method1("warning", (line,)).map(drop)
}

/// Prepares to explain a write to a mat that another library is given in place.
pub fn guard(mat: &Mat) {
    static INSTALLED: Once = Once::new();
    match mat.reference.device() {
        _ if !mat.reference.is_write_protected() => {}
        Device::Host => INSTALLED.call_once(install_handler),
        gpu => _ = PROTECTED_GPU.set(gpu),
    }
}

/// The likely cause of a CUDA error, if it is the one that a write to a read-only mat gives.
#[pyfunction]
pub fn explain_cuda_code(code: u32) -> Option<String> {
    (code == ILLEGAL_ADDRESS && PROTECTED_GPU.get().is_some())
        .then(|| format!("A write to a read-only mat causes this CUDA error. {REMEDY}"))
}

/// Adds that cause to an error of the core.
pub fn explained(error: Error) -> Error {
    match error.cuda_code.and_then(explain_cuda_code) {
        Some(cause) => Error { message: format!("{}. {cause}", error.message).into(), ..error },
        None => error,
    }
}

/// Prints that cause as the process exits, since the library that met the error knows nothing of it.
pub fn explain_at_exit(py: Python<'_>) {
    let (Some(&gpu), Ok(node)) = (PROTECTED_GPU.get(), node()) else { return };
    if let Err(Error { cuda_code: Some(code), .. }) = blocking(py, || node.synchronize_device(gpu))
        && let Some(cause) = explain_cuda_code(code)
    {
        eprintln!("gpu_mat: a kernel has accessed an illegal address. {cause}");
    }
}

fn install_handler() {
    // SAFETY: all zeroes are a valid `sigaction`, and the pointers are to locals or null. The
    // handler is installed only once it can find the earlier one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGSEGV, std::ptr::null(), &mut action);
        _ = EARLIER_HANDLER.set(action);
        action.sa_sigaction = on_fault as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_NODEFER;
        libc::sigaction(libc::SIGSEGV, &action, std::ptr::null_mut());
    }
}

/// Says so if the fault is a write to a mat, and then passes it on. It neither allocates nor locks.
extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    type Plain = extern "C" fn(c_int);
    type WithInfo = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    const ACCESS_ERROR: c_int = 2;
    let Some(earlier) = EARLIER_HANDLER.get() else { return };
    // SAFETY: the kernel passes a valid `info`, which has an address for this code. The earlier
    // handler is called with the signature that its flags name.
    unsafe {
        if (*info).si_code == ACCESS_ERROR && is_in_read_only_mat((*info).si_addr() as u64) {
            let part =
                |text: &str| libc::iovec { iov_base: text.as_ptr() as _, iov_len: text.len() };
            libc::writev(2, [HOST_FAULT, REMEDY, "\n"].map(part).as_ptr(), 3);
        }
        match earlier.sa_sigaction {
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
            handler if earlier.sa_flags & libc::SA_SIGINFO != 0 => {
                std::mem::transmute::<usize, WithInfo>(handler)(signal, info, context);
            }
            handler => std::mem::transmute::<usize, Plain>(handler)(signal),
        }
    }
}

/// Asks the kernel, since a signal handler cannot take the locks of the core's own tables.
fn is_in_read_only_mat(address: u64) -> bool {
    let (mut chunk, mut line, mut length, mut found) = ([0u8; 512], [0u8; 128], 0, false);
    // SAFETY: the path is a C string, `read` gets the size of its buffer, and the descriptor is ours.
    unsafe {
        let maps = libc::open(c"/proc/self/maps".as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC);
        while !found && let count @ 1.. = libc::read(maps, chunk.as_mut_ptr().cast(), chunk.len()) {
            for &byte in &chunk[..count as usize] {
                if byte == b'\n' {
                    let line = &line[..std::mem::take(&mut length)];
                    found |= read_only_mat(line).is_some_and(|range| range.contains(&address));
                } else if length < line.len() {
                    line[length] = byte;
                    length += 1;
                }
            }
        }
        libc::close(maps);
    }
    found
}

/// The addresses of a line of /proc/self/maps, if it is a read-only mapping of a host buffer.
fn read_only_mat(line: &[u8]) -> Option<std::ops::Range<u64>> {
    let (range, rest) = std::str::from_utf8(line).ok()?.split_once(" r--s ")?;
    let (start, end) = range.split_once('-').filter(|_| rest.contains("/memfd:gpu_mat "))?;
    Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
}

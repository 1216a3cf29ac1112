//! A borrowed view of a CUDA stream, for launching kernels and for calling other libraries.

use std::ffi::c_void;
use std::marker::PhantomData;

use cudarc::driver::sys;

use super::driver::cu;
use crate::Result;

/// A `CUstream` that stays alive for `'a`. Getting one makes its context current on this thread.
///
/// It borrows from its stream, so it can be used while the stream exists:
///
/// ```no_run
/// # use gpu_mat_core::*;
/// let stream = Stream::new(Device::Cuda(0))?;
/// let raw = stream.cuda()?;
/// raw.synchronize()?;
/// drop(stream);
/// # Ok::<(), Error>(())
/// ```
///
/// and not afterwards:
///
/// ```compile_fail,E0505
/// # use gpu_mat_core::*;
/// let stream = Stream::new(Device::Cuda(0))?;
/// let raw = stream.cuda()?;
/// drop(stream);
/// raw.synchronize()?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct RawStream<'a> {
    raw: sys::CUstream,
    stream: PhantomData<&'a ()>,
}

impl RawStream<'_> {
    /// # Safety
    /// `raw` stays alive for the result's lifetime, and its context is current on this thread.
    pub(super) unsafe fn new(raw: sys::CUstream) -> Self {
        Self { raw, stream: PhantomData }
    }

    pub(super) fn raw(self) -> sys::CUstream {
        self.raw
    }

    /// The stream as a `cudaStream_t`, to pass to another library.
    pub fn pointer(self) -> *mut c_void {
        self.raw.cast()
    }

    /// Queues a copy from the host. It is fastest from [`super::Pinned`] memory.
    ///
    /// # Safety
    /// `dst` has room for the bytes, and both stay valid and unchanged until the work is done.
    pub unsafe fn upload(self, dst: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the lifetime keeps the stream alive, and the caller vouches for the memory.
        unsafe { cu!(cuMemcpyHtoDAsync_v2(dst, bytes.as_ptr().cast(), bytes.len(), self.raw)) }
    }

    /// Queues a copy within the GPU.
    ///
    /// # Safety
    /// Both addresses have `len` bytes, which do not overlap and stay valid until the work is done.
    pub unsafe fn copy(self, dst: u64, src: u64, len: u64) -> Result<()> {
        // SAFETY: the lifetime keeps the stream alive, and the caller vouches for the memory.
        unsafe { cu!(cuMemcpyAsync(dst, src, len as usize, self.raw)) }
    }

    /// Waits for all the work that has been queued on the stream.
    pub fn synchronize(self) -> Result<()> {
        // SAFETY: the lifetime keeps the stream alive.
        unsafe { cu!(cuStreamSynchronize(self.raw)) }
    }
}

//! What the rest of the crate needs from a kind of memory.
//!
//! A [`Backend`] stands for one device. It allocates and maps [`Region`]s, and has a [`Queue`]
//! that runs copies and fills. The host and CUDA each implement all three.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use super::chunks::Source;
use super::cuda::RawStream;
use super::device::{Access, DeviceInfo, IpcHandle, Memory};
use super::fence::Fence;
use super::span::Span;
use crate::os::fork::Descriptor;
use crate::{Reason, Result};

/// What another process needs to map a region.
#[derive(Clone)]
pub(crate) enum Export {
    Descriptor(Arc<Descriptor>),
    Ipc(IpcHandle),
}

/// An allocation or a mapping. Dropping it frees or unmaps it, which may block.
pub(crate) trait Region: Send + Sync {
    fn address(&self) -> u64;

    /// What another process needs to map a region that this one allocated.
    fn export(&self) -> Result<Export> {
        Err(Reason::NotExportable.because("only its owner can export a buffer"))
    }

    /// Where the region starts in the memory that `export` names.
    fn export_offset(&self) -> u64 {
        0
    }

    /// The length of the whole mapping, if other regions use it too.
    fn shared_len(&self) -> Option<u64> {
        None
    }

    /// The IPC handle that this region is a mapping of, if any.
    fn opened_by(&self) -> Option<IpcHandle> {
        None
    }

    /// For host memory, the number of users that have been given its address. A forked child
    /// keeps the mapping only if this is not zero.
    fn outside_users(&self) -> Option<&AtomicUsize> {
        None
    }
}

/// One device's memory. Any method may block.
pub(crate) trait Backend: Send + Sync {
    fn info(&self) -> Result<DeviceInfo>;

    fn total_bytes(&self) -> u64;

    /// Whether the device has this kind of memory, and other processes can map it.
    fn can_export(&'static self, _memory: Memory) -> Result<bool> {
        Ok(true)
    }

    /// What `size` is rounded up to a multiple of, before it is given to `allocate`.
    fn granularity(&self, size: u64, memory: Memory) -> Result<u64>;

    fn allocate(&'static self, len: u64, memory: Memory) -> Result<Box<dyn Region>>;

    /// Maps at least `len` bytes of another process's region, or fails.
    fn import(&'static self, export: &Export, len: u64, access: Access) -> Result<Box<dyn Region>>;

    /// The queue for work that names no stream.
    fn queue(&'static self) -> Result<Arc<dyn Queue>>;

    /// Waits for everything that this process has queued on the device, foreign work included.
    /// Inside a [`crate::Lane`], it waits only for that lane's foreign work.
    fn synchronize(&'static self) -> Result<()>;

    /// Copies from host memory to this device, and returns when the bytes have arrived.
    ///
    /// # Safety
    /// Both spans have one shape, are valid for the call and do not overlap.
    unsafe fn upload(&'static self, dst: &Span, src: &Span) -> Result<()>;

    /// Sets bytes `first..first + len` of a span to those that `source` has at these positions,
    /// and returns when they have arrived.
    ///
    /// # Safety
    /// `dst` is dense and valid for the call, and nothing else uses those bytes meanwhile.
    unsafe fn read_in(
        &'static self,
        dst: &Span,
        first: u64,
        len: u64,
        source: Source<'_>,
    ) -> Result<()>;

    /// Copies bytes `first..first + len` of `src`, counted in row-major order, to the same
    /// positions of a span in host memory.
    ///
    /// # Safety
    /// As for `upload`; `dst` need only be valid at those positions.
    unsafe fn download(&'static self, dst: &Span, src: &Span, first: u64, len: u64) -> Result<()>;
}

/// Runs one device's work in order: a CUDA stream or, on the host, the calling thread.
pub(crate) trait Queue: Send + Sync {
    /// The CUDA stream, with its context made current. `None` on the host.
    fn cuda_stream(&self) -> Result<Option<RawStream<'_>>> {
        Ok(None)
    }

    /// Makes the work that is queued from now on wait until `fence` has passed.
    fn after(&self, fence: &Fence) -> Result<()>;

    /// Copies every element of `src` to `dst`.
    ///
    /// # Safety
    /// Both spans have one shape, do not overlap and stay valid until the work is done.
    unsafe fn copy(&self, dst: &Span, src: &Span) -> Result<()>;

    /// Sets every element to `element`.
    ///
    /// # Safety
    /// `element` has the size of one of `dst`'s, and `dst` stays valid until the work is done.
    unsafe fn fill(&self, dst: &Span, element: &[u8]) -> Result<()>;

    /// Returns a fence that passes when the work queued so far is done, or `None` if that work is
    /// done already. `held` keeps the work's memory alive, and is dropped only after the work.
    fn fence(self: Arc<Self>, held: Box<dyn Send>) -> Result<Option<Fence>>;
}

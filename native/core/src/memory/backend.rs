//! Raw memory: the back-end traits, their two implementations and the block cache.

pub(crate) mod cache;
pub(crate) mod cuda;
pub(crate) mod host;
pub(crate) mod span;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use serde::{Deserialize, Serialize};

use crate::os::fork::Descriptor;
use crate::{Reason, Result};
pub(crate) use cuda::Fence;
pub(crate) use span::Span;

/// The driver's `CUipcMemHandle`.
pub type IpcHandle = [u8; 64];

/// Where memory is, by this process's numbering.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Device {
    /// Shared memory.
    Host,
    /// The GPU with this ordinal.
    Cuda(u32),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => write!(f, "the host"),
            Self::Cuda(ordinal) => write!(f, "GPU {ordinal}"),
        }
    }
}

/// What a reference may do. `Write` includes `Read`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Access {
    Read,
    Write,
}

/// How GPU memory is allocated. The host has one kind, which behaves like `Vmm`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Memory {
    /// `cuMemAlloc`: travels as an IPC handle and is always mapped writable.
    Default,
    /// `cuMemCreate`: travels as a descriptor and outlives its owner.
    Vmm,
}

/// A device as users see it.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct DeviceInfo {
    pub device: Device,
    pub name: String,
    /// `None` for the host.
    pub uuid: Option<[u8; 16]>,
    pub total_bytes: u64,
    pub free_bytes: u64,
}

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

    /// The IPC handle that this region is a mapping of, if any.
    fn opened_by(&self) -> Option<IpcHandle> {
        None
    }

    /// For host memory, a count that keeps it mapped in forked children while it is not zero.
    fn outside_users(&self) -> Option<&AtomicUsize> {
        None
    }
}

/// One device's memory. Any method may block.
pub(crate) trait Backend: Send + Sync {
    fn info(&self) -> Result<DeviceInfo>;

    fn total_bytes(&self) -> u64;

    /// Sizes given to `allocate` are multiples of this.
    fn granularity(&self, memory: Memory) -> Result<u64>;

    fn allocate(&'static self, len: u64, memory: Memory) -> Result<Box<dyn Region>>;

    /// Maps at least `len` bytes of another process's region, or fails.
    fn import(&'static self, export: &Export, len: u64, access: Access) -> Result<Box<dyn Region>>;

    /// The queue for work that names no stream.
    fn queue(&'static self) -> Result<Arc<dyn Queue>>;

    /// Waits for everything that this process has queued on the device, foreign work included.
    fn synchronize(&self) -> Result<()>;

    /// Copies from host memory to this device, and returns when the bytes have arrived.
    ///
    /// # Safety
    /// Both spans have one shape, are valid for the call and do not overlap.
    unsafe fn upload(&'static self, dst: &Span, src: &Span) -> Result<()>;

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
    fn cuda_stream(&self) -> Result<Option<cuda::module::RawStream<'_>>> {
        Ok(None)
    }

    /// Makes later work wait for `fence`.
    fn after(&self, fence: &Fence) -> Result<()>;

    /// # Safety
    /// Both spans have one shape, do not overlap and stay valid until the work is done.
    unsafe fn copy(&self, dst: &Span, src: &Span) -> Result<()>;

    /// Sets every element to `element`.
    ///
    /// # Safety
    /// `dst` stays valid until the work is done.
    unsafe fn fill(&self, dst: &Span, element: &[u8]) -> Result<()>;

    /// Marks the end of the work queued so far, and drops `held` once that is done.
    /// `None` says that it is done already.
    fn fence(self: Arc<Self>, held: Box<dyn Send>) -> Result<Option<Fence>>;
}

impl Device {
    /// Initialises the device on first use, which for a GPU takes a large part of a second.
    pub(crate) fn backend(self) -> Result<&'static dyn Backend> {
        match self {
            Self::Host => Ok(&host::Host),
            Self::Cuda(ordinal) => Ok(cuda::gpu(ordinal)?),
        }
    }
}

/// The number of GPUs, or why there is none. Makes no context.
pub fn gpu_count() -> Result<u32> {
    Ok(cuda::gpus()?.len() as u32)
}

/// The GPU that has `len` bytes at `address`.
pub fn locate(address: u64, len: u64) -> Result<Device> {
    cuda::foreign::probe(address, len).map(cuda::Gpu::device)
}

/// Every GPU, then the host.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    let gpus = (0..gpu_count().unwrap_or(0)).map(Device::Cuda);
    gpus.chain([Device::Host]).map(|device| device.backend()?.info()).collect()
}

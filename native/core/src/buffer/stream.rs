//! The streams that users pass to calls, to choose the queue on which the work runs.

use std::sync::Arc;

use crate::memory::{Queue, cuda};
use crate::{Device, Lane, RawStream, Reason, Result};

/// An order of work on one device. On the host, where all work is done at once, it has no effect.
#[derive(Clone)]
pub struct Stream {
    device: Device,
    address: u64,
    pub(crate) queue: Arc<dyn Queue>,
}

impl Stream {
    /// A stream of our own, which is destroyed when its last clone and its work have ended.
    pub fn new(device: Device) -> Result<Self> {
        match device {
            Device::Host => device.backend()?.queue().map(Self::on_host),
            Device::Cuda(ordinal) => cuda::Stream::new(cuda::gpu(ordinal)?).map(Self::on_gpu),
        }
    }

    /// Another library's `CUstream`, which we never destroy. Without `device` the driver is asked.
    ///
    /// # Safety
    /// If `address` is mapped memory, it is a stream that outlives this one and its work.
    pub unsafe fn borrow(address: u64, device: Option<Device>) -> Result<Self> {
        let ordinal = match device {
            Some(Device::Host) => return Self::new(Device::Host),
            Some(Device::Cuda(ordinal)) => Some(ordinal),
            None => None,
        };
        // SAFETY: the contract is the same.
        unsafe { cuda::Stream::borrow(address, ordinal) }.map(Self::on_gpu)
    }

    /// A stream whose next work follows all of a lane's on a GPU, unless only a wait can do that.
    pub fn after(lane: &Lane, ordinal: u32) -> Result<Option<Self>> {
        Ok(lane.join(cuda::gpu(ordinal)?)?.map(Self::on_gpu))
    }

    pub(crate) fn on_host(queue: Arc<dyn Queue>) -> Self {
        Self { device: Device::Host, address: 0, queue }
    }

    fn on_gpu(stream: cuda::Stream) -> Self {
        Self { device: stream.device(), address: stream.address(), queue: Arc::new(stream) }
    }

    /// The stream that a device's work goes to when no other is named.
    pub(crate) fn of_device(device: Device) -> Result<Self> {
        Ok(Self { device, address: 0, queue: device.backend()?.queue()? })
    }

    /// Where its work runs.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The `CUstream`; 0 on the host.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The CUDA stream, for calls to another library. This makes its context current on this thread.
    pub fn cuda(&self) -> Result<RawStream<'_>> {
        self.queue.cuda_stream()?.ok_or_else(|| Reason::NoCuda.because("the host has no streams"))
    }

    /// Waits for all that has been queued on it, by anyone.
    pub fn synchronize(&self) -> Result<()> {
        self.queue.clone().fence(Box::new(()))?.map_or(Ok(()), |fence| fence.wait())
    }

    /// Refuses a stream that is on none of the GPUs that a call uses. A call that uses only host
    /// memory accepts any stream.
    pub fn check(stream: Option<&Self>, devices: &[Device]) -> Result<()> {
        let gpu = devices.iter().find(|&&device| device != Device::Host);
        match (stream, gpu) {
            (Some(stream), Some(gpu))
                if stream.device == Device::Host || !devices.contains(&stream.device) =>
            {
                Err(Reason::WrongDevice
                    .because(format!("the stream is on {}, and the mat on {gpu}", stream.device)))
            }
            _ => Ok(()),
        }
    }

    /// The stream, if it is for this device.
    pub(crate) fn on(stream: Option<&Self>, device: Device) -> Option<&Self> {
        stream.filter(|stream| stream.device == device)
    }
}

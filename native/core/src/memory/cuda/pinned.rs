//! Host memory that a GPU can reach, and copy from at full speed.

use std::ops::{Deref, DerefMut};

use super::driver::cu;
use super::gpu::Gpu;
use super::module::gpu_of;
use crate::os::threads::REAPER;
use crate::{Device, Result};

/// It starts as zeroes. With unified addressing, the GPU reaches it at the same address.
pub struct Pinned {
    gpu: &'static Gpu,
    address: usize,
    len: usize,
}

impl Pinned {
    /// This takes milliseconds, so keep the result.
    pub fn new(device: Device, len: usize) -> Result<Self> {
        let (gpu, mut start) = (gpu_of(device)?, std::ptr::null_mut());
        gpu.bind()?;
        // SAFETY: a context is current, and the driver gives `len` bytes or fails.
        unsafe {
            cu!(cuMemHostAlloc(&mut start, len, 0))?;
            start.cast::<u8>().write_bytes(0, len);
        }
        Ok(Self { gpu, address: start as usize, len })
    }
}

impl Deref for Pinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are ours until `self` is dropped, and have been initialised.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) }
    }
}

impl DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.len) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let (gpu, address) = (self.gpu, self.address);
        REAPER.run(move || {
            // SAFETY: the memory is ours, and whoever queues work on it must keep it until that is done.
            let _ = gpu.bind().and_then(|()| unsafe { cu!(cuMemFreeHost(address as _)) });
        });
    }
}

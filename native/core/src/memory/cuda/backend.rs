//! Implements [`Backend`] for a GPU, by passing each call to the module that does its job.

use std::sync::Arc;

use once_cell::sync::OnceCell;

use super::driver::cu;
use super::gpu::{Gpu, PerGpu};
use super::stream::Stream;
use super::{lane, plain, staging, vmm};
use crate::Result;
use crate::memory::{Access, Backend, DeviceInfo, Export, Memory, Queue, Region, Source, Span};

/// The stream for calls that name none, made at its first use.
static OWN_STREAM: PerGpu<OnceCell<Arc<Stream>>> = PerGpu::new();

impl Backend for Gpu {
    fn info(&self) -> Result<DeviceInfo> {
        self.bind()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: a context is current, and the pointers are to locals.
        unsafe { cu!(cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok(DeviceInfo {
            device: self.device(),
            name: self.name.clone(),
            uuid: Some(self.uuid),
            total_bytes: total as u64,
            free_bytes: free as u64,
        })
    }

    fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    fn can_export(&'static self, memory: Memory) -> Result<bool> {
        match memory {
            Memory::Default => plain::has_ipc(self),
            Memory::Vmm => vmm::is_supported(self),
        }
    }

    fn granularity(&self, _size: u64, memory: Memory) -> Result<u64> {
        match memory {
            Memory::Default => Ok(512),
            Memory::Vmm => vmm::granularity(self),
        }
    }

    fn allocate(&'static self, len: u64, memory: Memory) -> Result<Box<dyn Region>> {
        self.bind()?;
        Ok(match memory {
            Memory::Default => Box::new(plain::Allocation::new(self, len)?),
            Memory::Vmm => Box::new(vmm::Mapping::allocate(self, len)?),
        })
    }

    fn import(&'static self, export: &Export, len: u64, access: Access) -> Result<Box<dyn Region>> {
        self.bind()?;
        Ok(match export {
            Export::Ipc(handle) => Box::new(plain::Import::new(self, handle, len)?),
            Export::Descriptor(file) => Box::new(vmm::Mapping::import(self, file, len, access)?),
        })
    }

    fn queue(&'static self) -> Result<Arc<dyn Queue>> {
        Ok(OWN_STREAM.get(self).get_or_try_init(|| Stream::new(self).map(Arc::new))?.clone())
    }

    fn synchronize(&'static self) -> Result<()> {
        lane::finish(self)
    }

    unsafe fn upload(&'static self, dst: &Span, src: &Span) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { staging::upload(self, dst, src) }
    }

    unsafe fn read_in(
        &'static self,
        dst: &Span,
        first: u64,
        len: u64,
        source: Source<'_>,
    ) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { staging::read_in(self, dst, first, len, source) }
    }

    unsafe fn download(&'static self, dst: &Span, src: &Span, first: u64, len: u64) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { staging::download(self, dst, src, first, len) }
    }
}

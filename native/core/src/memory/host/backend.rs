//! Implements the back-end traits for the host. Its queue does each piece of work at once, on the
//! calling thread, and so never records a fence.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::room::{self, Taken};
use super::{copy, shm, slab, system};
use crate::memory::{
    Access, Backend, Device, DeviceInfo, Export, Fence, Memory, Queue, Region, Source, Span, chunks,
};
use crate::os::fork::Descriptor;
use crate::os::locks::Mutex;
use crate::{PerProcess, Reason, Result};

pub(crate) struct Host;

/// Memory that this process allocated. It keeps the file open so as to send it to other
/// processes, which need only their mappings.
struct Allocation {
    mapping: shm::Mapping,
    file: Arc<Descriptor>,
    _taken: Taken,
}

/// How many `Allocation`s exist.
static FILES: PerProcess<AtomicU64> = PerProcess::new();
const MANY_FILES: u64 = 256;

/// Small blocks are packed into slabs only once this holds. Until then each has a file of its own,
/// so that a holder maps nothing but the buffer that it was given.
fn has_many_files() -> bool {
    FILES.get().load(Relaxed) >= MANY_FILES.min(system::descriptor_limit() / 4)
}

impl Drop for Allocation {
    fn drop(&mut self) {
        FILES.get().fetch_sub(1, Relaxed);
    }
}

impl Region for Allocation {
    fn address(&self) -> u64 {
        self.mapping.address()
    }

    fn export(&self) -> Result<Export> {
        Ok(Export::Descriptor(self.file.clone()))
    }

    fn outside_users(&self) -> Option<&AtomicUsize> {
        self.mapping.outside_users()
    }
}

impl Backend for Host {
    fn info(&self) -> Result<DeviceInfo> {
        Ok(DeviceInfo {
            device: Device::Host,
            name: "host shared memory".into(),
            uuid: None,
            total_bytes: self.total_bytes(),
            free_bytes: system::available_bytes(),
        })
    }

    fn total_bytes(&self) -> u64 {
        system::total_bytes()
    }

    fn granularity(&self, size: u64, _memory: Memory) -> Result<u64> {
        let page = rustix::param::page_size() as u64;
        Ok(if size < page && has_many_files() { slab::ALIGNMENT } else { page })
    }

    fn allocate(&'static self, len: u64, _memory: Memory) -> Result<Box<dyn Region>> {
        let whole_pages = len.is_multiple_of(rustix::param::page_size() as u64);
        if len <= slab::LARGEST && (!whole_pages || has_many_files()) {
            return Ok(Box::new(slab::Slot::new(len)?));
        }
        // The kernel answers a shortage of shared memory by killing a process, not with an
        // error. So check that there is room, and take the pages straight away. Large
        // allocations take turns, or two of them could count on the same room.
        static COMMITTING: PerProcess<Mutex<()>> = PerProcess::new();
        let _turn = (len >= room::STEP).then(|| COMMITTING.get().lock());
        let _taken = Taken::new(len)?;
        let file = shm::create("gpu_mat", len)?;
        shm::commit(file.as_fd(), len)?;
        let mapping = shm::Mapping::new(file.as_fd(), len, Access::Write)?;
        FILES.get().fetch_add(1, Relaxed);
        Ok(Box::new(Allocation { mapping, file: Arc::new(file), _taken }))
    }

    fn import(&'static self, export: &Export, len: u64, access: Access) -> Result<Box<dyn Region>> {
        let Export::Descriptor(file) = export else {
            return Err(Reason::InvalidHandle.because("host memory came without a descriptor"));
        };
        match slab::import(file.as_fd(), len, access)? {
            Some(slab) => Ok(Box::new(slab)),
            None => Ok(Box::new(shm::Mapping::new(file.as_fd(), len, access)?)),
        }
    }

    fn queue(&'static self) -> Result<Arc<dyn Queue>> {
        #[cfg(test)]
        if let Some(queue) = crate::memory::deferred::Deferred::installed() {
            return Ok(queue);
        }
        Ok(Arc::new(Host))
    }

    fn synchronize(&self) -> Result<()> {
        #[cfg(test)]
        crate::memory::deferred::Deferred::finish_all();
        Ok(())
    }

    unsafe fn upload(&'static self, dst: &Span, src: &Span) -> Result<()> {
        // SAFETY: the caller's guarantees are those that `copy` asks for.
        unsafe { self.copy(dst, src) }
    }

    unsafe fn read_in(
        &'static self,
        dst: &Span,
        first: u64,
        len: u64,
        source: Source<'_>,
    ) -> Result<()> {
        chunks::each(first, len, chunks::readers(), |first, len| {
            let start = (dst.address + first) as *mut u8;
            // SAFETY: the caller vouches for the range, and its chunks do not overlap.
            source(first, unsafe { std::slice::from_raw_parts_mut(start, len as usize) })
        })
    }

    unsafe fn download(&'static self, dst: &Span, src: &Span, first: u64, len: u64) -> Result<()> {
        // SAFETY: the caller vouches for both spans over this range.
        unsafe { copy::copy_range(dst, src, first, len) };
        Ok(())
    }
}

impl Queue for Host {
    fn after(&self, fence: &Fence) -> Result<()> {
        fence.wait()
    }

    unsafe fn copy(&self, dst: &Span, src: &Span) -> Result<()> {
        // SAFETY: the caller vouches for the whole of both spans.
        unsafe { copy::copy_all(dst, src) };
        Ok(())
    }

    unsafe fn fill(&self, dst: &Span, element: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the span.
        unsafe { copy::fill(dst, element) };
        Ok(())
    }

    fn fence(self: Arc<Self>, _held: Box<dyn Send>) -> Result<Option<Fence>> {
        Ok(None)
    }
}

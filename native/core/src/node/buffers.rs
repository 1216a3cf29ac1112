//! Making buffers, releasing them, and freeing the cache.

use std::sync::Arc;

use super::facade::Node;
use crate::buffer::{Grant, Mat, Note, Origin, Reference, RemoteOwner, finish_endings};
use crate::os::threads::COLLECTOR;
use crate::{Access, Device, Layout, Memory, Promise, Result, Stream, Wait};

/// A buffer to be made.
#[derive(Clone)]
pub struct Allocation {
    /// The mat's layout.
    pub layout: Layout,
    /// The buffer's size, which for a pitched layout includes the last row's padding.
    pub bytes: u64,
    /// Where it is made.
    pub device: Device,
    /// How it is made.
    pub memory: Memory,
    /// What its one reference may do.
    pub access: Access,
    /// Whether it starts as zeroes.
    pub zero: bool,
    /// Shown by [`Node::buffers`].
    pub note: Option<Note>,
}

impl Allocation {
    /// A dense, writable buffer for an array like `like`, with whatever bytes it had before.
    pub fn like(like: &Layout, device: Device) -> Result<Self> {
        let layout = Layout::dense(like.dtype(), like.shape().to_vec())?;
        let (bytes, memory, access) = (layout.bytes(), Memory::Default, Access::Write);
        Ok(Self { layout, bytes, device, memory, access, zero: false, note: None })
    }
}

impl Node {
    /// Makes a buffer. One from the cache needs no wait, unless zeroing it would take long.
    pub fn allocate(
        &self,
        wanted: &Allocation,
        stream: Option<&Stream>,
        wait: Wait,
    ) -> Result<Mat> {
        Stream::check(stream, &[wanted.device])?;
        let len = wanted.bytes.max(wanted.layout.extent().end);
        if wanted.zero && (wanted.device != Device::Host || len > Wait::BRIEF_BYTES) {
            wait.allowed()?;
        }
        let allocate = |wait| {
            self.heap.allocate((wanted.device, wanted.memory), len, wanted.note.clone(), wait)
        };
        let (buffer, zeroed) = allocate(Wait::No).or_else(|_| {
            // A holder may just have released a block that will do.
            self.owner.poller.read_busy_logs();
            allocate(wait)
        })?;
        let reference =
            Reference::new(Grant::new(buffer, 0..len, wanted.access, Origin::Allocated));
        if wanted.zero && !zeroed {
            self.zero(&reference, stream)?;
        }
        Ok(Mat { reference, layout: wanted.layout.clone() })
    }

    /// Ends a reference, once its calls and GPU work are done. Once the promise resolves, a
    /// running owner will not refuse anyone on this reference's account.
    pub fn release(
        &self,
        reference: &Reference,
        stream: Option<&Stream>,
        wait: Wait,
    ) -> Result<Promise<()>> {
        self.release_all(std::slice::from_ref(reference), stream, wait)
    }

    /// Like [`Self::release`], with one wait for each GPU. After `WouldBlock` some references may
    /// have been released already.
    pub fn release_all(
        &self,
        references: &[Reference],
        stream: Option<&Stream>,
        wait: Wait,
    ) -> Result<Promise<()>> {
        let (owners, mut waited) = (self.remote_owners(references), Vec::new());
        for using in references.iter().filter_map(|reference| reference.acquire().ok()) {
            Stream::check(stream, &[using.buffer().device])?;
            if stream.is_some() || using.awaits_foreign_work() {
                // Waiting here saves the two thread switches to the reaper and back. Without a
                // stream, a failure leaves the wait to the reaper.
                match using.buffer().finish_foreign_once(stream, &mut waited, wait) {
                    Ok(()) => using.note_foreign_work_done(),
                    Err(error) if stream.is_some() => return Err(error),
                    Err(_) => {}
                }
            }
        }
        references.iter().try_for_each(|reference| reference.release(wait))?;
        let slow = owners.iter().filter_map(|owner| owner.flushed().now().err());
        Ok(Promise::all(slow.collect()).map(|_| Ok(())))
    }

    /// Whether the buffer lives in another process, and so can be shared only while that runs.
    pub fn has_remote_owner(&self, reference: &Reference) -> bool {
        !self.remote_owners(std::slice::from_ref(reference)).is_empty()
    }

    /// The other processes that own the buffers of these references, each once.
    pub(super) fn remote_owners(&self, references: &[Reference]) -> Vec<Arc<dyn RemoteOwner>> {
        let mut owners = Vec::new();
        for reference in references {
            let owner = reference.acquire().ok().and_then(|using| using.lease()?.remote_owner());
            owners.extend(owner.filter(|new| !owners.iter().any(|known| Arc::ptr_eq(known, new))));
        }
        owners
    }

    /// Frees the cache. The promise waits for peers to unmap it, but only briefly for one that
    /// is stopped.
    pub fn trim(&self) -> Promise<()> {
        self.catch_up();
        self.heap.cache.evict_all();
        self.heap.cache.freed(None)
    }

    /// Waits until the work on a device's own queue is done, and has let go of its mats. That
    /// happens on another thread, and so may come later than the end of the work.
    pub fn retire_work(&self, device: Device) -> Result<()> {
        // A queue lets go in order, so it drops this marker last.
        let (marker, dropped) = std::sync::mpsc::channel::<()>();
        let fence = device.backend()?.queue()?.fence(Box::new(marker))?;
        fence.map_or(Ok(()), |fence| fence.wait()).map(|()| _ = dropped.recv())
    }

    /// Waits until the references that were dropped, and that no queued work uses, have ended.
    pub fn settle(&self) {
        COLLECTOR.flush();
        finish_endings();
    }
}

//! Making buffers, releasing them, and freeing the cache.

use super::facade::Node;
use crate::buffer::{Grant, Mat, Note, Origin, Reference};
use crate::os::threads::{COLLECTOR, REAPER};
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
    /// Makes a buffer. One from the cache, if it need not be zeroed, needs no wait.
    pub fn allocate(
        &self,
        wanted: &Allocation,
        stream: Option<&Stream>,
        wait: Wait,
    ) -> Result<Mat> {
        Stream::check(stream, &[wanted.device])?;
        if wanted.zero {
            wait.allowed()?;
        }
        let len = wanted.bytes.max(wanted.layout.extent().end);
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
        let mut remote = None;
        if let Ok(using) = reference.acquire() {
            remote = using.lease().and_then(|lease| lease.remote_owner());
            Stream::check(stream, &[reference.device()])?;
            if stream.is_some() {
                using.buffer().finish_foreign(stream, wait)?;
                using.note_foreign_work_done();
            } else if using.awaits_foreign_work()
                && using.buffer().finish_foreign(None, wait).is_ok()
            {
                // Waiting here saves the two thread switches to the reaper and back.
                using.note_foreign_work_done();
            }
        }
        reference.release(wait)?;
        Ok(remote.map_or_else(|| Promise::ready(()), |remote| remote.flushed()))
    }

    /// Frees the cache. The promise waits for peers to unmap it, but only briefly for one that
    /// is stopped.
    pub fn trim(&self) -> Promise<()> {
        self.catch_up();
        self.heap.cache.evict_all();
        self.heap.cache.freed(None)
    }

    /// Waits until the references that were dropped have ended, with the GPU work on them.
    pub fn settle(&self) {
        COLLECTOR.flush();
        // The first pass ends them; the second runs what that queued.
        REAPER.flush_twice();
    }
}

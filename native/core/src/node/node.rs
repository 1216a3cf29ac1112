//! The operations, as methods of one [`Node`].

mod data;
mod handles;
mod loans;
mod pointers;
mod report;
mod shortage;

use crate::buffer::{Grant, Heap, Mat, Note, Origin, Reference};
use crate::share::{Collected, Event, Holder, Lease, Limits, Owner};
use crate::threads::{COLLECTOR, REAPER};
use crate::{Access, Device, Layout, Memory, Promise, Result, Stream, Wait, timers};
pub use handles::{OpenOptions, ShareOptions};
pub use pointers::{Borrow, Foreign};
pub use report::{BufferInfo, Stats};
pub use shortage::Shortage;

/// One owner and holder of buffers. A process normally has one, for its whole life.
///
/// A method that takes no [`Wait`] may block, unless it says otherwise. None waits for another
/// process: a call that needs a peer's answer returns a [`Promise`].
pub struct Node {
    heap: &'static Heap,
    owner: &'static Owner,
    holder: &'static Holder,
}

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
    /// Starts the node's threads. It touches neither a GPU nor a socket until it needs one.
    pub fn start(limits: Limits) -> Result<&'static Self> {
        let (heap, owner) = (Heap::start()?, Owner::start(limits)?);
        timers::start()?;
        let holder = Holder::start(heap, owner)?;
        heap.cache.on_recall(|block| owner.recall(block));
        // Each of these pools keeps one thread, so a later shortage of threads cannot stall it.
        [&COLLECTOR, &REAPER, &crate::WORKERS].into_iter().for_each(|pool| pool.run(|| ()));
        Ok(Box::leak(Box::new(Self { heap, owner, holder })))
    }

    /// Caps the bytes that this node allocates, cached ones included. Never blocks.
    pub fn set_memory_limit(&self, limit: Option<u64>) {
        self.heap.cache.set_limit(limit);
    }

    /// Sets what to do when an owner that is short of memory asks this process to collect its
    /// garbage. `collect` must not block.
    pub fn on_collect(&self, collect: impl Fn(Collected) + Send + Sync + 'static) {
        self.holder.on_collect(collect);
    }

    /// Sets who is told of each [`Event`]. `observe` may run on any thread, and must not block.
    pub fn on_event(&self, observe: impl Fn(Event) + Send + Sync + 'static) {
        self.owner.observer.set(observe);
    }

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
            self.owner.read_rings();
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
            remote = using.lease::<Lease>().and_then(Lease::connection).cloned();
            Stream::check(stream, &[reference.device()])?;
            if stream.is_some() {
                using.buffer().finish_foreign(stream, wait)?;
                using.note_foreign_work_done();
            } else if using.awaits_foreign_work()
                && using.buffer().finish_foreign(None, wait).is_ok()
            {
                // The reaper would do the same, two thread switches later.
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

    /// Acts on the references that were dropped here, and the releases that peers have sent.
    fn catch_up(&self) {
        COLLECTOR.flush();
        self.owner.catch_up();
    }
}

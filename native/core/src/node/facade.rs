//! The node itself: how it starts, and its settings.

use crate::buffer::Heap;
use crate::holder::Holder;
use crate::ipc::Observer;
use crate::os::threads::{COLLECTOR, REAPER, WORKERS};
use crate::os::timers;
use crate::owner::Owner;
use crate::{Collected, Event, Limits, Result};

/// One owner and holder of buffers. A process normally has one, for its whole life.
///
/// A method that takes no [`Wait`] may block, unless it says otherwise. None waits for another
/// process: a call that needs a peer's answer returns a [`Promise`].
///
/// Here two nodes share one process, as they never need to outside of tests:
///
/// ```
/// use gpu_mat_core::*;
///
/// let (owner, holder) = (Node::start(Limits::default())?, Node::start(Limits::default())?);
/// let wanted = Allocation::like(&Layout::dense(DType::U8, vec![3])?, Device::Host)?;
/// let mat = owner.allocate(&wanted, None, Wait::Yes)?;
/// owner.write(&mat, b"abc", None)?;
///
/// let terms = Terms { access: Access::Read, opens: None, ttl_ms: None, moved: false, tags: vec![] };
/// let (site, stream, deadline) = Default::default();
/// let options = ShareOptions { terms, copy: None, also_copy: |_| false, site, stream, deadline };
/// let bytes = owner.share(&mat, &options, Wait::Yes)?.wait()?.bytes().to_vec();
///
/// let opened = holder.open(Handle::parse(&bytes)?, OpenOptions::default()).wait()?;
/// assert_eq!(owner.write(&mat, b"xyz", None).unwrap_err().reason, Reason::Shared);
/// holder.release(&opened, None, Wait::Yes)?.wait()?;
/// assert_eq!(owner.stats().leases, 0);
/// # Ok::<(), Error>(())
/// ```
pub struct Node {
    pub(super) heap: &'static Heap,
    pub(super) owner: &'static Owner,
    pub(super) holder: &'static Holder,
    observer: &'static Observer,
}

impl Node {
    /// Starts the node's threads. It touches neither a GPU nor a socket until it needs one.
    pub fn start(limits: Limits) -> Result<&'static Self> {
        let observer: &Observer = Box::leak(Box::default());
        let (heap, owner) = (Heap::start()?, Owner::start(limits, observer)?);
        timers::start()?;
        let holder = Holder::start(heap, observer)?;
        heap.cache.on_recall(|block| owner.recall(block));
        // Each of these pools keeps one thread, so a later shortage of threads cannot stall it.
        [&COLLECTOR, &REAPER, &WORKERS].into_iter().for_each(|pool| pool.run(|| ()));
        Ok(Box::leak(Box::new(Self { heap, owner, holder, observer })))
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
        self.observer.set(observe);
    }

    /// Acts on the references that were dropped here, and the releases that peers have sent.
    pub(super) fn catch_up(&self) {
        COLLECTOR.flush();
        self.owner.catch_up();
    }
}

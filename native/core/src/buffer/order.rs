//! Remembers the work that is queued on one buffer, so that later work can wait for it.
//!
//! A read must follow earlier writes, and a write must follow earlier reads and writes. Each piece
//! of queued work leaves its fence here, marked as a read or a write.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use crate::memory::Fence;
use crate::os::locks::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use crate::{Access, Result, Wait};

/// Which earlier work matters.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    /// What a reader must wait for.
    Writes,
    /// What a writer must wait for.
    All,
}

impl Scope {
    /// The earlier work that an access of this kind must follow.
    pub fn before(access: Access) -> Self {
        if access == Access::Write { Self::All } else { Self::Writes }
    }
}

#[derive(Default)]
pub(crate) struct Order {
    /// At most one read and one write for each stream.
    fences: Mutex<Vec<(Fence, Access)>>,
    /// A writing call holds this shared, from the check that it may write until its fence is
    /// recorded. A share takes it exclusively, and so cannot miss a write that is between the two.
    gate: RwLock<()>,
    /// How many grants have given their address to foreign code, whose work leaves no fence here.
    pub(super) exposures: AtomicUsize,
    /// Set once another process may write beside this one.
    contended: AtomicBool,
}

impl Order {
    /// Adds a fence. Forgets those that are done, and those that the new one makes redundant.
    /// A read never replaces a write, because later readers look only at the writes.
    pub fn record(&self, fence: &Fence, access: Access) {
        let mut fences = self.fences.lock();
        fences.retain(|(old, did)| !(old.is_done() || fence.implies(old) && access >= *did));
        fences.push((fence.clone(), access));
    }

    /// The fences in `scope` that are not known to have passed.
    pub fn pending(&self, scope: Scope) -> Vec<Fence> {
        let fences = self.fences.lock();
        let matters = |did: Access| scope == Scope::All || did == Access::Write;
        let pending = fences.iter().filter(|(fence, did)| matters(*did) && !fence.is_done());
        pending.map(|(fence, _)| fence.clone()).collect()
    }

    /// Waits for the work that this library has queued.
    pub fn finish(&self, scope: Scope, wait: Wait) -> Result<()> {
        self.pending(scope).iter().try_for_each(|fence| wait.allowed().and_then(|()| fence.wait()))
    }

    /// Makes `exclude_writers` wait until the guard is dropped.
    pub fn begin_write(&self) -> Result<RwLockReadGuard<'_, ()>> {
        self.gate.try_read().map_or_else(|| Wait::Yes.allowed().map(|()| self.gate.read()), Ok)
    }

    /// Waits for the writing calls under way, and holds back new ones until dropped.
    pub fn exclude_writers(&self, wait: Wait) -> Result<RwLockWriteGuard<'_, ()>> {
        self.gate.try_write().map_or_else(|| wait.allowed().map(|()| self.gate.write()), Ok)
    }

    /// Notes that another process may write to the buffer while this one uses it.
    pub fn contend(&self) {
        self.contended.store(true, SeqCst);
    }

    /// Whether foreign code knows the buffer's address.
    pub fn is_exposed(&self) -> bool {
        self.exposures.load(SeqCst) > 0
    }

    /// Whether someone who cannot see our fences may touch the memory as soon as a call returns.
    pub fn is_observed(&self) -> bool {
        self.is_exposed() || self.contended.load(SeqCst)
    }
}

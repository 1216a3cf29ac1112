//! The work in flight on one buffer, so that later work can be made to wait for it.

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
    pub fn before(access: Access) -> Self {
        if access == Access::Write { Self::All } else { Self::Writes }
    }
}

#[derive(Default)]
pub(crate) struct Order {
    /// At most one read and one write for each stream.
    fences: Mutex<Vec<(Fence, Access)>>,
    /// Each writing call holds this shared, from its permission until its work is queued.
    gate: RwLock<()>,
    /// Grants whose address foreign code has seen. That code's work is on streams we don't know.
    pub(super) exposures: AtomicUsize,
    /// Set once another process may write beside this one.
    contended: AtomicBool,
}

impl Order {
    pub fn record(&self, fence: &Fence, access: Access) {
        let mut fences = self.fences.lock();
        fences.retain(|(old, did)| !(old.is_done() || fence.implies(old) && access >= *did));
        fences.push((fence.clone(), access));
    }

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

    pub fn begin_write(&self) -> RwLockReadGuard<'_, ()> {
        self.gate.read()
    }

    /// Waits for the writing calls under way, and holds back new ones until dropped.
    pub fn exclude_writers(&self, wait: Wait) -> Result<RwLockWriteGuard<'_, ()>> {
        self.gate.try_write().map_or_else(|| wait.allowed().map(|()| self.gate.write()), Ok)
    }

    pub fn contend(&self) {
        self.contended.store(true, SeqCst);
    }

    pub fn is_exposed(&self) -> bool {
        self.exposures.load(SeqCst) > 0
    }

    /// Whether someone who cannot see our fences may touch the memory as soon as a call returns.
    pub fn is_observed(&self) -> bool {
        self.is_exposed() || self.contended.load(SeqCst)
    }
}

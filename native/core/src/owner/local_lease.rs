//! The lease on a handle that is opened in the process that owns its buffer.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::issuer::{Issue, Owner};
use super::ledger::{LOCAL, LeaseKey};
use crate::buffer::{Forward, Lease, Reference};
use crate::{Access, Handle, Promise, Result, Wait, unique_id};

struct LocalLease {
    owner: &'static Owner,
    key: LeaseKey,
    /// Until this is set, dropping the lease gives the open back.
    confirmed: AtomicBool,
}

/// Opens one of `owner`'s own handles. Never blocks.
pub(crate) fn open_locally(owner: &'static Owner, handle: &Handle) -> Result<Reference> {
    let key = (LOCAL, unique_id());
    let buffer = owner.open(handle.ticket(), key)?;
    Reference::opened(buffer, handle, LocalLease { owner, key, confirmed: AtomicBool::new(false) })
}

impl Lease for LocalLease {
    fn confirm(&self) {
        if !self.confirmed.swap(true, SeqCst) {
            self.owner.lock.ledger(|ledger| ledger.confirm(self.key));
        }
    }

    fn forward(&self, request: Forward<'_>, wait: Wait) -> Result<Promise<Handle>> {
        let Forward { buffer, layout, terms, .. } = request;
        // Each write in this process asks the ledger, so this lease never needs to be resumed.
        if terms.access == Access::Read {
            self.owner.lock.ledger(|ledger| ledger.suspend(self.key));
        }
        let by = (LOCAL, Some(self.key.1));
        let issue = Issue { layout, terms, by, receipt: None, has_moved_sibling: false };
        self.owner.issue(buffer, issue, wait).map(Promise::ready)
    }
}

impl Drop for LocalLease {
    fn drop(&mut self) {
        if *self.confirmed.get_mut() {
            self.owner.lock.ledger(|ledger| ledger.release(self.key));
        } else {
            self.owner.lock.shared(|shared| shared.undo(self.key));
        }
    }
}

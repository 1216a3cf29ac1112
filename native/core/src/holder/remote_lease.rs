//! One opened handle. Dropping the lease tells the owner.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Instant;

use super::handle::Handle;
use super::ledger::{LOCAL, LeaseId, Tag, Terms};
use super::owner::Owner;
use super::protocol::{Answer, ToOwner};
use super::remote::{Remote, nonsense};
use crate::buffer::{Buffer, Grant, Origin, Reference, Scope};
use crate::{Access, Layout, Promise, Reason, Result, Wait, unique_id};

pub(crate) struct Lease {
    pub id: LeaseId,
    lender: Lender,
    /// Until this is set, dropping the lease gives the open back.
    confirmed: AtomicBool,
    /// Whether a remote owner waits to hear of that.
    awaited: bool,
    suspension: Arc<Suspension>,
}

/// Forwarding for reading suspends a write lease until a remote owner has agreed to resume it.
#[derive(Default)]
struct Suspension {
    /// How often we have forwarded for reading.
    forwards: AtomicU64,
    /// How many of those came before the last request to resume that succeeded.
    resumed: AtomicU64,
}

enum Lender {
    Local(&'static Owner),
    Remote(Arc<Remote>),
}

impl Lease {
    fn new(lender: Lender, id: LeaseId, awaited: bool) -> Self {
        let (confirmed, suspension) = Default::default();
        Self { id, lender, confirmed, awaited, suspension }
    }

    pub(super) fn remote(remote: Arc<Remote>, id: LeaseId, awaited: bool) -> Self {
        Self::new(Lender::Remote(remote), id, awaited)
    }

    /// Opens a handle in the process that owns it.
    pub fn open_locally(owner: &'static Owner, handle: &Handle) -> Result<Reference> {
        let id = unique_id();
        let buffer = owner.open(handle.ticket(), (LOCAL, id))?;
        Self::new(Lender::Local(owner), id, true).into_reference(buffer, handle)
    }

    /// A reference whose bounds are those of the shared view.
    pub(super) fn into_reference(self, buffer: Arc<Buffer>, handle: &Handle) -> Result<Reference> {
        let extent = handle.layout().extent();
        if extent.end > buffer.len {
            return Err(
                Reason::InvalidHandle.because("the handle's view does not fit into its buffer")
            );
        }
        if handle.access() == Access::Write && !handle.moved() {
            buffer.order.contend();
        }
        Ok(Reference::new(
            Grant::new(buffer, extent, handle.access(), Origin::Shared).with_lease(self),
        ))
    }

    /// The connection to the owner, unless that is this process.
    pub fn connection(&self) -> Option<&Arc<Remote>> {
        match &self.lender {
            Lender::Local(_) => None,
            Lender::Remote(remote) => Some(remote),
        }
    }

    /// Uses the open up for good.
    pub fn confirm(&self) {
        if !self.confirmed.swap(true, SeqCst) && self.awaited {
            match &self.lender {
                Lender::Local(owner) => owner.ledger(|ledger| ledger.confirm((LOCAL, self.id))),
                Lender::Remote(remote) => remote.send(&ToOwner::Confirm { lease: self.id }),
            }
        }
    }

    /// A new handle from the owner. The layout counts from the buffer's start.
    pub fn forward(
        &self,
        buffer: &Arc<Buffer>,
        layout: Layout,
        terms: &Terms,
        deadline: Option<Instant>,
        wait: Wait,
    ) -> Result<Promise<Handle>> {
        let remote = match &self.lender {
            Lender::Remote(remote) => remote,
            Lender::Local(owner) => {
                // Writes in the owner's process are checked one by one, so this need never resume.
                if terms.access == Access::Read {
                    owner.ledger(|ledger| ledger.suspend((LOCAL, self.id)));
                }
                return owner
                    .issue(buffer, layout, terms, (LOCAL, Some(self.id)), None, wait)
                    .map(Promise::ready);
            }
        };
        // Later writes find the lease suspended, and their `Resume` follows our request.
        let _no_writes = buffer.order.exclude_writers(wait)?;
        buffer.order.finish(Scope::before(terms.access), wait)?;
        match terms.access {
            Access::Read => _ = self.suspension.forwards.fetch_add(1, SeqCst),
            Access::Write if !terms.moved => buffer.order.contend(),
            Access::Write => {}
        }
        let (lease, terms) = (self.id, terms.clone());
        let answer =
            remote.ask(|request| ToOwner::Forward { request, lease, layout, terms }, deadline);
        Ok(answer.map(|answer| match answer? {
            Answer::Forwarded { handle } => Handle::parse(&handle),
            _ => Err(nonsense()),
        }))
    }

    /// Whether we have forwarded for reading, and a remote owner has not let us write since.
    pub fn is_suspended(&self) -> bool {
        self.suspension.resumed.load(SeqCst) < self.suspension.forwards.load(SeqCst)
    }

    /// Asks a remote owner for leave to write, if the lease is suspended.
    pub fn resume(&self, buffer: &Buffer, deadline: Option<Instant>) -> Promise<()> {
        let Some(remote) = self.connection().filter(|_| self.is_suspended()) else {
            return Promise::ready(());
        };
        // No forward may come between the count and the request.
        let _no_forwards = buffer.order.begin_write();
        let (suspension, forwards) =
            (self.suspension.clone(), self.suspension.forwards.load(SeqCst));
        let answer = remote.ask(|request| ToOwner::Resume { request, lease: self.id }, deadline);
        answer.map(move |answer| answer.map(|_| _ = suspension.resumed.fetch_max(forwards, SeqCst)))
    }

    /// Revokes the handles that were forwarded to a remote owner under a tag.
    pub fn revoke_forwarded(&self, tag: Tag, deadline: Option<Instant>) -> Promise<()> {
        let Some(remote) = self.connection() else { return Promise::ready(()) };
        remote.ask(|request| ToOwner::RevokeTag { request, tag }, deadline).map(revoked)
    }
}

/// The outcome of a revocation. A dead owner's handles have no opens left.
pub(crate) fn revoked(answer: Result<Answer>) -> Result<()> {
    match answer {
        Err(error) if error.reason != Reason::OwnerDown => Err(error),
        _ => Ok(()),
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let lease = self.id;
        match (&self.lender, *self.confirmed.get_mut()) {
            (Lender::Local(owner), true) => owner.ledger(|ledger| ledger.release((LOCAL, lease))),
            (Lender::Local(owner), false) => owner.books(|books| books.undo((LOCAL, lease))),
            (Lender::Remote(remote), true) => remote.release(lease),
            (Lender::Remote(remote), false) => remote.send(&ToOwner::Undo { lease }),
        }
    }
}

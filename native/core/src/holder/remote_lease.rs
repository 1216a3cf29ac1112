//! The lease on a buffer that another process owns.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Instant;

use super::connection::{Connection, revoked, unfitting_answer};
use crate::buffer::{Buffer, Forward, Lease, RemoteOwner, Scope};
use crate::wire::{Answer, LeaseId, ToOwner};
use crate::{Access, Handle, Promise, Result, Tag, Wait};

pub(super) struct RemoteLease {
    id: LeaseId,
    connection: Arc<Connection>,
    /// Until this is set, dropping the lease gives the open back.
    confirmed: AtomicBool,
    /// Whether the owner expects a `Confirm`, as it does when the block had to be mapped.
    owner_awaits_confirm: bool,
    /// How often we have forwarded for reading. Each time suspends a write lease.
    read_forwards: AtomicU64,
    /// How many of those came before the last `Resume` that the owner granted.
    resumed: once_cell::race::OnceBox<Arc<AtomicU64>>,
    has_forwarded_writing: AtomicBool,
}

impl RemoteLease {
    pub fn new(connection: Arc<Connection>, id: LeaseId, owner_awaits_confirm: bool) -> Self {
        let (confirmed, read_forwards, has_forwarded_writing, resumed) = Default::default();
        Self {
            id,
            connection,
            confirmed,
            owner_awaits_confirm,
            read_forwards,
            has_forwarded_writing,
            resumed,
        }
    }
}

impl Lease for RemoteLease {
    fn confirm(&self) {
        if !self.confirmed.swap(true, SeqCst) && self.owner_awaits_confirm {
            self.connection.send(&ToOwner::Confirm { lease: self.id });
        }
    }

    fn forward(&self, request: Forward<'_>, wait: Wait) -> Result<Promise<Handle>> {
        let Forward { buffer, layout, terms, callers_tags, deadline } = request;
        let lease = self.id;
        let message = |request| ToOwner::Forward {
            request,
            lease,
            layout: layout.clone(),
            terms: terms.clone(),
        };
        // A later write finds the lease suspended, and its `Resume` follows this request.
        let _no_writes = buffer.order.exclude_writers(wait)?;
        buffer.order.finish(Scope::before(terms.access), wait)?;
        match terms.access {
            Access::Read => _ = self.read_forwards.fetch_add(1, SeqCst),
            Access::Write if !terms.moved => buffer.order.contend(),
            Access::Write => {}
        }
        self.has_forwarded_writing.fetch_or(terms.access == Access::Write, SeqCst);
        self.connection.note_tags(callers_tags);
        Ok(self.connection.ask(message, deadline).map(|answer| match answer? {
            Answer::Forwarded { handle } => Handle::parse(&handle),
            _ => Err(unfitting_answer()),
        }))
    }

    fn remote_owner(&self) -> Option<Arc<dyn RemoteOwner>> {
        Some(self.connection.clone())
    }

    fn remote_id(&self) -> Option<LeaseId> {
        Some(self.id)
    }

    fn has_forwarded_writing(&self) -> bool {
        self.has_forwarded_writing.load(SeqCst)
    }

    fn is_suspended(&self) -> bool {
        self.resumed.get().map_or(0, |count| count.load(SeqCst)) < self.read_forwards.load(SeqCst)
    }

    fn resume(&self, buffer: &Buffer, deadline: Option<Instant>) -> Promise<()> {
        // No forward may come between the count and the request.
        let _no_forwards = buffer.order.begin_write();
        let forwards = self.read_forwards.load(SeqCst);
        let resumed = self.resumed.get_or_init(Box::default).clone();
        let message = |request| ToOwner::Resume { request, lease: self.id };
        let answer = self.connection.ask(message, deadline);
        answer.map(move |answer| answer.map(|_| _ = resumed.fetch_max(forwards, SeqCst)))
    }

    fn revoke_forwarded(&self, tag: Tag, deadline: Option<Instant>) -> Promise<()> {
        self.connection.ask(|request| ToOwner::RevokeTag { request, tag }, deadline).map(revoked)
    }
}

impl Drop for RemoteLease {
    fn drop(&mut self) {
        if *self.confirmed.get_mut() {
            self.connection.release(self.id);
        } else {
            self.connection.send(&ToOwner::Undo { lease: self.id });
        }
    }
}

//! What a holder says to one owner, and the requests that wait for that owner's answer.
//!
//! Nothing here blocks. A request ends with its reply, its deadline or the end of the connection,
//! and its callback is then called on one of the library's threads.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use crate::buffer::{OwnerWatch, RemoteOwner};
use crate::ipc::claimant::Claimant;
use crate::ipc::endpoint::owner_down;
use crate::ipc::socket::{STALLED, Socket};
use crate::os::fork::Descriptor;
use crate::os::locks::{Mutex, MutexGuard};
use crate::os::threads::{Alarm, WORKERS};
use crate::wire::version;
use crate::wire::{Answer, Identity, LeaseId, RequestId, Ticket, ToOwner};
use crate::{Error, Handle, Promise, Reason, Result, Tag, unique_id};

/// The most requests that wait for one owner, counting those that timed out before it read them.
const MAX_REQUESTS: usize = 1 << 20;
/// The most opens that need a new mapping at once. Each brings a descriptor, which stays open
/// until the block is mapped.
const MAX_MAPPING: usize = 16;

/// An answer, and the descriptor that came with it.
pub(crate) type Reply = Result<(Answer, Option<Descriptor>)>;
type Callback<T> = Box<dyn FnOnce(T) + Send>;

/// A link to one of the owner's channels.
pub(crate) trait Listener: Send + Sync {
    /// The link's bell has rung, or the connection has ended with this error. Must not block.
    fn bell(&self, disconnected: Option<Error>);
}

pub(crate) struct Connection {
    pub socket: Socket,
    pub owner_name: String,
    /// Opens and releases in shared memory, once the owner has sent its pages.
    pub claimant: Mutex<Claimant>,
    /// Set when a lease ends, which may leave a mapping idle.
    pub has_released: AtomicBool,
    /// Calls `time_out` when a deadline is due.
    alarm: &'static Alarm,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    pending: BTreeMap<RequestId, (Option<Instant>, Callback<Reply>)>,
    deadlines: BTreeSet<(Instant, RequestId)>,
    /// The opens that count against `MAX_MAPPING`.
    mapping: BTreeSet<RequestId>,
    /// The opens that wait until fewer than `MAX_MAPPING` are under way.
    held_back: BTreeMap<RequestId, ToOwner>,
    /// The tags under which we have forwarded handles that may still need revoking.
    tags: BTreeSet<Tag>,
    watches: BTreeMap<u64, Box<dyn FnOnce() + Send>>,
    links: BTreeMap<RequestId, Arc<dyn Listener>>,
    /// Why the connection has ended, once it has.
    failure: Option<Error>,
}

impl Connection {
    /// Greets the owner of `first`.
    pub fn new(socket: Socket, first: &Handle, identity: Identity, alarm: &'static Alarm) -> Self {
        socket.send(&ToOwner::Hello { version: version::CURRENT, identity });
        let (claimant, has_released, state) = Default::default();
        let owner_name = first.owner_name().into();
        Self { socket, owner_name, claimant, has_released, alarm, state }
    }

    /// Sends a message that has no answer.
    pub fn send(&self, message: &ToOwner) {
        self.socket.send(message);
    }

    /// Sends a request, and later calls `done` with its reply or its failure.
    pub fn request(
        &self,
        (id, message): (RequestId, ToOwner),
        deadline: Option<Instant>,
        done: impl FnOnce(Reply) + Send + 'static,
    ) {
        let mut state = self.state.lock();
        if let Err(refusal) = self.admit(&state) {
            return WORKERS.run(|| done(Err(refusal)));
        }
        state.pending.insert(id, (deadline, Box::new(done)));
        state.deadlines.extend(deadline.map(|deadline| (deadline, id)));
        // Sent under the lock, so that the `Undo` of a timeout cannot overtake its `Open`.
        if matches!(message, ToOwner::Open { mapped: false, .. }) {
            state.held_back.insert(id, message);
            self.send_held_back(&mut state);
        } else {
            self.send(&message);
        }
        drop(state);
        deadline.into_iter().for_each(|deadline| self.alarm.set_for(deadline));
    }

    fn admit(&self, state: &State) -> Result<()> {
        state.failure.clone().map_or(Ok(()), Err)?;
        if state.pending.len().max(self.socket.unsent()) >= MAX_REQUESTS {
            return Err(Reason::Limit.because(format!(
                "{MAX_REQUESTS} requests are waiting for the buffer's owner, which is the limit: \
                 it may be stopped"
            )));
        }
        Ok(())
    }

    fn send_held_back(&self, state: &mut State) {
        while state.mapping.len() < MAX_MAPPING
            && let Some((id, message)) = state.held_back.pop_first()
        {
            state.mapping.insert(id);
            self.send(&message);
        }
    }

    /// Notes that an open has been mapped or has failed, so that the next can go to the owner.
    /// Returns false if the open was still held back, so that the owner never saw it.
    pub fn finish_open(&self, id: RequestId) -> bool {
        let mut state = self.state.lock();
        if state.mapping.remove(&id) {
            self.send_held_back(&mut state);
        }
        state.held_back.remove(&id).is_none()
    }

    /// Like `request`, with a promise of the answer.
    pub fn ask(
        &self,
        message: impl FnOnce(RequestId) -> ToOwner,
        deadline: Option<Instant>,
    ) -> Promise<Answer> {
        let (id, (resolver, promise)) = (unique_id(), Promise::pending());
        self.request((id, message(id)), deadline, |reply| {
            resolver.resolve(reply.map(|(answer, _)| answer))
        });
        promise
    }

    /// Tries to take one of a handle's opens in shared memory. False means that the owner must be
    /// asked.
    pub fn claim(&self, ticket: Ticket, lease: LeaseId) -> bool {
        let mut claimant = self.claimant.lock();
        let won = claimant.claim(ticket, lease);
        self.wake_owner_if_asked(claimant, !won);
        won
    }

    /// Ends a lease: in shared memory if the log has room, and otherwise by message.
    pub fn release(&self, lease: LeaseId) {
        self.has_released.store(true, Relaxed);
        let mut claimant = self.claimant.lock();
        if claimant.release(lease) {
            self.wake_owner_if_asked(claimant, true)
        } else {
            self.send(&ToOwner::Release { lease })
        }
    }

    fn wake_owner_if_asked(&self, claimant: MutexGuard<'_, Claimant>, released: bool) {
        let asked = claimant.take_wake_request(released);
        drop(claimant);
        if asked {
            self.send(&ToOwner::Wake);
        }
    }

    /// Ends the opens that a handle has left.
    pub fn revoke(&self, handle: &Handle, deadline: Option<Instant>) -> Promise<()> {
        let ticket = handle.ticket();
        self.ask(|request| ToOwner::Revoke { request, ticket }, deadline).map(revoked)
    }

    /// Notes that we are about to forward a handle under these tags.
    pub fn note_tags(&self, tags: &[Tag]) {
        self.state.lock().tags.extend(tags);
    }

    /// Revokes what we forwarded under a noted tag, without waiting for the answer.
    pub fn revoke_tag(&self, tag: Tag) {
        if self.state.lock().tags.remove(&tag) {
            self.send(&ToOwner::RevokeTag { request: unique_id(), tag });
        }
    }

    /// Keeps `listener` until `forget`, or the end of the connection.
    pub fn listen(&self, link: RequestId, listener: Arc<dyn Listener>) {
        let mut state = self.state.lock();
        match state.failure.clone() {
            None => _ = state.links.insert(link, listener),
            failure => MutexGuard::unlocked(&mut state, || listener.bell(failure)),
        }
    }

    /// False if the link was not listed.
    pub fn forget(&self, link: RequestId) -> bool {
        let listener = self.state.lock().links.remove(&link);
        listener.is_some()
    }

    pub fn ring(&self, link: RequestId) {
        let listener = self.state.lock().links.get(&link).cloned();
        listener.inspect(|listener| listener.bell(None));
    }

    /// Fails the requests that are overdue, and says when the next will be.
    pub fn time_out(&self) -> Option<Instant> {
        loop {
            let (deadline, request) = *self.state.lock().deadlines.first()?;
            if deadline > Instant::now() {
                return Some(deadline);
            }
            let why = "the buffer's owner did not answer in time: it may be stopped or overloaded";
            self.deliver(request, Err(Reason::Timeout.because(why)));
        }
    }

    /// Gives a reply to its request's callback. If the request has timed out and the reply is a
    /// new handle, nobody will ever see that handle, so it is revoked.
    pub fn deliver(&self, request: RequestId, reply: Reply) {
        let mut state = self.state.lock();
        if let Some((deadline, done)) = state.pending.remove(&request) {
            deadline.inspect(|&deadline| _ = state.deadlines.remove(&(deadline, request)));
            drop(state);
            done(reply);
        } else if let Ok((Answer::Forwarded { handle }, _)) = reply
            && let Ok(handle) = Handle::parse(&handle)
        {
            self.send(&ToOwner::Revoke { request: unique_id(), ticket: handle.ticket() });
        }
    }

    /// Fails every request, now and later, and calls the watchers. `refusal` is the owner's reason
    /// for closing the connection; without one the owner has died.
    pub fn end(&self, refusal: Option<Error>) {
        let failure = refusal.unwrap_or_else(owner_down);
        let ended = State { failure: Some(failure.clone()), ..State::default() };
        let old = std::mem::replace(&mut *self.state.lock(), ended);
        old.pending.into_values().for_each(|(_, done)| done(Err(failure.clone())));
        old.links.into_values().for_each(|link| link.bell(Some(failure.clone())));
        old.watches.into_values().for_each(|callback| callback());
    }
}

impl RemoteOwner for Connection {
    fn is_down(&self) -> bool {
        self.state.lock().failure.as_ref().is_some_and(|error| error.reason == Reason::OwnerDown)
    }

    fn flushed(&self) -> Promise<()> {
        if !self.socket.is_catching_up() {
            return Promise::ready(());
        }
        self.synced(Some(Instant::now() + STALLED))
    }

    fn synced(&self, deadline: Option<Instant>) -> Promise<()> {
        self.ask(|request| ToOwner::Sync { request }, deadline).map(|_| Ok(()))
    }

    fn watch(self: Arc<Self>, callback: Box<dyn FnOnce() + Send>) -> OwnerWatch {
        let (id, mut state) = (unique_id(), self.state.lock());
        if state.failure.is_some() {
            WORKERS.run(callback);
        } else {
            state.watches.insert(id, callback);
        }
        let connection = Arc::downgrade(&self);
        OwnerWatch(Some(Box::new(move || {
            let callback = connection.upgrade().and_then(|it| it.state.lock().watches.remove(&id));
            drop(callback);
        })))
    }
}

/// The outcome of a revocation. It succeeds if the owner is dead, since its handles cannot open.
pub(crate) fn revoked<T>(answer: Result<T>) -> Result<()> {
    match answer {
        Err(error) if error.reason != Reason::OwnerDown => Err(error),
        _ => Ok(()),
    }
}

pub(super) fn unfitting_answer() -> Error {
    Reason::System.because("the buffer's owner gave an answer that does not fit the request")
}

//! A holder's end of one connection: its requests, and its cache of the owner's blocks.
//!
//! Every lease holds this, so the socket stays open for as long as we use the owner's memory.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use super::board::{self, Board};
use super::claim::Claims;
use super::endpoint::owner_down;
use super::events::Event;
use super::handle::{Handle, OwnerId};
use super::holder::{Collected, Holder, OwnerWatch};
use super::lease::Lease;
use super::ledger::{LeaseId, Tag};
use super::link::{BACKLOG, Link, Receiver, STALLED, TURN};
use super::mappings::{Mappings, mapped_access};
use super::protocol::{Answer, Identity, RequestId, ToHolder, ToOwner, VERSION};
use super::reactor::Source;
use super::ring;
use crate::buffer::{Buffer, Reference};
use crate::fork::Descriptor;
use crate::memory::host::shm::Words;
use crate::memory::{Export, cuda};
use crate::sync::{Mutex, MutexGuard};
use crate::threads::{Standby, WORKERS};
use crate::{Error, Promise, Reason, Result, unique_id};

/// The most requests that wait for one owner, counting those that timed out before it read them.
const MAX_REQUESTS: usize = 1 << 20;
/// The most opens that need a new mapping at once. Each brings a descriptor, which stays open
/// until the block is mapped.
const MAX_MAPPING: usize = 16;

type Reply = Result<(Answer, Option<Descriptor>)>;
type Callback<T> = Box<dyn FnOnce(T) + Send>;

pub(crate) struct Remote {
    holder: &'static Holder,
    owner: OwnerId,
    owner_name: String,
    link: Link,
    state: Mutex<State>,
    claims: Mutex<Claims>,
    /// Whether a lease has ended since the idle mappings were last dropped.
    may_have_idle_mappings: AtomicBool,
}

#[derive(Default)]
struct State {
    pending: BTreeMap<RequestId, (Option<Instant>, Callback<Reply>)>,
    deadlines: BTreeSet<(Instant, RequestId)>,
    /// The opens that count against `MAX_MAPPING`, and those that wait for their turn.
    mapping: BTreeSet<RequestId>,
    held_back: BTreeMap<RequestId, ToOwner>,
    /// The tags under which we have forwarded handles that may still need revoking.
    tags: BTreeSet<Tag>,
    mappings: Mappings,
    watches: BTreeMap<u64, Callback<()>>,
    /// Why the owner turned us away, if it did.
    goodbye: Option<Error>,
    ended: bool,
}

impl Remote {
    pub(super) fn new(
        holder: &'static Holder,
        first: &Handle,
        socket: Descriptor,
        identity: Identity,
    ) -> Result<Arc<Self>> {
        let link = Link::new(socket)?;
        link.send(&ToOwner::Hello { version: VERSION, identity });
        Ok(Arc::new(Self {
            holder,
            owner: first.body.owner,
            owner_name: first.owner_name().into(),
            link,
            state: Mutex::default(),
            claims: Mutex::default(),
            may_have_idle_mappings: AtomicBool::new(false),
        }))
    }

    pub(super) fn start(self: &Arc<Self>) -> Result<()> {
        self.link.start(self.clone()).inspect_err(|error| {
            self.state.lock().goodbye = Some(error.clone());
            self.end();
        })
    }

    pub(super) fn send(&self, message: &ToOwner) {
        self.link.send(message);
    }

    /// Resolves when the owner can see all that we have sent, or has been found stalled.
    pub fn flushed(&self) -> Promise<()> {
        if !self.link.is_catching_up() {
            return Promise::ready(());
        }
        self.ask(|request| ToOwner::Sync { request }, Some(Instant::now() + STALLED))
            .map(|_| Ok(()))
    }

    /// Calls `done`, on one of the library's threads, with the reply, the timeout or the end.
    fn request(
        &self,
        (id, message): (RequestId, ToOwner),
        deadline: Option<Instant>,
        done: impl FnOnce(Reply) + Send + 'static,
    ) {
        let mut state = self.state.lock();
        let is_full = state.pending.len().max(self.link.unsent()) >= MAX_REQUESTS;
        if state.ended || is_full {
            let error = if state.ended { state.failure() } else { too_many_requests() };
            return WORKERS.run(|| done(Err(error)));
        }
        state.pending.insert(id, (deadline, Box::new(done)));
        state.deadlines.extend(deadline.map(|deadline| (deadline, id)));
        // Under the lock, so that what a timeout sends comes after it.
        if matches!(message, ToOwner::Open { mapped: false, .. }) {
            state.held_back.insert(id, message);
            self.send_held_back(&mut state);
        } else {
            self.send(&message);
        }
        drop(state);
        deadline.into_iter().for_each(|deadline| self.holder.alarm.ring_by(deadline));
    }

    fn send_held_back(&self, state: &mut State) {
        while state.mapping.len() < MAX_MAPPING
            && let Some((id, message)) = state.held_back.pop_first()
        {
            state.mapping.insert(id);
            self.send(&message);
        }
    }

    /// Sends a request. The promise has its answer, or `Timeout` at the deadline.
    pub(super) fn ask(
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

    /// Opens a handle on the board, if its block is mapped and the board offers it. Never blocks.
    pub fn claim(self: &Arc<Self>, handle: &Handle) -> Option<Result<Reference>> {
        let (buffer, id) = (self.mapping(handle)?, unique_id());
        let mut claims = self.claims.lock();
        let won = claims.claim(handle.ticket(), id);
        self.ring_bell(claims, !won);
        won.then(|| Lease::remote(self.clone(), id, false).into_reference(buffer, handle))
    }

    pub(super) fn release(&self, lease: LeaseId) {
        self.may_have_idle_mappings.store(true, Relaxed);
        let mut claims = self.claims.lock();
        if claims.release(lease) {
            self.ring_bell(claims, true)
        } else {
            self.send(&ToOwner::Release { lease })
        }
    }

    fn ring_bell(&self, claims: MutexGuard<'_, Claims>, released: bool) {
        let wanted = claims.take_bell(released);
        drop(claims);
        if wanted {
            self.send(&ToOwner::Wake);
        }
    }

    /// Asks for a lease, and maps the block unless we have it. `done` runs on one of the
    /// library's threads.
    pub fn open(
        self: &Arc<Self>,
        handle: Handle,
        deadline: Option<Instant>,
        done: impl FnOnce(Result<Reference>) + Send + 'static,
    ) {
        // Held until the reply, so that the mapping cannot be dropped as idle meanwhile.
        let (this, id, known) = (self.clone(), unique_id(), self.mapping(&handle));
        let mapped = known.is_some();
        let request = (id, ToOwner::Open { lease: id, ticket: handle.ticket(), mapped });
        let standby = Arc::new(Standby::default());
        let mapper = standby.clone();
        self.request(request, deadline, move |reply| {
            let turn = MappingTurn(this.clone(), id);
            let (answer, file) = match reply {
                Ok(reply) => reply,
                Err(error) => {
                    let was_sent = this.state.lock().held_back.remove(&id).is_none();
                    if error.reason == Reason::Timeout && was_sent {
                        this.send(&ToOwner::Undo { lease: id });
                    }
                    return done(Err(error));
                }
            };
            // From here on, a failure drops the lease, and that gives the open back.
            let lease = Lease::remote(this.clone(), id, !mapped);
            match this.mapping(&handle).or(known) {
                Some(buffer) => done(lease.into_reference(buffer, &handle)),
                None => mapper.run(move || {
                    let buffer = this.map(&handle, answer, file);
                    drop(turn);
                    match buffer.and_then(move |buffer| lease.into_reference(buffer, &handle)) {
                        Ok(opened) => done(Ok(opened)),
                        // Whoever hears of the failure must find the open given back.
                        Err(error) => this
                            .ask(|request| ToOwner::Sync { request }, deadline)
                            .then(|_| done(Err(error))),
                    }
                }),
            }
        });
        if !mapped {
            // Two fewer threads to wake between the reply and the mapping.
            let this = self.clone();
            standby.start(move || this.link.serve(&this, TURN));
        }
    }

    /// Ends the opens that a handle has left.
    pub fn revoke(&self, handle: &Handle, deadline: Option<Instant>) -> Promise<Answer> {
        self.ask(|request| ToOwner::Revoke { request, ticket: handle.ticket() }, deadline)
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

    pub(super) fn drop_idle_mappings(&self) {
        let mut next = self.may_have_idle_mappings.swap(false, Relaxed).then_some(0);
        while let Some(first) = next {
            next = self.state.lock().mappings.drop_idle(first);
        }
    }

    fn mapping(&self, handle: &Handle) -> Option<Arc<Buffer>> {
        self.state.lock().mappings.get(handle)
    }

    fn map(
        self: &Arc<Self>,
        handle: &Handle,
        answer: Answer,
        file: Option<Descriptor>,
    ) -> Result<Arc<Buffer>> {
        let Answer::Opened { block_len, ipc } = answer else { return Err(nonsense()) };
        let device = handle.device()?;
        let export = match (ipc.try_into(), file) {
            (Ok(ipc), _) => Export::Ipc(ipc),
            (_, Some(file)) => Export::Descriptor(Arc::new(file)),
            _ => return Err(Error::descriptors("receiving a buffer from its owner")),
        };
        let backend = device.backend()?;
        let import_once =
            |export: &Export| backend.import(export, block_len, mapped_access(handle));
        let import = |export: &Export| match import_once(export) {
            Err(error) if error.reason == Reason::Limit => {
                self.holder.drop_idle_mappings();
                import_once(export)
            }
            region => region,
        };
        let region = import(&export).or_else(|refusal| match &export {
            Export::Ipc(ipc) => {
                import(&Export::Ipc(cuda::foreign::disown(ipc, &refusal).ok_or(refusal)?))
            }
            Export::Descriptor(_) => Err(refusal),
        });
        // Only a live owner vouches for an IPC handle: a stale one can show another buffer.
        self.link.serve(self, BACKLOG);
        let mut state = self.state.lock();
        if state.ended {
            drop(state);
            return Err(owner_down());
        }
        let receipt = state.mappings.receipt(self, handle.body.block);
        let buffer = self.holder.heap.adopt(device, receipt.attach(region?), block_len);
        Ok(state.mappings.insert(handle, buffer))
    }

    /// Calls `callback`, on one of the library's threads, when the owner has died.
    pub fn watch(self: &Arc<Self>, callback: impl FnOnce() + Send + 'static) -> OwnerWatch {
        let (id, mut state) = (unique_id(), self.state.lock());
        if state.ended {
            WORKERS.run(callback);
        } else {
            state.watches.insert(id, Box::new(|()| callback()));
        }
        OwnerWatch { remote: Arc::downgrade(self), id }
    }

    pub(super) fn unwatch(&self, id: u64) {
        let callback = self.state.lock().watches.remove(&id);
        drop(callback);
    }

    /// Fails the requests that are overdue, and says when the next will be.
    pub(super) fn time_out(self: &Arc<Self>) -> Option<Instant> {
        loop {
            let (deadline, request) = *self.state.lock().deadlines.first()?;
            if deadline > Instant::now() {
                return Some(deadline);
            }
            let why = "the buffer's owner did not answer in time: it may be stopped or overloaded";
            self.settle(request, Err(Reason::Timeout.because(why)));
        }
    }

    /// Hands a reply to whoever still waits for it.
    fn settle(&self, request: RequestId, reply: Reply) {
        let mut state = self.state.lock();
        if let Some((deadline, done)) = state.pending.remove(&request) {
            deadline
                .into_iter()
                .for_each(|deadline| _ = state.deadlines.remove(&(deadline, request)));
            drop(state);
            done(reply);
        } else if let Ok((Answer::Forwarded { handle }, _)) = reply
            && let Ok(handle) = Handle::parse(&handle)
        {
            self.send(&ToOwner::Revoke { request: unique_id(), ticket: handle.ticket() });
        }
    }
}

/// When dropped, lets the next open that needs a mapping go to the owner.
struct MappingTurn(Arc<Remote>, RequestId);

impl Drop for MappingTurn {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        if state.mapping.remove(&self.1) {
            self.0.send_held_back(&mut state);
        }
    }
}

impl State {
    fn failure(&self) -> Error {
        self.goodbye.clone().unwrap_or_else(owner_down)
    }
}

impl Source for Remote {
    fn ready(self: Arc<Self>) {
        self.link.serve(&self, TURN);
    }
}

impl Receiver for Remote {
    type Message = ToHolder;

    fn receive(self: &Arc<Self>, message: ToHolder, file: Option<Descriptor>) -> bool {
        let words = |count| Words::open(file.as_ref()?.as_fd(), count).ok();
        match message {
            ToHolder::Goodbye { refusal } => self.state.lock().goodbye = Some(refusal.into()),
            ToHolder::Reply { request, outcome } => {
                self.settle(request, outcome.map(|answer| (answer, file)).map_err(Into::into));
            }
            ToHolder::Unmap { block } => self.state.lock().mappings.remove(self, block),
            ToHolder::Board => self.claims.lock().board = words(board::WORDS).map(Board),
            ToHolder::Ring => self.claims.lock().ring = words(ring::WORDS).map(ring::Writer::new),
            ToHolder::Collect { round } => {
                let collected = Collected { remote: self.clone(), round };
                if let Some(collect) = self.holder.collect.get() {
                    collect(collected);
                }
            }
        }
        true
    }

    fn end(self: &Arc<Self>) {
        let mut state = self.state.lock();
        let ended = State { ended: true, goodbye: state.goodbye.clone(), ..State::default() };
        let old = std::mem::replace(&mut *state, ended);
        drop(state);
        self.holder.forget(self.owner, old.goodbye.is_none());
        let error = old.failure();
        // Mappings that are in use go on, held by their leases.
        drop(old.mappings);
        old.pending.into_values().for_each(|(_, done)| done(Err(error.clone())));
        old.watches.into_values().for_each(|callback| callback(()));
        if old.goodbye.is_none() {
            self.holder.observer.tell(Event::OwnerDown { name: self.owner_name.clone() });
        }
    }
}

fn too_many_requests() -> Error {
    Reason::Limit.because(format!(
        "{MAX_REQUESTS} requests are waiting for the buffer's owner, which is the limit: it may be stopped"
    ))
}

pub(super) fn nonsense() -> Error {
    Reason::System.because("the buffer's owner gave an answer that does not fit the request")
}

//! A holder's end of one connection: its requests, and its cache of the owner's blocks.
//!
//! Every lease holds this, so the socket stays open for as long as we use the owner's memory.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::board::{self, Board};
use super::claim::Claims;
use super::endpoint::owner_down;
use super::events::Event;
use super::handle::{Handle, OwnerId};
use super::holder::{Collected, Holder, OwnerWatch};
use super::lease::Lease;
use super::ledger::LeaseId;
use super::link::{BACKLOG, Link, Receiver, TURN};
use super::mappings::{Mappings, mapped_access};
use super::protocol::{Answer, Identity, RequestId, ToHolder, ToOwner, VERSION};
use super::reactor::Source;
use super::ring;
use crate::buffer::{Buffer, Reference};
use crate::fork::Socket;
use crate::memory::host::shm::Words;
use crate::memory::{Export, cuda};
use crate::sync::{Mutex, MutexGuard};
use crate::threads::{Standby, WORKERS};
use crate::{Error, Reason, Result, unique_id};

/// The deadline of a request whose caller names none.
const PATIENCE: Duration = Duration::from_secs(5);

type Reply = Result<(Answer, Option<OwnedFd>)>;
type Callback<T> = Box<dyn FnOnce(T) + Send>;

pub(crate) struct Remote {
    holder: &'static Holder,
    owner: OwnerId,
    owner_name: String,
    link: Link,
    state: Mutex<State>,
    claims: Mutex<Claims>,
}

#[derive(Default)]
struct State {
    pending: BTreeMap<RequestId, (Option<Instant>, Callback<Reply>)>,
    deadlines: BTreeSet<(Instant, RequestId)>,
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
        socket: Socket,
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

    /// Whether some of what we have sent is not in the socket yet, but soon will be.
    pub fn is_catching_up(&self) -> bool {
        self.link.is_catching_up()
    }

    /// Calls `done`, on one of the library's threads, with the reply, the timeout or the end.
    fn request(
        &self,
        (id, message): (RequestId, ToOwner),
        deadline: Option<Instant>,
        done: impl FnOnce(Reply) + Send + 'static,
    ) {
        let mut state = self.state.lock();
        if state.ended {
            let error = state.failure();
            return WORKERS.run(|| done(Err(error)));
        }
        state.pending.insert(id, (deadline, Box::new(done)));
        state.deadlines.extend(deadline.map(|deadline| (deadline, id)));
        // Under the lock, so that what a timeout sends comes after it.
        self.send(&message);
        drop(state);
        deadline.into_iter().for_each(|deadline| self.holder.alarm.ring_by(deadline));
    }

    /// Sends a request and waits for its answer.
    pub(super) fn ask(&self, message: impl FnOnce(RequestId) -> ToOwner) -> Result<Answer> {
        let (id, (sender, reply)) = (unique_id(), mpsc::channel());
        self.request((id, message(id)), Some(Instant::now() + PATIENCE), move |reply| {
            _ = sender.send(reply)
        });
        reply.recv().unwrap_or_else(|_| Err(owner_down())).map(|(answer, _)| answer)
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
        let (this, id, mapped) = (self.clone(), unique_id(), self.mapping(&handle).is_some());
        let request = (id, ToOwner::Open { lease: id, ticket: handle.ticket(), mapped });
        let standby = Arc::new(Standby::default());
        let mapper = standby.clone();
        self.request(request, deadline, move |reply| {
            let (answer, file) = match reply {
                Ok(reply) => reply,
                Err(error) => {
                    if error.reason == Reason::Timeout {
                        this.send(&ToOwner::Undo { lease: id });
                    }
                    return done(Err(error));
                }
            };
            // From here on, a failure drops the lease, and that gives the open back.
            let lease = Lease::remote(this.clone(), id, !mapped);
            match this.mapping(&handle) {
                Some(buffer) => done(lease.into_reference(buffer, &handle)),
                None => mapper.run(move || {
                    let buffer = this.map(&handle, answer, file);
                    let opened =
                        buffer.and_then(move |buffer| lease.into_reference(buffer, &handle));
                    if opened.is_err() {
                        // Whoever hears of the failure must find the open given back.
                        let _ = this.ask(|request| ToOwner::Sync { request });
                    }
                    done(opened);
                }),
            }
        });
        if !mapped {
            // Two fewer threads to wake between the reply and the mapping.
            let this = self.clone();
            standby.start(move || this.link.serve(&this, TURN));
        }
    }

    pub fn revoke(&self, handle: &Handle) -> Result<()> {
        self.ask(|request| ToOwner::Revoke { request, ticket: handle.ticket() }).map(drop)
    }

    /// Revokes what we forwarded under a tag, without waiting for the answer.
    pub fn revoke_tag(&self, tag: u64) {
        self.send(&ToOwner::RevokeTag { request: unique_id(), tag });
    }

    fn mapping(&self, handle: &Handle) -> Option<Arc<Buffer>> {
        self.state.lock().mappings.get(handle)
    }

    fn map(
        self: &Arc<Self>,
        handle: &Handle,
        answer: Answer,
        file: Option<OwnedFd>,
    ) -> Result<Arc<Buffer>> {
        let Answer::Opened { block_len, ipc } = answer else { return Err(nonsense()) };
        let device = handle.device()?;
        let export = match (ipc.try_into(), file) {
            (Ok(ipc), _) => Export::Ipc(ipc),
            (_, Some(file)) => Export::Descriptor(Arc::new(file)),
            _ => return Err(Error::descriptors("receiving a buffer from its owner")),
        };
        let backend = device.backend()?;
        let import = |export: &Export| backend.import(export, block_len, mapped_access(handle));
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

    fn receive(self: &Arc<Self>, message: ToHolder, file: Option<OwnedFd>) -> bool {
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

pub(super) fn nonsense() -> Error {
    Reason::System.because("the buffer's owner gave an answer that does not fit the request")
}

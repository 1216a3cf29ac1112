//! A holder's dealings with one owner: opening its handles, mapping its blocks, and acting on what
//! it sends.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::connection::{Connection, unfitting_answer};
use super::mappings::{Mappings, mapped_access};
use super::remote_lease::RemoteLease;
use crate::buffer::{Buffer, Heap, Reference, RemoteOwner};
use crate::ipc::endpoint::owner_down;
use crate::ipc::open_table::{self, OpenTable};
use crate::ipc::reactor::Source;
use crate::ipc::socket::{ALL_SENT_SO_FAR, PACKETS_PER_TURN, Receiver};
use crate::ipc::{Event, Observer, claim_log};
use crate::memory::host::shm::Words;
use crate::memory::{Export, Region, cuda};
use crate::os::fork::Descriptor;
use crate::os::locks::Mutex;
use crate::os::threads::{COLLECTOR, Standby};
use crate::wire::{Answer, LeaseId, OwnerId, ToHolder, ToOwner};
use crate::{Error, Handle, Promise, Reason, Result, unique_id};

/// What a session needs of the process that it is in.
pub(super) trait Context: Sync {
    fn heap(&self) -> &'static Heap;

    fn observer(&self) -> &Observer;

    /// Has the process run its garbage collector, and then drop `done`.
    fn collect(&self, done: Collected);

    /// Unmaps the blocks, of any owner, that are cached but not open.
    fn drop_idle_mappings(&self);

    /// Removes a session that has ended.
    fn forget(&self, owner: OwnerId, died: bool);
}

pub(crate) struct Session {
    pub connection: Arc<Connection>,
    context: &'static dyn Context,
    owner: OwnerId,
    /// `None` once the connection has ended.
    mappings: Mutex<Option<Mappings>>,
    /// Why the owner turned us away, if it did.
    refusal: Mutex<Option<Error>>,
}

impl Session {
    pub(super) fn new(
        context: &'static dyn Context,
        owner: OwnerId,
        connection: Connection,
    ) -> Self {
        let connection = Arc::new(connection);
        let mappings = Mutex::new(Some(Mappings::new(connection.clone())));
        Self { connection, context, owner, mappings, refusal: Mutex::default() }
    }

    /// Begins to read what the owner sends.
    pub(super) fn start(self: &Arc<Self>) -> Result<()> {
        self.connection.socket.start(self.clone()).inspect_err(|error| {
            *self.refusal.lock() = Some(error.clone());
            self.end();
        })
    }

    /// Opens a handle with no message, if its block is mapped and the owner's open table offers
    /// it. Never blocks.
    pub fn claim(&self, handle: &Handle) -> Option<Result<Reference>> {
        let (buffer, id) = (self.mapping(handle)?, unique_id());
        let won = self.connection.claim(handle.ticket(), id);
        won.then(|| {
            Reference::opened(buffer, handle, RemoteLease::new(self.connection.clone(), id, false))
        })
    }

    /// Asks for a lease, and maps the block unless we have it. `done` runs on one of the
    /// library's threads.
    pub fn open(
        self: &Arc<Self>,
        handle: Handle,
        deadline: Option<Instant>,
        done: impl FnOnce(Result<Reference>) + Send + 'static,
    ) {
        let this = self.clone();
        self.lease(handle, false, deadline, move |leased| done(this.reference(leased)));
    }

    /// Like `open` for each handle. All the requests are sent before any answer is awaited, and
    /// only the first for each block maps it.
    pub fn open_all(
        self: Arc<Self>,
        handles: Vec<Handle>,
        deadline: Option<Instant>,
    ) -> Promise<Vec<Result<Reference>>> {
        let mut blocks = BTreeSet::new();
        let lease = |handle: Handle| {
            let (resolver, promise) = Promise::pending();
            let mapped_by_another = !blocks.insert((handle.body.block, mapped_access(&handle)));
            self.lease(handle, mapped_by_another, deadline, |leased| resolver.resolve(leased));
            promise
        };
        Promise::all(handles.into_iter().map(lease).collect())
            .map(move |all| Ok(all?.into_iter().map(|leased| self.reference(leased)).collect()))
    }

    fn reference(&self, leased: Result<Leased>) -> Result<Reference> {
        let Leased { handle, lease, buffer } = leased?;
        let buffer = buffer.or_else(|| self.mapping(&handle)).ok_or_else(owner_down)?;
        Reference::opened(buffer, &handle, lease)
    }

    fn lease(
        self: &Arc<Self>,
        handle: Handle,
        mapped_by_another: bool,
        deadline: Option<Instant>,
        done: impl FnOnce(Result<Leased>) + Send + 'static,
    ) {
        // `known` is held until the reply, so that it cannot be dropped as idle meanwhile.
        let (this, id, known) = (self.clone(), unique_id(), self.mapping(&handle));
        let mapped = known.is_some() || mapped_by_another;
        let request = (id, ToOwner::Open { lease: id, ticket: handle.ticket(), mapped });
        let standby = Arc::new(Standby::default());
        let mapper = standby.clone();
        self.connection.request(request, deadline, move |reply| {
            let (answer, file) = match reply {
                Ok(reply) => reply,
                Err(error) => {
                    if this.connection.finish_open(id) && error.reason == Reason::Timeout {
                        this.connection.send(&ToOwner::Undo { lease: id });
                    }
                    return done(Err(error));
                }
            };
            let under_way = OpenUnderWay(this.connection.clone(), id);
            // From here on, a failure drops the lease, and that gives the open back.
            let lease = RemoteLease::new(this.connection.clone(), id, !mapped);
            let buffer = this.mapping(&handle).or(known);
            if buffer.is_some() || mapped {
                return done(Ok(Leased { handle, lease, buffer }));
            }
            mapper.run(move || {
                let buffer = this.map(&handle, answer, file);
                drop(under_way);
                match buffer {
                    Ok(buffer) => done(Ok(Leased { handle, lease, buffer: Some(buffer) })),
                    // The caller may try again at once, so the owner must first get the open back.
                    Err(error) => {
                        drop(lease);
                        this.connection.synced(deadline).then(|_| done(Err(error)));
                    }
                }
            });
        });
        if !mapped {
            // The worker that will map the block reads the reply itself, which saves two wake-ups.
            let this = self.clone();
            standby.start(move || this.connection.socket.serve(&this, PACKETS_PER_TURN));
        }
    }

    /// Ends the opens that a handle has left.
    pub fn revoke(&self, handle: &Handle, deadline: Option<Instant>) -> Promise<()> {
        self.connection.revoke(handle, deadline)
    }

    pub(super) fn drop_idle_mappings(&self) {
        let mut next = self.connection.has_released.swap(false, Relaxed).then_some(0);
        while let Some(first) = next {
            next = self.mappings.lock().as_mut().and_then(|mappings| mappings.drop_idle(first));
        }
    }

    fn mapping(&self, handle: &Handle) -> Option<Arc<Buffer>> {
        self.mappings.lock().as_ref()?.get(handle)
    }

    /// Maps the block that an answer to `Open` describes, and caches the mapping.
    fn map(
        self: &Arc<Self>,
        handle: &Handle,
        answer: Answer,
        file: Option<Descriptor>,
    ) -> Result<Arc<Buffer>> {
        let Answer::Opened { block_len, ipc } = answer else { return Err(unfitting_answer()) };
        let device = handle.device()?;
        let export = match (ipc.try_into(), file) {
            (Ok(ipc), _) => Export::Ipc(ipc),
            (_, Some(file)) => Export::Descriptor(Arc::new(file)),
            _ => return Err(Error::descriptors("receiving a buffer from its owner")),
        };
        let region = self.import(handle, &export, block_len);
        // An IPC handle of a dead owner can show another buffer, so make sure that it still lives.
        self.connection.socket.serve(self, ALL_SENT_SO_FAR);
        let mut mappings = self.mappings.lock();
        let mappings = mappings.as_mut().ok_or_else(owner_down)?;
        let region = mappings.notify_on_unmap(handle.body.block, region?);
        Ok(mappings.insert(handle, self.context.heap().adopt(device, region, block_len)))
    }

    fn import(&self, handle: &Handle, export: &Export, len: u64) -> Result<Box<dyn Region>> {
        let backend = handle.device()?.backend()?;
        let import = |export: &Export| backend.import(export, len, mapped_access(handle));
        match (import(export), export) {
            (Err(error), _) if error.reason == Reason::Limit => {
                self.context.drop_idle_mappings();
                import(export)
            }
            // The driver refuses a handle whose maker had our pid, in another PID namespace.
            (Err(refusal), Export::Ipc(ipc)) => {
                import(&Export::Ipc(cuda::foreign::disown(ipc, &refusal).ok_or(refusal)?))
            }
            (region, _) => region,
        }
    }
}

/// A lease that the owner has granted.
struct Leased {
    handle: Handle,
    lease: RemoteLease,
    /// `None` if another open of the same batch maps the block.
    buffer: Option<Arc<Buffer>>,
}

/// When dropped, lets the next open that needs a mapping go to the owner.
struct OpenUnderWay(Arc<Connection>, LeaseId);

impl Drop for OpenUnderWay {
    fn drop(&mut self) {
        self.0.finish_open(self.1);
    }
}

impl Source for Session {
    fn ready(self: Arc<Self>) {
        self.connection.socket.serve(&self, PACKETS_PER_TURN);
    }
}

impl Receiver for Session {
    type Message = ToHolder;

    fn receive(self: &Arc<Self>, message: ToHolder, file: Option<Descriptor>) -> bool {
        let connection = &self.connection;
        let words = |count| Words::open(file.as_ref()?.as_fd(), count).ok();
        match message {
            ToHolder::Goodbye { refusal } => *self.refusal.lock() = Some(refusal.into()),
            ToHolder::Reply { request, outcome } => {
                connection.deliver(request, outcome.map(|it| (it, file)).map_err(Into::into));
            }
            ToHolder::Unmap { block } => {
                self.mappings.lock().iter_mut().for_each(|mappings| mappings.remove(block));
            }
            ToHolder::OpenTable => {
                let table = words(open_table::WORDS).map(OpenTable);
                connection.claimant.lock().table = table;
            }
            ToHolder::ClaimLog => {
                let log = words(claim_log::WORDS).map(claim_log::Writer::new);
                connection.claimant.lock().log = log;
            }
            ToHolder::Bell { link } => connection.ring(link),
            ToHolder::Collect { round } => {
                self.context.collect(Collected { connection: connection.clone(), round });
            }
        }
        true
    }

    fn end(self: &Arc<Self>) {
        let (mappings, refusal) = (self.mappings.lock().take(), self.refusal.lock().take());
        let died = refusal.is_none();
        self.context.forget(self.owner, died);
        // Mappings that are in use go on, held by their grants.
        drop(mappings);
        self.connection.end(refusal);
        if died {
            let name = self.connection.owner_name.clone();
            self.context.observer().tell(Event::OwnerDown { name });
        }
    }
}

/// An owner's request to run the garbage collector. Dropping it tells the owner that this is done.
pub struct Collected {
    connection: Arc<Connection>,
    round: u64,
}

impl Drop for Collected {
    fn drop(&mut self) {
        let (connection, round) = (self.connection.clone(), self.round);
        // The collection has queued its releases on this thread, so they reach the owner first.
        COLLECTOR.run(move || connection.send(&ToOwner::Collected { round }));
    }
}

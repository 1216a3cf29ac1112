//! An owner's end of its connections: accepting holders, answering them, and burying them.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{SendFlags, SocketFlags, accept_with};

use super::endpoint::is_own_user;
use super::events::Event;
use super::handle::Ticket;
use super::ledger::{Group, LeaseId, PeerId, Terms};
use super::link::{BACKLOG, Link, Receiver, TURN};
use super::owner::Owner;
use super::poll::SIP;
use super::protocol::{Answer, Identity, RequestId, ToHolder, ToOwner, VERSION, encode};
use super::reactor::{Reactor, Source};
use super::ring;
use crate::fork::Descriptor;
use crate::memory::Export;
use crate::memory::cache::{Block, BlockId};
use crate::memory::host::shm::Words;
use crate::memory::host::system::spare_descriptor;
use crate::promise::Resolver;
use crate::sync::Mutex;
use crate::threads::WORKERS;
use crate::{Access, Error, Layout, Reason, Result, Wait, unique_id};

/// A peer that asks this much without reading the answers is not a GpuMat.
const MAX_UNSENT: usize = 1 << 21;
/// How long an owner that is short of memory waits for a holder to collect.
pub(super) const COLLECT_PATIENCE: Duration = Duration::from_secs(1);
const ACCEPTING: &str = "the buffer's owner was accepting this process";

pub(super) struct Listener {
    owner: &'static Owner,
    socket: Descriptor,
    /// Closed when descriptors run out, to make room for telling a peer so.
    spare: Mutex<Option<Descriptor>>,
}

impl Listener {
    pub fn start(owner: &'static Owner, socket: Descriptor) -> Result<()> {
        let spare = Mutex::new(socket.try_clone().ok());
        let listener = Arc::new(Self { owner, socket, spare });
        Reactor::get()?.watch(unique_id(), listener.socket.as_fd(), listener.clone())
    }

    fn accept(&self) -> Result<Descriptor, Errno> {
        Descriptor::new(|| accept_with(&self.socket, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK))
    }

    fn admit(&self, socket: &Descriptor) -> Result<()> {
        let limit = self.owner.limits.peers;
        if self.owner.peers.lock().len() >= limit {
            return Err(Reason::Limit.because(format!(
                "the buffer's owner serves {limit} processes, which is the limit"
            )));
        }
        let copy = socket.try_clone().map_err(|_| Error::descriptors(ACCEPTING))?;
        let link = Link::new(spare_descriptor(copy, ACCEPTING)?)?;
        let peer = Arc::new(Peer { owner: self.owner, link, state: Mutex::default() });
        self.owner.peers.lock().insert(peer.id(), peer.clone());
        peer.link.start(peer.clone()).inspect_err(|_| peer.end())
    }
}

impl Source for Listener {
    fn ready(self: Arc<Self>) {
        match self.accept() {
            Ok(socket) if is_own_user(&socket) => {
                self.admit(&socket).unwrap_or_else(|refusal| turn_away(&socket, refusal));
            }
            Err(Errno::MFILE | Errno::NFILE) => {
                let mut spare = self.spare.lock();
                *spare = None;
                match self.accept() {
                    Ok(socket) => turn_away(&socket, Error::descriptors(ACCEPTING)),
                    // The listener stays readable, so without a pause this would spin.
                    Err(_) => std::thread::sleep(std::time::Duration::from_millis(1)),
                }
                *spare = self.socket.try_clone().ok();
            }
            _ => {}
        }
    }
}

fn turn_away(socket: &Descriptor, error: Error) {
    let goodbye = encode(&ToHolder::Goodbye { refusal: error.into() });
    let _ = rustix::net::send(socket, &goodbye, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
}

/// One holder, as its owner sees it.
pub(super) struct Peer {
    owner: &'static Owner,
    link: Link,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` before the hello.
    identity: Option<Identity>,
    /// The blocks that the peer may have mapped. Holding them here keeps them from being freed.
    blocks: BTreeMap<BlockId, Arc<Block>>,
    has_ring: bool,
    /// The requests to collect that have no answer yet, oldest first: each one's round, its time
    /// and who waits for it.
    collecting: VecDeque<(u64, Instant, Arc<Collection>)>,
}

/// One request to several holders to collect their garbage. The last to answer drops it.
pub(super) struct Collection(pub Mutex<Option<Resolver<()>>>);

impl Collection {
    pub fn finish(&self) {
        let resolver = self.0.lock().take();
        resolver.into_iter().for_each(|resolver| resolver.resolve(Ok(())));
    }
}

impl Drop for Collection {
    fn drop(&mut self) {
        self.finish();
    }
}

impl Peer {
    pub fn id(&self) -> PeerId {
        self.link.token
    }

    pub fn identity(&self) -> Identity {
        self.state.lock().identity.clone().unwrap_or_default()
    }

    /// Acts on everything that the peer has sent so far.
    pub fn catch_up(self: &Arc<Self>) {
        self.link.serve(self, BACKLOG);
        self.read_ring();
    }

    /// Reads the entries that are in the ring now, a few for each hold of the lock.
    pub fn read_ring(&self) {
        let read = |_: &u64| self.owner.books_in_turn(|books| books.visit(self.id(), SIP)) < SIP;
        (0..ring::ENTRIES / SIP).find(read);
    }

    /// Lets a peer that has shown a valid handle use the fast path. Without a descriptor to
    /// spare, it goes on by the socket.
    fn offer_claims(&self) {
        if let Some(board) = self.owner.board.get().filter(|_| !self.state.lock().has_ring)
            && let Ok((words, file)) = Words::create(ring::WORDS)
        {
            self.state.lock().has_ring = true;
            self.owner.books(|books| books.add_ring(self.id(), ring::Reader::new(words)));
            self.link.send_with(&ToHolder::Board, Some(board.clone()));
            self.link.send_with(&ToHolder::Ring, Some(Arc::new(file)));
        }
    }

    pub fn recall(&self, block: BlockId) {
        if self.state.lock().blocks.contains_key(&block) {
            self.link.send(&ToHolder::Unmap { block });
        }
    }

    /// A peer that has left an earlier request unanswered for long is not asked again.
    pub fn ask_to_collect(&self, collection: &Arc<Collection>) {
        let (mut state, round) = (self.state.lock(), unique_id());
        if state.collecting.front().is_none_or(|(_, since, _)| since.elapsed() < COLLECT_PATIENCE) {
            state.collecting.push_back((round, Instant::now(), collection.clone()));
            self.link.send(&ToHolder::Collect { round });
        }
    }

    fn reply(&self, request: RequestId, outcome: Result<Answer>, file: Option<Arc<Descriptor>>) {
        self.link
            .send_with(&ToHolder::Reply { request, outcome: outcome.map_err(Into::into) }, file);
    }

    fn greet(&self, version: u16, identity: Identity) -> bool {
        if version != VERSION {
            let why = format!("the buffer's owner speaks protocol {VERSION}, not {version}");
            self.link.send(&ToHolder::Goodbye { refusal: Reason::Unreachable.because(why).into() });
        }
        version == VERSION && self.state.lock().identity.replace(identity).is_none()
    }

    fn open(&self, lease: LeaseId, ticket: Ticket, mapped: bool) {
        let buffer = match self.owner.open(ticket, (self.id(), lease)) {
            Ok(buffer) => buffer,
            Err(refusal) => return self.reply(lease, Err(refusal), None),
        };
        if mapped {
            self.owner.ledger(|ledger| ledger.confirm((self.id(), lease)));
        }
        let block = buffer.block().expect("only our own buffers are lent");
        self.state.lock().blocks.entry(block.id).or_insert_with(|| block.clone());
        let (ipc, file) = match block.export(Wait::No).expect("exported by `issue`") {
            _ if mapped => (Vec::new(), None),
            Export::Ipc(handle) => (handle.to_vec(), None),
            Export::Descriptor(file) => (Vec::new(), Some(file.clone())),
        };
        self.offer_claims();
        self.reply(lease, Ok(Answer::Opened { block_len: block.len, ipc }), file);
    }

    fn forward(
        &self,
        lease: LeaseId,
        layout: &Layout,
        terms: &Terms,
        wait: Wait,
    ) -> Result<Answer> {
        let buffer = self.owner.ledger(|ledger| ledger.payload_of((self.id(), lease)).cloned())?;
        if terms.moved && buffer.references() > 0 {
            return Err(Reason::Shared
                .because("only the sole reference can be moved, and the owner has one too"));
        }
        let handle = self.owner.issue(
            &buffer,
            layout.clone(),
            terms,
            (self.id(), Some(lease)),
            None,
            wait,
        )?;
        Ok(Answer::Forwarded { handle: handle.bytes().to_vec() })
    }

    fn resume(&self, lease: LeaseId, wait: Wait) -> Result<Answer> {
        let key = (self.id(), lease);
        let buffer = self.owner.ledger(|ledger| ledger.payload_of(key).map(|buffer| buffer.id))?;
        self.owner.insist(buffer, wait, |books| books.ledger.resume(key)).map(|()| Answer::Done)
    }

    /// Answers at once if that needs no wait, and from a worker if it does.
    fn answer(
        self: &Arc<Self>,
        request: RequestId,
        work: impl Fn(&Self, Wait) -> Result<Answer> + Send + 'static,
    ) {
        match work(self, Wait::No) {
            Err(error) if error.reason == Reason::WouldBlock => {
                let this = self.clone();
                WORKERS.run(move || this.reply(request, work(&this, Wait::Yes), None));
            }
            outcome => self.reply(request, outcome, None),
        }
    }
}

impl Source for Peer {
    fn ready(self: Arc<Self>) {
        self.link.serve(&self, TURN);
    }
}

impl Receiver for Peer {
    type Message = ToOwner;

    fn receive(self: &Arc<Self>, message: ToOwner, _file: Option<Descriptor>) -> bool {
        let (owner, peer) = (self.owner, self.id());
        let greeted = self.state.lock().identity.is_some();
        // The message may speak of a lease that was claimed before it was sent.
        self.read_ring();
        match message {
            ToOwner::Hello { version, identity } => return self.greet(version, identity),
            _ if !greeted => return false,
            ToOwner::Open { lease, ticket, mapped } => self.open(lease, ticket, mapped),
            ToOwner::Confirm { lease } => owner.ledger(|ledger| ledger.confirm((peer, lease))),
            ToOwner::Undo { lease } => owner.books(|books| books.undo((peer, lease))),
            ToOwner::Release { lease } => owner.ledger(|ledger| ledger.release((peer, lease))),
            ToOwner::Revoke { request, ticket } => {
                self.reply(request, owner.revoke(ticket).map(|()| Answer::Done), None);
            }
            ToOwner::RevokeTag { request, tag } => {
                owner.revoke_all(Group::Tagged(peer, tag));
                self.reply(request, Ok(Answer::Done), None);
            }
            ToOwner::Forward { request, lease, layout, terms } => {
                // Here and not on a worker, so that it cannot overtake a later `Resume`.
                if terms.access == Access::Read {
                    owner.ledger(|ledger| ledger.suspend((peer, lease)));
                }
                self.answer(request, move |this, wait| this.forward(lease, &layout, &terms, wait));
            }
            ToOwner::Resume { request, lease } => {
                self.answer(request, move |this, wait| this.resume(lease, wait));
            }
            ToOwner::Sync { request } => self.reply(request, Ok(Answer::Done), None),
            ToOwner::Wake => owner.wake(peer),
            ToOwner::Unmapped { block } => drop(self.state.lock().blocks.remove(&block)),
            ToOwner::Collected { round } => {
                let mut state = self.state.lock();
                let answered = state.collecting.partition_point(|asked| asked.0 <= round);
                let answered: Vec<_> = state.collecting.drain(..answered).collect();
                drop(state);
                drop(answered);
            }
        }
        self.link.unsent() < MAX_UNSENT
    }

    fn end(self: &Arc<Self>) {
        let (owner, peer) = (self.owner, self.id());
        self.read_ring();
        owner.books(|books| books.close_ring(peer));
        let mut leases = 0;
        while let Some(key) = owner.ledger(|ledger| ledger.leases_of(peer).next()) {
            leases += 1;
            owner.books_in_turn(|books| {
                // The peer's last kernel may still be running.
                if let Some(block) =
                    books.ledger.payload_of(key).ok().and_then(|buffer| buffer.block())
                {
                    block.never_recycle();
                }
                books.bury(key);
            });
        }
        owner.revoke_all(Group::Sponsored(peer));
        let (held, identity) = {
            let mut state = self.state.lock();
            let held = (std::mem::take(&mut state.blocks), std::mem::take(&mut state.collecting));
            (held, state.identity.clone())
        };
        drop(held);
        owner.peers.lock().remove(&peer);
        if let Some(holder) = identity {
            owner.observer.tell(Event::HolderDown { holder, leases });
        }
    }
}

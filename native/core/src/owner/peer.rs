//! The owner's end of one connection: it answers a holder's requests, and ends that holder's leases
//! when it dies.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use super::issuer::{Issue, Owner};
use super::ledger::{Group, PeerId};
use super::peers::{COLLECT_PATIENCE, Collection, Connected};
use super::services::Attached;
use crate::ipc::reactor::Source;
use crate::ipc::socket::{ALL_SENT_SO_FAR, PACKETS_PER_TURN, Receiver, Socket};
use crate::ipc::{Event, claim_log};
use crate::memory::Export;
use crate::memory::cache::{Block, BlockId};
use crate::memory::host::shm::Words;
use crate::os::fork::Descriptor;
use crate::os::locks::Mutex;
use crate::os::threads::WORKERS;
use crate::wire::{
    Answer, LeaseId, RequestId, Role, Ticket, ToHolder, ToOwner, shortened, version,
};
use crate::{Access, Identity, Layout, Reason, Result, Terms, Wait, unique_id};

/// A peer that asks this much without reading the answers is not a GpuMat.
const MAX_UNSENT: usize = 1 << 21;
/// The most links to channels that one peer has.
const MAX_LINKS: usize = 1 << 14;

/// One holder, as its owner sees it.
pub(super) struct Peer {
    owner: &'static Owner,
    socket: Socket,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` before the hello.
    identity: Option<Identity>,
    /// The blocks that the peer may have mapped. Holding them here keeps them from being freed.
    blocks: BTreeMap<BlockId, Arc<Block>>,
    has_log: bool,
    links: BTreeMap<RequestId, Arc<dyn Attached>>,
    /// The requests to collect that have no answer yet, oldest first: each one's round, its time
    /// and who waits for it.
    collecting: VecDeque<(u64, Instant, Arc<Collection>)>,
}

impl Connected for Peer {
    fn id(&self) -> PeerId {
        self.socket.token
    }

    fn identity(&self) -> Identity {
        self.state.lock().identity.clone().unwrap_or_default()
    }

    fn send(&self, message: &ToHolder) {
        self.socket.send(message);
    }

    fn catch_up(self: Arc<Self>) {
        self.socket.serve(&self, ALL_SENT_SO_FAR);
        self.read_log();
    }

    fn recall(&self, block: BlockId) {
        if self.state.lock().blocks.contains_key(&block) {
            self.socket.send(&ToHolder::Unmap { block });
        }
    }

    /// A peer that has left an earlier request unanswered for long is not asked again.
    fn ask_to_collect(&self, collection: &Arc<Collection>) {
        let (mut state, round) = (self.state.lock(), unique_id());
        if state.collecting.front().is_none_or(|(_, since, _)| since.elapsed() < COLLECT_PATIENCE) {
            state.collecting.push_back((round, Instant::now(), collection.clone()));
            self.socket.send(&ToHolder::Collect { round });
        }
    }
}

impl Peer {
    /// Begins to serve a holder that has connected.
    pub fn start(owner: &'static Owner, socket: Socket) -> Result<()> {
        let peer = Arc::new(Self { owner, socket, state: Mutex::default() });
        owner.peers.insert(peer.clone());
        peer.socket.start(peer.clone()).inspect_err(|_| peer.end())
    }

    fn read_log(&self) {
        self.owner.poller.read_log(self.id());
    }

    /// Lets a peer that has shown a valid handle claim its later opens by itself. If we have no
    /// descriptor to spare for its log, it goes on asking over the socket.
    fn send_shared_pages(&self) {
        if let Some(table) = self.owner.open_table.get().filter(|_| !self.state.lock().has_log)
            && let Ok((words, file)) = Words::create(claim_log::WORDS)
        {
            self.state.lock().has_log = true;
            self.owner
                .lock
                .shared(|shared| shared.add_log(self.id(), claim_log::Reader::new(words)));
            self.socket.send_with(&ToHolder::OpenTable, Some(table.clone()));
            self.socket.send_with(&ToHolder::ClaimLog, Some(Arc::new(file)));
        }
    }

    fn reply(&self, request: RequestId, outcome: Result<Answer>, file: Option<Arc<Descriptor>>) {
        self.socket
            .send_with(&ToHolder::Reply { request, outcome: outcome.map_err(Into::into) }, file);
    }

    fn greet(&self, version: u16, identity: Identity) -> bool {
        if let Err(refusal) = version::check_holder(version) {
            self.socket.send(&ToHolder::Goodbye { refusal: refusal.into() });
            return false;
        }
        self.state.lock().identity.replace(identity).is_none()
    }

    fn open(&self, lease: LeaseId, ticket: Ticket, mapped: bool) {
        let buffer = match self.owner.open(ticket, (self.id(), lease)) {
            Ok(buffer) => buffer,
            Err(refusal) => return self.reply(lease, Err(refusal), None),
        };
        let block = buffer.block().expect("only our own buffers are lent");
        if !block.is_mappable {
            self.owner.lock.shared(|shared| shared.undo((self.id(), lease)));
            let why = "the owner's driver has neither CUDA IPC nor :vmm memory, so no other process \
                       can map its GPU memory";
            return self.reply(lease, Err(Reason::WrongDevice.because(why)), None);
        }
        if mapped {
            self.owner.lock.ledger(|ledger| ledger.confirm((self.id(), lease)));
        }
        self.state.lock().blocks.entry(block.id).or_insert_with(|| block.clone());
        let (ipc, file) = match block.export(Wait::No).expect("exported by `issue`") {
            _ if mapped => (Vec::new(), None),
            Export::Ipc(handle) => (handle.to_vec(), None),
            Export::Descriptor(file) => (Vec::new(), Some(file.clone())),
        };
        self.send_shared_pages();
        self.reply(
            lease,
            Ok(Answer::Opened { block_len: buffer.export_offset() + block.len, ipc }),
            file,
        );
    }

    fn forward(
        &self,
        lease: LeaseId,
        layout: &Layout,
        terms: &Terms,
        wait: Wait,
    ) -> Result<Answer> {
        let buffer =
            self.owner.lock.ledger(|ledger| ledger.payload_of((self.id(), lease)).cloned())?;
        if terms.moved && buffer.references() > 0 {
            return Err(Reason::Shared
                .because("only the sole reference can be moved, and the owner has one too"));
        }
        let offset = layout.offset().checked_sub(buffer.export_offset());
        let offset = offset
            .ok_or_else(|| Reason::OutOfBounds.because("the view starts before its buffer"))?;
        let (layout, by) = (layout.at(offset)?, (self.id(), Some(lease)));
        let issue = Issue { layout, terms, by, receipt: None, has_moved_sibling: false };
        let handle = self.owner.issue(&buffer, issue, wait)?;
        Ok(Answer::Forwarded { handle: handle.bytes().to_vec() })
    }

    fn resume(&self, lease: LeaseId, wait: Wait) -> Result<Answer> {
        let key = (self.id(), lease);
        let buffer =
            self.owner.lock.ledger(|ledger| ledger.payload_of(key).map(|buffer| buffer.id))?;
        self.owner
            .step_after_releases(buffer, wait, |shared| shared.ledger.resume(key))
            .map(|()| Answer::Done)
    }

    fn attach(self: &Arc<Self>, link: RequestId, ticket: Ticket, role: Role) -> Result<Descriptor> {
        if self.link(link).is_some() || self.state.lock().links.len() >= MAX_LINKS {
            let why = format!("a process has at most {MAX_LINKS} links to one node's channels");
            return Err(Reason::Limit.because(why));
        }
        let (attached, file) = self.owner.channel(ticket)?.attach(self.clone(), link, role)?;
        self.state.lock().links.insert(link, attached);
        Ok(file)
    }

    fn link(&self, link: RequestId) -> Option<Arc<dyn Attached>> {
        self.state.lock().links.get(&link).cloned()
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
        self.socket.serve(&self, PACKETS_PER_TURN);
    }
}

impl Receiver for Peer {
    type Message = ToOwner;

    fn receive(self: &Arc<Self>, message: ToOwner, _file: Option<Descriptor>) -> bool {
        let (owner, peer) = (self.owner, self.id());
        let greeted = self.state.lock().identity.is_some();
        // The message may speak of a lease that was claimed before it was sent.
        self.read_log();
        match message {
            ToOwner::Hello { version, identity } => return self.greet(version, identity),
            _ if !greeted => return false,
            ToOwner::Open { lease, ticket, mapped } => self.open(lease, ticket, mapped),
            ToOwner::Confirm { lease } => owner.lock.ledger(|ledger| ledger.confirm((peer, lease))),
            ToOwner::Undo { lease } => owner.lock.shared(|shared| shared.undo((peer, lease))),
            ToOwner::Release { lease } => owner.lock.ledger(|ledger| ledger.release((peer, lease))),
            ToOwner::Revoke { request, ticket } => {
                self.reply(request, owner.revoke(ticket).map(|()| Answer::Done), None);
            }
            ToOwner::RevokeTag { request, tag } => {
                owner.revoke_all(Group::Tagged(peer, tag));
                self.reply(request, Ok(Answer::Done), None);
            }
            ToOwner::Forward { request, lease, layout, terms } => {
                // Suspend here and not on a worker, or a later `Resume` could come first.
                if terms.access == Access::Read {
                    owner.lock.ledger(|ledger| ledger.suspend((peer, lease)));
                }
                self.answer(request, move |this, wait| this.forward(lease, &layout, &terms, wait));
            }
            ToOwner::Resume { request, lease } => {
                self.answer(request, move |this, wait| this.resume(lease, wait));
            }
            ToOwner::Sync { request } => self.reply(request, Ok(Answer::Done), None),
            ToOwner::Wake => owner.poller.wake(peer),
            ToOwner::Attach { link, ticket, role } => match self.attach(link, ticket, role) {
                Ok(file) => self.reply(link, Ok(Answer::Done), Some(Arc::new(file))),
                Err(refusal) => self.reply(link, Err(refusal), None),
            },
            ToOwner::Detach { link } => {
                let attached = self.state.lock().links.remove(&link);
                attached.inspect(|it| it.detach(false));
            }
            ToOwner::Bell { link } => _ = self.link(link).inspect(|it| it.bell()),
            ToOwner::Ask { link } => _ = self.link(link).inspect(|it| it.ask()),
            ToOwner::Explain { request, link } => {
                let text = self.link(link).and_then(|it| it.explain()).map(shortened);
                self.reply(
                    request,
                    Ok(text.map_or(Answer::Done, |text| Answer::Explained { text })),
                    None,
                );
            }
            ToOwner::Unmapped { block } => drop(self.state.lock().blocks.remove(&block)),
            ToOwner::Collected { round } => {
                let mut state = self.state.lock();
                let answered = state.collecting.partition_point(|asked| asked.0 <= round);
                let answered: Vec<_> = state.collecting.drain(..answered).collect();
                drop(state);
                drop(answered);
            }
        }
        self.socket.unsent() < MAX_UNSENT
    }

    fn end(self: &Arc<Self>) {
        let (owner, peer) = (self.owner, self.id());
        self.read_log();
        let links = std::mem::take(&mut self.state.lock().links);
        links.into_values().for_each(|link| link.detach(true));
        owner.lock.shared(|shared| shared.close_log(peer));
        let mut leases = 0;
        while let Some(key) = owner.lock.ledger(|ledger| ledger.leases_of(peer).next()) {
            leases += 1;
            owner.lock.shared_in_turn(|shared| {
                // The peer's last kernel may still be running, so the block must not be reused.
                if let Some(block) =
                    shared.ledger.payload_of(key).ok().and_then(|buffer| buffer.block())
                {
                    block.never_recycle();
                }
                shared.end_lease_of_dead_holder(key);
            });
        }
        owner.revoke_all(Group::Sponsored(peer));
        let (held, identity) = {
            let mut state = self.state.lock();
            let held = (std::mem::take(&mut state.blocks), std::mem::take(&mut state.collecting));
            (held, state.identity.clone())
        };
        drop(held);
        owner.peers.remove(peer);
        if let Some(holder) = identity {
            owner.observer.tell(Event::HolderDown { holder, leases });
        }
    }
}

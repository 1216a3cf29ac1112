//! Makes, opens, revokes and expires the handles to this process's buffers.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use once_cell::sync::OnceCell;
use siphasher::sip128::SipHasher13;

use super::endings::Ending;
use super::ledger::{Group, LOCAL, LeaseKey, Limits, Offer, PeerId};
use super::ledger_lock::{LedgerLock, Payload};
use super::peers::{COLLECT_PATIENCE, Collection, Peers};
use super::poller::Poller;
use super::services::Service;
use super::shared_ledger::{Secrets, SharedLedger};
use crate::buffer::{Buffer, BufferId, Scope};
use crate::ipc::{Event, Observer, Site, endpoint};
use crate::memory::cache::BlockId;
use crate::memory::cuda;
use crate::os::fork::Descriptor;
use crate::os::ids::{own_pid, random};
use crate::os::locks::{Mutex, RwLock};
use crate::os::threads::{Alarm, COLLECTOR};
use crate::os::timers;
use crate::wire::{Body, HandleId, LeaseId, OwnerId, Ticket, is_reference_tag, version};
use crate::{
    Access, Device, Handle, Identity, Layout, Promise, Reason, Receipt, Result, Terms, Wait,
};

/// The name that Python processes give themselves.
const PYTHON: &str = "python";
const PYTHON_HINT: &str = ". In Python, an array or tensor that was made from a mat keeps it open, \
    even after `release` or the end of a `with` block";

pub(crate) struct Owner {
    pub id: OwnerId,
    pub lock: &'static LedgerLock,
    pub poller: &'static Poller,
    pub(super) observer: &'static Observer,
    pub(super) limits: Limits,
    pub(super) peers: Peers,
    /// The file of the open table. It is made at the first share.
    pub(super) open_table: OnceCell<Arc<Descriptor>>,
    /// How peers find us. `None` before the first share.
    pub(super) site: RwLock<Option<Site>>,
    /// The socket directories that we listen in; `None` stands for the abstract name.
    pub(super) listening: Mutex<Vec<Option<PathBuf>>>,
    /// The running channels, by the id of the revoked handle that is each one's address.
    channels: Mutex<BTreeMap<HandleId, Arc<dyn Service>>>,
    network: Option<u64>,
    secrets: Secrets,
    next_handle: AtomicU64,
    /// The ledger's times count from here.
    epoch: Instant,
    /// Revokes handles when their time is up.
    alarm: Alarm,
}

/// A request for a handle.
pub(crate) struct Issue<'a> {
    /// Its offset counts from the buffer's start.
    pub layout: Layout,
    pub terms: &'a Terms,
    /// Who shares, and under which lease if that is not the buffer's own mat. If that is a write
    /// lease and the handle is for reading, the caller has suspended it.
    pub by: (PeerId, Option<LeaseId>),
    pub receipt: Option<&'a Receipt>,
    /// Whether the same call has just moved another view of the buffer. The ledger has then found
    /// the buffer free of other holds already.
    pub has_moved_sibling: bool,
}

impl Owner {
    pub fn start(limits: Limits, observer: &'static Observer) -> Result<&'static Self> {
        let secrets = Secrets(SipHasher13::new_with_key(&random()?));
        let lock = Box::leak(Box::new(LedgerLock::new(SharedLedger::new(limits, secrets))));
        let owner: &'static Self = Box::leak(Box::new(Self {
            id: u128::from_le_bytes(random()?),
            lock,
            poller: Poller::start(lock)?,
            observer,
            limits,
            peers: Peers::default(),
            open_table: OnceCell::new(),
            site: RwLock::default(),
            listening: Mutex::default(),
            channels: Mutex::default(),
            network: endpoint::network(),
            secrets,
            next_handle: AtomicU64::new(1),
            epoch: Instant::now(),
            alarm: Alarm::default(),
        }));
        owner.alarm.start(|| owner.expire()).map(|()| owner)
    }

    /// A handle to a view of one of our buffers, once the writes made so far are done.
    pub fn issue(&self, buffer: &Arc<Buffer>, issue: Issue<'_>, wait: Wait) -> Result<Handle> {
        let Issue { layout, terms, by, receipt, has_moved_sibling } = issue;
        let handle = self.draft(buffer, layout, terms, wait)?;
        self.enter(buffer, handle.ticket(), terms, (by, has_moved_sibling), receipt, wait)?;
        Ok(handle)
    }

    /// Like `issue`, but quicker for many handles to one view: it gives the id and the bytes of one
    /// that is like a `draft` with the same access. Never blocks.
    pub fn issue_like(
        &self,
        draft: &Handle,
        buffer: &Arc<Buffer>,
        terms: &Terms,
        receipt: &Receipt,
    ) -> Result<(HandleId, Vec<u8>)> {
        let id = self.next_handle.fetch_add(1, Relaxed);
        let (bytes, ticket) = draft.sibling(id, self.secrets.of(id));
        self.enter(buffer, ticket, terms, ((LOCAL, None), false), Some(receipt), Wait::No)?;
        Ok((id, bytes))
    }

    fn enter(
        &self,
        buffer: &Arc<Buffer>,
        Ticket { id, digest, .. }: Ticket,
        terms: &Terms,
        (by, has_moved_sibling): ((PeerId, Option<LeaseId>), bool),
        receipt: Option<&Receipt>,
        wait: Wait,
    ) -> Result<()> {
        let beside_sibling = has_moved_sibling.then(|| Terms { moved: false, ..terms.clone() });
        let scope = Scope::before(terms.access);
        // Wait for the GPU first, so that this wait does not count against the handle's `ttl`.
        buffer.order.finish(scope, wait)?;
        let deadline = self.step_after_releases(buffer.id, wait, |shared| {
            let (payload, receipt) = (buffer.clone(), receipt.cloned());
            let terms = beside_sibling.as_ref().unwrap_or(terms);
            let offer = Offer { id, digest, buffer: buffer.id, payload, terms, by, receipt };
            let deadline = shared.ledger.share(offer, self.epoch.elapsed())?;
            shared.post(id, digest, terms.ttl_ms.map(Duration::from_millis));
            Ok(deadline)
        })?;
        if let Some(deadline) = deadline.and_then(|deadline| self.epoch.checked_add(deadline)) {
            self.alarm.set_for(deadline);
        }
        // The ledger now refuses new writes, but some may have got leave just before. Wait for
        // those too. Nobody can open the handle until we return it.
        let quiet = if terms.access == Access::Write && !terms.moved {
            buffer.order.contend();
            Ok(())
        } else {
            buffer.order.exclude_writers(wait).map(drop)
        };
        let finished = quiet.and_then(|()| buffer.order.finish(scope, wait));
        finished.inspect_err(|_| self.lock.shared(|shared| shared.revoke(id)))
    }

    /// A handle that opens nothing, since it is not in the ledger.
    pub fn draft(
        &self,
        buffer: &Buffer,
        layout: Layout,
        terms: &Terms,
        wait: Wait,
    ) -> Result<Handle> {
        let block = buffer.block().expect("only our own buffers are lent");
        block.prepare_export(wait)?;
        if layout.extent().end > buffer.len {
            return Err(Reason::OutOfBounds.because("the view does not fit into its buffer"));
        }
        let layout = match buffer.export_offset() {
            0 => layout,
            start => layout.at(start + layout.offset())?,
        };
        let id = self.next_handle.fetch_add(1, Relaxed);
        Ok(Handle::new(Body {
            owner: self.id,
            protocol: version::CURRENT,
            network: self.network.unwrap_or(0),
            id,
            secret: self.secrets.of(id),
            block: block.id,
            gpu: match block.device {
                Device::Host => None,
                Device::Cuda(ordinal) => Some(cuda::gpu(ordinal)?.uuid),
            },
            memory: block.memory,
            access: terms.access,
            moved: terms.moved,
            layout,
            name: self.identity().name,
        }))
    }

    /// Runs a step that a buffer's handles or leases may forbid. If they do, this reads what the
    /// holders have sent and tries again, since a release may be waiting in a log or a socket.
    pub fn step_after_releases<R>(
        &self,
        buffer: BufferId,
        wait: Wait,
        mut step: impl FnMut(&mut SharedLedger<Payload>) -> Result<R>,
    ) -> Result<R> {
        let outcome = self.lock.shared(&mut step).or_else(|_| {
            self.poller.read_busy_logs();
            self.lock.shared(&mut step)
        });
        match outcome {
            Err(refusal) if refusal.reason == Reason::Shared => wait.allowed()?,
            outcome => return outcome,
        }
        COLLECTOR.flush();
        self.read_all_logs();
        for peer in self.holders(buffer).into_iter().filter_map(|(id, _, _)| self.peers.get(id)) {
            peer.catch_up();
        }
        self.expire();
        self.lock.shared(step).map_err(|refusal| match refusal.reason {
            Reason::Shared => {
                Reason::Shared.because(format!("{refusal}. {}", self.describe_holds(buffer)))
            }
            _ => refusal,
        })
    }

    /// Names what holds a buffer, for an error's message.
    fn describe_holds(&self, buffer: BufferId) -> String {
        let holders = self.holders(buffer);
        let named = holders.iter().take(5).map(|&(peer, _, _)| self.identity_of(peer));
        let named: Vec<_> = named.map(|who| format!("{} (OS pid {})", who.name, who.pid)).collect();
        let opened = match holders.len() {
            0 => "nobody has it open".into(),
            1..=5 => format!("it is open on {}", named.join(", ")),
            count => format!("it is open on {} and {} more", named.join(", "), count - 5),
        };
        let is_python = |&(peer, _, _): &(PeerId, _, _)| self.identity_of(peer).name == PYTHON;
        let hint = if holders.iter().any(is_python) { PYTHON_HINT } else { "" };
        format!("It has {} unopened handle(s), and {opened}{hint}", self.open_handles(buffer))
    }

    /// Who has a buffer open, with what access and how often.
    pub fn holders(&self, buffer: BufferId) -> Vec<(PeerId, Access, u64)> {
        self.lock.ledger(|ledger| ledger.holders_of(buffer))
    }

    pub fn open_handles(&self, buffer: BufferId) -> usize {
        self.lock.ledger(|ledger| ledger.open_handles(buffer))
    }

    /// Reads all that every peer has sent so far.
    pub fn catch_up(&self) {
        self.peers.all().into_iter().for_each(|peer| peer.catch_up());
        self.expire();
    }

    pub fn open(&self, ticket: Ticket, key: LeaseKey) -> Result<Arc<Buffer>> {
        self.authenticate(ticket)?;
        self.lock.shared(|shared| {
            shared.open(ticket.id, ticket.digest, key, self.epoch.elapsed()).cloned()
        })
    }

    pub fn revoke(&self, ticket: Ticket) -> Result<()> {
        self.authenticate(ticket).map(|()| self.lock.shared(|shared| shared.revoke(ticket.id)))
    }

    pub fn open_channel(&self, id: HandleId, channel: Arc<dyn Service>) {
        self.channels.lock().insert(id, channel);
    }

    pub fn close_channel(&self, id: HandleId) {
        let channel = self.channels.lock().remove(&id);
        drop(channel);
    }

    pub(super) fn channel(&self, ticket: Ticket) -> Result<Arc<dyn Service>> {
        self.authenticate(ticket)?;
        self.channels.lock().get(&ticket.id).cloned().ok_or_else(|| {
            Reason::Closed.because("the channel has stopped: one that restarts has a new address")
        })
    }

    pub fn revoke_each(&self, ids: impl IntoIterator<Item = HandleId>) {
        ids.into_iter().for_each(|id| self.lock.shared_in_turn(|shared| shared.revoke(id)));
    }

    pub fn revoke_all(&self, group: Group) {
        let ending = match group {
            Group::Tagged(_, tag) if !is_reference_tag(tag) => Ending::WatchEnded,
            Group::Tagged(..) | Group::Buffer(_) => Ending::Revoked,
            Group::Sponsored(_) => Ending::ForwarderDied,
        };
        while self.lock.shared_in_turn(|shared| {
            let next = shared.ledger.handles_in(group).next();
            next.map(|id| shared.end(id, ending)).is_some()
        }) {}
    }

    /// Asks every peer that holds a lease to run its garbage collector. Resolves when those that
    /// are not stalled have, or at `deadline`.
    pub fn collect_holders(&self, deadline: Option<Instant>) -> Promise<()> {
        self.read_all_logs();
        let (resolver, promise) = Promise::pending();
        let collection = Arc::new(Collection(Mutex::new(Some(resolver))));
        for peer in self.peers.all() {
            if self.lock.ledger(|ledger| ledger.leases_of(peer.id()).next().is_some()) {
                peer.ask_to_collect(&collection);
            }
        }
        let (end, unfinished) = (Instant::now() + COLLECT_PATIENCE, Arc::downgrade(&collection));
        timers::at(deadline.map_or(end, |deadline| end.min(deadline)), move || {
            unfinished.upgrade().into_iter().for_each(|collection| collection.finish());
        });
        promise
    }

    /// Reads every holder's claim log.
    fn read_all_logs(&self) {
        self.peers.all().iter().for_each(|peer| self.poller.read_log(peer.id()));
    }

    pub fn identity(&self) -> Identity {
        let name = self.site.read().as_ref().map(|site| site.name.clone()).unwrap_or_default();
        Identity { pid: own_pid(), name }
    }

    pub fn identity_of(&self, peer: PeerId) -> Identity {
        self.peers.get(peer).map_or_else(|| self.identity(), |peer| peer.identity())
    }

    /// Asks the peers that have mapped a block to unmap it.
    pub fn recall(&self, block: BlockId) {
        self.peers.all().iter().for_each(|peer| peer.recall(block));
    }

    fn authenticate(&self, ticket: Ticket) -> Result<()> {
        if ticket.secret == self.secrets.of(ticket.id) {
            Ok(())
        } else {
            Err(Reason::InvalidHandle.because("the handle's owner did not issue it"))
        }
    }

    /// Revokes what is overdue, and says when the next handle will be.
    fn expire(&self) -> Option<Instant> {
        loop {
            let (deadline, id) = self.lock.ledger(|ledger| ledger.next_deadline())?;
            if deadline > self.epoch.elapsed() {
                return self.epoch.checked_add(deadline);
            }
            if let Some(buffer) = self.lock.shared_in_turn(|shared| shared.expire(id)) {
                let (bytes, device, note) = (buffer.len, buffer.device, buffer.note.clone());
                drop(buffer);
                self.observer.tell(Event::Expired { bytes, device, note });
            }
        }
    }
}

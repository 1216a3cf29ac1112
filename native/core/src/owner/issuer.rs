//! The lending side of a process: its ledger, the handles that it issues, and their expiry.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use once_cell::sync::OnceCell;
use rustix::rand::{GetRandomFlags, getrandom};
use siphasher::sip128::SipHasher13;

use super::board::{self, Board};
use super::books::{Books, Secrets};
use super::endpoint::{self, Site};
use super::events::{Event, Observer};
use super::handle::{Body, Handle, OwnerId, Ticket};
use super::ledger::{Group, LeaseId, LeaseKey, Ledger, Limits, Offer, PeerId, Terms};
use super::peer::{COLLECT_PATIENCE, Collection, Listener, Peer};
use super::poll::Poller;
use super::protocol::{Identity, VERSION};
use super::returns::Receipt;
use crate::buffer::{Buffer, BufferId, Scope};
use crate::fork::Descriptor;
use crate::memory::cuda;
use crate::memory::host::shm::Words;
use crate::sync::{Mutex, RwLock};
use crate::threads::Alarm;
use crate::{Access, Device, Error, Layout, Promise, Reason, Result, Wait, timers};

const SPINS: usize = 1000;
const COURTESY_YIELDS: usize = 100;

pub(crate) struct Owner {
    pub id: OwnerId,
    pub network: Option<u64>,
    pub observer: Observer,
    pub(super) limits: Limits,
    pub(super) peers: Mutex<BTreeMap<PeerId, Arc<Peer>>>,
    pub(super) poller: Poller,
    /// The file of the board, once there is one.
    pub(super) board: OnceCell<Arc<Descriptor>>,
    secrets: Secrets,
    next_handle: AtomicU64,
    books: Mutex<Books<Arc<Buffer>>>,
    /// The threads that wait for `books`.
    contenders: AtomicU64,
    /// What we listen as. `None` before the first share.
    site: RwLock<Option<Site>>,
    /// The socket directories that we listen in; `None` is the abstract name.
    listening: Mutex<Vec<Option<std::path::PathBuf>>>,
    epoch: Instant,
    alarm: Alarm,
}

impl Owner {
    pub fn start(limits: Limits) -> Result<&'static Self> {
        let secrets = Secrets(SipHasher13::new_with_key(&random()?));
        let owner: &'static Self = Box::leak(Box::new(Self {
            id: u128::from_le_bytes(random()?),
            network: endpoint::network(),
            observer: Observer::default(),
            limits,
            peers: Mutex::default(),
            poller: Poller::default(),
            board: OnceCell::new(),
            secrets,
            next_handle: AtomicU64::new(1),
            books: Mutex::new(Books::new(limits, secrets)),
            contenders: AtomicU64::new(0),
            site: RwLock::default(),
            listening: Mutex::default(),
            epoch: Instant::now(),
            alarm: Alarm::default(),
        }));
        owner.alarm.start(|| owner.expire())?;
        owner.poller.alarm.start(|| owner.poll())?;
        Ok(owner)
    }

    /// Makes sure that peers can find us at `site`.
    pub fn listen(&'static self, site: &Site, wait: Wait) -> Result<()> {
        if self.site.read().as_ref() == Some(site) {
            return Ok(());
        }
        wait.allowed()?;
        let mut listening = self.listening.lock();
        for dir in [None, site.socket_dir.clone()] {
            if !listening.contains(&dir) {
                Listener::start(self, endpoint::listen(self.id, dir.as_deref())?)?;
                listening.push(dir);
            }
        }
        self.board.get_or_try_init(|| {
            let (words, file) = Words::create(board::WORDS)?;
            self.books(|books| books.set_board(Board(words)));
            Ok::<_, Error>(Arc::new(file))
        })?;
        *self.site.write() = Some(site.clone());
        Ok(())
    }

    /// Runs one step under the lock. The step may drop buffers and receipts, which never block.
    pub(crate) fn books<R>(&self, step: impl FnOnce(&mut Books<Arc<Buffer>>) -> R) -> R {
        // Steps take a microsecond or two, and waking a parked thread takes dozens.
        let spin = |_| {
            std::hint::spin_loop();
            self.books.try_lock()
        };
        step(&mut self.books.try_lock().unwrap_or_else(|| {
            self.contenders.fetch_add(1, Relaxed);
            let locked = (0..SPINS).find_map(spin).unwrap_or_else(|| self.books.lock());
            self.contenders.fetch_sub(1, Relaxed);
            locked
        }))
    }

    /// Like `books`, for one of many steps in a loop. The lock is not fair, so this first lets in
    /// the threads that wait for it, which may be a BEAM's schedulers.
    pub(super) fn books_in_turn<R>(&self, step: impl FnOnce(&mut Books<Arc<Buffer>>) -> R) -> R {
        for _ in (0..COURTESY_YIELDS).take_while(|_| self.contenders.load(Relaxed) > 0) {
            std::thread::yield_now();
        }
        self.books(step)
    }

    /// For a step that neither opens nor ends a handle.
    pub(crate) fn ledger<R>(&self, step: impl FnOnce(&mut Ledger<Arc<Buffer>>) -> R) -> R {
        self.books(|books| step(&mut books.ledger))
    }

    /// A handle to a view of one of our buffers, once the writes made so far are done. The
    /// layout counts from the buffer's start. If `by` names a write lease and the handle is for
    /// reading, the caller has suspended that lease.
    pub fn issue(
        &self,
        buffer: &Arc<Buffer>,
        layout: Layout,
        terms: &Terms,
        by: (PeerId, Option<LeaseId>),
        receipt: Option<&Receipt>,
        wait: Wait,
    ) -> Result<Handle> {
        let handle = self.draft(buffer, layout, terms, wait)?;
        let (id, digest, scope) =
            (handle.body.id, handle.ticket().digest, Scope::before(terms.access));
        // The handle's time starts after any long wait.
        buffer.order.finish(scope, wait)?;
        let deadline = self.insist(buffer.id, wait, |books| {
            let (payload, receipt) = (buffer.clone(), receipt.cloned());
            let offer = Offer { id, digest, buffer: buffer.id, payload, terms, by, receipt };
            let deadline = books.ledger.share(offer, self.epoch.elapsed())?;
            books.post(id, digest, terms.ttl_ms.map(Duration::from_millis));
            Ok(deadline)
        })?;
        if let Some(deadline) = deadline.and_then(|deadline| self.epoch.checked_add(deadline)) {
            self.alarm.ring_by(deadline);
        }
        // A read handle has stopped new writes, but some may have begun before it. Nobody can
        // open it until we return.
        let quiet = if terms.access == Access::Write && !terms.moved {
            buffer.order.contend();
            Ok(())
        } else {
            buffer.order.exclude_writers(wait).map(drop)
        };
        let finished = quiet.and_then(|()| buffer.order.finish(scope, wait));
        finished.map(|()| handle).inspect_err(|_| self.books(|books| books.revoke(id)))
    }

    fn draft(&self, buffer: &Buffer, layout: Layout, terms: &Terms, wait: Wait) -> Result<Handle> {
        let block = buffer.block().expect("only our own buffers are lent");
        block.export(wait)?;
        if layout.extent().end > buffer.len {
            return Err(Reason::OutOfBounds.because("the view does not fit into its buffer"));
        }
        let id = self.next_handle.fetch_add(1, Relaxed);
        Ok(Handle::new(Body {
            owner: self.id,
            protocol: VERSION,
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

    /// Runs a step that others' claims may refuse. Before it gives up, it reads what the
    /// buffer's holders have sent: a release may be waiting in a ring or a socket.
    pub fn insist<R>(
        &self,
        buffer: BufferId,
        wait: Wait,
        mut step: impl FnMut(&mut Books<Arc<Buffer>>) -> Result<R>,
    ) -> Result<R> {
        let outcome = self.books(&mut step).or_else(|_| {
            self.read_rings();
            self.books(&mut step)
        });
        match outcome {
            Err(refusal) if refusal.reason == Reason::Shared => wait.allowed()?,
            outcome => return outcome,
        }
        crate::threads::COLLECTOR.flush();
        self.read_all_rings();
        for peer in self.holders(buffer).into_iter().filter_map(|(id, _, _)| self.peer(id)) {
            peer.catch_up();
        }
        self.expire();
        self.books(step).map_err(|refusal| match refusal.reason {
            Reason::Shared => {
                Reason::Shared.because(format!("{refusal}. {}", self.claimants(buffer)))
            }
            _ => refusal,
        })
    }

    /// Names what holds a buffer, for an error's message.
    fn claimants(&self, buffer: BufferId) -> String {
        let holders = self.holders(buffer);
        let named = holders.iter().take(5).map(|&(peer, _, _)| self.identity_of(peer));
        let named: Vec<_> = named.map(|who| format!("{} (OS pid {})", who.name, who.pid)).collect();
        let opened = match holders.len() {
            0 => "nobody has it open".into(),
            1..=5 => format!("it is open on {}", named.join(", ")),
            count => format!("it is open on {} and {} more", named.join(", "), count - 5),
        };
        format!("It has {} unopened handle(s), and {opened}", self.open_handles(buffer))
    }

    /// Who has a buffer open, with what access and how often.
    pub fn holders(&self, buffer: BufferId) -> Vec<(PeerId, Access, u64)> {
        self.ledger(|ledger| ledger.holders_of(buffer))
    }

    pub fn open_handles(&self, buffer: BufferId) -> usize {
        self.ledger(|ledger| ledger.open_handles(buffer))
    }

    /// Reads all that every peer has sent so far.
    pub fn catch_up(&self) {
        self.all_peers().iter().for_each(Peer::catch_up);
        self.expire();
    }

    pub fn open(&self, ticket: Ticket, key: LeaseKey) -> Result<Arc<Buffer>> {
        self.authenticate(ticket)?;
        self.books(|books| books.open(ticket.id, ticket.digest, key, self.epoch.elapsed()).cloned())
    }

    pub fn revoke(&self, ticket: Ticket) -> Result<()> {
        self.authenticate(ticket).map(|()| self.books(|books| books.revoke(ticket.id)))
    }

    pub fn revoke_all(&self, group: Group) {
        while self.books_in_turn(|books| {
            let next = books.ledger.handles_in(group).next();
            next.map(|id| books.revoke(id)).is_some()
        }) {}
    }

    /// Asks every peer that holds a lease to run its garbage collector. Resolves when those that
    /// are not stalled have, or at `deadline`.
    pub fn collect_holders(&self, deadline: Option<Instant>) -> Promise<()> {
        self.read_all_rings();
        let (resolver, promise) = Promise::pending();
        let collection = Arc::new(Collection(Mutex::new(Some(resolver))));
        for peer in self.all_peers() {
            if self.ledger(|ledger| ledger.leases_of(peer.id()).next().is_some()) {
                peer.ask_to_collect(&collection);
            }
        }
        let (end, unfinished) = (Instant::now() + COLLECT_PATIENCE, Arc::downgrade(&collection));
        timers::at(deadline.map_or(end, |deadline| end.min(deadline)), move || {
            unfinished.upgrade().into_iter().for_each(|collection| collection.finish());
        });
        promise
    }

    /// Reads every holder's ring, a few entries for each hold of the lock.
    fn read_all_rings(&self) {
        self.all_peers().iter().for_each(|peer| peer.read_ring());
    }

    pub fn identity(&self) -> Identity {
        let name = self.site.read().as_ref().map(|site| site.name.clone()).unwrap_or_default();
        Identity { pid: own_pid(), name }
    }

    pub fn identity_of(&self, peer: PeerId) -> Identity {
        self.peer(peer).map_or_else(|| self.identity(), |peer| peer.identity())
    }

    /// Asks the peers that have mapped a block to unmap it.
    pub fn recall(&self, block: crate::memory::cache::BlockId) {
        self.all_peers().iter().for_each(|peer| peer.recall(block));
    }

    fn peer(&self, id: PeerId) -> Option<Arc<Peer>> {
        self.peers.lock().get(&id).cloned()
    }

    fn all_peers(&self) -> Vec<Arc<Peer>> {
        self.peers.lock().values().cloned().collect()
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
            let (deadline, id) = self.ledger(|ledger| ledger.next_deadline())?;
            if deadline > self.epoch.elapsed() {
                return self.epoch.checked_add(deadline);
            }
            if let Some(buffer) = self.books_in_turn(|books| books.expire(id)) {
                let (bytes, device, note) = (buffer.len, buffer.device, buffer.note.clone());
                drop(buffer);
                self.observer.tell(Event::Expired { bytes, device, note });
            }
        }
    }
}

pub(crate) fn own_pid() -> u32 {
    static PID: crate::PerProcess<OnceCell<u32>> = crate::PerProcess::new();
    *PID.get().get_or_init(std::process::id)
}

fn random() -> Result<[u8; 16]> {
    let mut bytes = [0; 16];
    // A request this small is never cut short.
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(|errno| Error::os("getting random bytes", errno))?;
    Ok(bytes)
}

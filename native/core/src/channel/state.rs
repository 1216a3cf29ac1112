//! All that a hub keeps under its lock, and the steps that carry out the ring's decisions.
//!
//! Subscribers send no message when they release a frame. Instead each loan and each delivery
//! carries a receipt, whose number encodes the slot and its user. It comes back when the last handle
//! and lease under it have ended, however they end. No step here blocks.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::borrowers::{Borrower, Borrowers, Name, Who};
use super::frame::{Delivery, Forms, Frame, Meta, Notice, Sink};
use super::port::{self, MAX_REQUESTS, Port};
use super::ring::{Holding, LOAN, MAX_CAPACITY, PROBE, Ring, Sent, Slot, User};
use crate::buffer::Buffer;
use crate::os::threads::CHANNELS;
use crate::owner::{Issue, LOCAL, Owner};
use crate::wire::{Format, FromChannel, HandleId, LeaseId, RequestId, ToChannel};
use crate::{
    Access, Error, Handle, Layout, Mat, Reason, Receipt, Reference, Result, Returns, Tag, Terms,
    Wait, unique_id,
};

/// The most frames or loans that one step hands out, so that the lock is never held for long.
const PER_STEP: usize = 32;
const NAMED_HOLDERS: usize = 5;
const PYTHON_HINT: &str = ". In Python, an array or tensor that was made from a frame holds that \
    frame for as long as it lives";

pub(super) struct State {
    pub owner: &'static Owner,
    pub returns: Arc<Returns>,
    pub ring: Ring<Arc<Frame>>,
    /// Empty once the channel has ended.
    pub slots: Vec<(Mat, Arc<Buffer>)>,
    pub loans: BTreeMap<Slot, Loan>,
    pub borrowers: Borrowers,
    pub outlets: BTreeMap<User, Outlet>,
    /// How many outlets read a local value, Erlang's format, and a message.
    pub readers: [usize; 3],
    pub ports: BTreeMap<u64, Port>,
    /// The ports that have asked for a loan.
    pub publishers: BTreeSet<u64>,
    /// The outlets whose next frame could get no handle, as when the owner has too many.
    pub stalled: BTreeSet<User>,
    /// Whether that has happened to the first borrower.
    pub lending_stalled: bool,
    /// Counts what the steps have done.
    pub work: u64,
    pub ended: Option<Error>,
}

pub(super) enum Loan {
    Local(Name),
    Remote { name: Name, port: u64, request: RequestId, handle: HandleId },
}

/// Where one subscriber's frames go.
pub(super) struct Outlet {
    pub way: Way,
    /// Those of its handles. The first tag is its own.
    pub terms: Terms,
    /// Frames that it holds by the ring's count, and that have no handle yet.
    pub unsent: VecDeque<(Sent<Arc<Frame>>, Receipt)>,
}

pub(super) enum Way {
    Local(Sink),
    /// The port is `None` until a reserved subscriber has attached.
    Port(Option<u64>, Format),
}

impl Way {
    /// Its index in `State::readers`.
    pub fn reader(&self) -> usize {
        match self {
            Self::Local(_) => 0,
            Self::Port(_, Format::Erlang) => 1,
            Self::Port(_, Format::Message) => 2,
        }
    }
}

pub(super) fn terms(access: Access, tags: Vec<Tag>) -> Terms {
    Terms { access, opens: NonZeroU32::new(1), ttl_ms: None, moved: false, tags }
}

pub(super) fn slot_of(receipt: u64) -> Slot {
    receipt as usize % MAX_CAPACITY
}

impl State {
    pub fn new(
        owner: &'static Owner,
        returns: Arc<Returns>,
        slots: Vec<(Mat, Arc<Buffer>)>,
    ) -> Self {
        Self {
            owner,
            returns,
            ring: Ring::new(slots.len()),
            slots,
            loans: BTreeMap::new(),
            borrowers: Borrowers::default(),
            outlets: BTreeMap::new(),
            readers: [0; 3],
            ports: BTreeMap::new(),
            publishers: BTreeSet::new(),
            stalled: BTreeSet::new(),
            lending_stalled: false,
            work: 0,
            ended: None,
        }
    }

    pub fn check_running(&self) -> Result<()> {
        self.ended.clone().map_or(Ok(()), Err)
    }

    pub fn forms(&self) -> Forms {
        let [local, erlang, message] = self.readers.map(|count| count > 0);
        Forms { local, erlang, message }
    }

    /// Whether a receipt that comes back would let a frame or a loan go out.
    pub fn awaits_returns(&self) -> bool {
        self.ended.is_none() && (self.borrowers.first().is_some() || self.ring.has_backlog())
    }

    /// Takes back the receipts, sends the frames that are due, and lends the free slots. With `wait`,
    /// if no receipt has come back, the next one wakes the hub. Returns false if work may be left.
    pub fn advance(&mut self, wait: bool) -> bool {
        let returned = self.owner.poller.take_returns(&self.returns, wait);
        if self.ended.is_some() {
            return true;
        }
        // A publisher writes `Publish` before it releases its loan, so its pipe is read in between.
        let mut next = 0;
        while let Some(&port) = self.publishers.range(next..).next() {
            self.read_port(port);
            next = port + 1;
        }
        self.work += returned.len() as u64;
        let was_quiet = returned.is_empty();
        for receipt in returned {
            let (user, slot) = (receipt / MAX_CAPACITY as u64, slot_of(receipt));
            if user == LOAN {
                self.loans.remove(&slot);
            }
            self.ring.returned(user, slot);
        }
        let delivered = self.deliver();
        self.lend() && delivered && (was_quiet || !wait)
    }

    /// False if more frames may be due.
    pub fn deliver(&mut self) -> bool {
        for _ in 0..PER_STEP {
            let Some(sent) = self.ring.next_delivery() else { return true };
            let (user, receipt) = (sent.user, self.receipt(sent.user, sent.slot));
            let outlet = self.outlets.get_mut(&user).expect("each subscriber has one");
            outlet.unsent.push_back((sent, receipt));
            self.send_unsent(user);
        }
        false
    }

    pub fn send_unsent(&mut self, user: User) {
        let Some(outlet) = self.outlets.get_mut(&user) else { return };
        while let Some((sent, receipt)) = outlet.unsent.front()
            && !matches!(outlet.way, Way::Port(None, _))
        {
            let (buffer, Frame { layout, meta }) = (&self.slots[sent.slot].1, &*sent.content);
            let Ok(handle) = issue(self.owner, buffer, layout.clone(), &outlet.terms, receipt)
            else {
                self.stalled.insert(user);
                return;
            };
            let (seq, skipped) = (sent.seq, sent.skipped);
            match &outlet.way {
                Way::Local(sink) => {
                    let delivery = Delivery::new(&handle, (seq, skipped), meta.clone());
                    let sink = sink.clone();
                    CHANNELS.run(move || sink(Notice::Frame(delivery)));
                }
                Way::Port(port, preferred) => {
                    let ((format, payload), handle) = (meta.encoded(*preferred), handle.into());
                    if let Some(port) = port.and_then(|port| self.ports.get_mut(&port)) {
                        port.send(&FromChannel::Frame { handle, seq, skipped, format }, payload);
                    }
                }
            }
            self.work += 1;
            outlet.unsent.pop_front();
        }
    }

    /// False if more borrowers may be served.
    fn lend(&mut self) -> bool {
        for _ in 0..PER_STEP {
            let first = self.borrowers.first().filter(|_| !self.lending_stalled);
            let Some(id) = first.map(|(id, _)| id) else { return true };
            let Some(slot) = self.ring.loan() else { return true };
            let borrower = self.borrowers.remove(id).expect("found above");
            self.work += 1;
            match borrower.who {
                Who::Local(name, done) => {
                    let loan = self.lend_locally(slot, name);
                    CHANNELS.run(move || done(loan));
                }
                Who::Remote { port, request } => {
                    if self.lend_through(slot, port, request).is_err() {
                        self.lending_stalled = true;
                        self.borrowers.add(id, borrower);
                    }
                }
            }
        }
        false
    }

    pub fn lend_locally(&mut self, slot: Slot, name: Name) -> Result<Reference> {
        let receipt = self.receipt(LOAN, slot);
        self.loans.insert(slot, Loan::Local(name));
        Ok(Reference::new(self.slots[slot].0.regrant()?.with_receipt(receipt)))
    }

    fn lend_through(&mut self, slot: Slot, id: u64, request: RequestId) -> Result<()> {
        let (receipt, (mat, buffer)) = (self.receipt(LOAN, slot), &self.slots[slot]);
        let port = self.ports.get_mut(&id).expect("its requests end with it");
        let terms = terms(Access::Write, port.tag.into_iter().collect());
        let handle = issue(self.owner, buffer, mat.layout.clone(), &terms, &receipt)?;
        let peer = port.peer.clone();
        let name = Arc::new(move || port::name(&*peer));
        self.loans.insert(slot, Loan::Remote { name, port: id, request, handle: handle.body.id });
        port.answer(request, Ok((slot as u32, handle.into())));
        Ok(())
    }

    pub fn refuse(&mut self, id: u64, error: Error) {
        match self.borrowers.remove(id).map(|borrower| borrower.who) {
            Some(Who::Local(_, done)) => CHANNELS.run(move || done(Err(error))),
            Some(Who::Remote { port, request }) => {
                self.ports
                    .get_mut(&port)
                    .into_iter()
                    .for_each(|it| it.answer(request, Err(error.clone())));
            }
            None => {}
        }
    }

    /// Acts on all that a publisher has written so far. One that breaks the protocol is not read again.
    pub fn read_port(&mut self, id: u64) {
        // A second look that finds no whole record ends the turn: a long one takes many.
        let mut was_partial = false;
        for _ in 0..MAX_REQUESTS {
            let Some(port) = self.ports.get_mut(&id) else { return };
            let record = port.pipe.receive();
            let is_drained = matches!(record, Ok(None)) && (was_partial || !port.pipe.has_news());
            was_partial = matches!(record, Ok(None));
            port.ring_if_asked();
            let outcome = match record {
                Ok(Some((message, payload))) => self.act_on(id, message, payload),
                Ok(None) if is_drained => return,
                Ok(None) => Ok(()),
                Err(error) => Err(error),
            };
            self.work += 1;
            if let Err(error) = outcome {
                let ended = FromChannel::Ended { why: error.into() };
                self.ports.get_mut(&id).into_iter().for_each(|port| port.send(&ended, None));
                self.remove_port(id)
                    .and_then(|port| port.tag)
                    .inspect(|&tag| self.revoke_later(tag));
                return;
            }
        }
    }

    fn act_on(&mut self, id: u64, message: ToChannel, payload: Vec<u8>) -> Result<()> {
        let port = self.ports.get_mut(&id).expect("it has just been read");
        match message {
            ToChannel::Loan { request, timeout_ms } => {
                let place = unique_id();
                if port.requests.len() + port.pipe.unsent() >= MAX_REQUESTS
                    || port.requests.contains_key(&request)
                {
                    let why =
                        format!("a publisher waits for at most {MAX_REQUESTS} distinct loans");
                    return Err(Reason::Limit.because(why));
                }
                port.requests.insert(request, place);
                let (who, timeout) =
                    (Who::Remote { port: id, request }, timeout_ms.map(Duration::from_millis));
                self.borrowers.add(place, Borrower { who, since: Instant::now(), timeout });
            }
            ToChannel::Cancel { request } => {
                port.requests.remove(&request).and_then(|place| self.borrowers.remove(place));
                for loan in self.loans.values() {
                    if let &Loan::Remote { port, request: granted, handle, .. } = loan
                        && (port, granted) == (id, request)
                    {
                        self.owner.lock.shared(|shared| shared.revoke(handle));
                    }
                }
            }
            ToChannel::Publish { slot, lease, layout } => {
                return self.publish_remote(id, (slot as Slot, lease), &layout, payload);
            }
        }
        Ok(())
    }

    fn publish_remote(
        &mut self,
        id: u64,
        (slot, lease): (Slot, LeaseId),
        layout: &Layout,
        message: Vec<u8>,
    ) -> Result<()> {
        if !matches!(self.loans.get(&slot), Some(&Loan::Remote { port, .. }) if port == id) {
            return Err(foreign_frame());
        }
        let offset = layout.offset().checked_sub(self.slots[slot].1.export_offset());
        let layout = layout.at(offset.ok_or_else(foreign_frame)?)?;
        let peer = self.ports[&id].peer.id();
        // The lease may have been claimed since the log was last read.
        self.owner.poller.read_log(peer);
        self.owner.lock.ledger(|ledger| ledger.suspend((peer, lease)));
        self.publish(slot, layout, Meta { message: Some(Arc::new(message)), ..Meta::default() })
    }

    pub fn publish(&mut self, slot: Slot, layout: Layout, meta: Meta) -> Result<()> {
        if layout.extent().end > self.slots[slot].1.len {
            return Err(Reason::OutOfBounds.because("the view does not fit into its buffer"));
        }
        self.ring
            .publish(slot, Arc::new(Frame { layout, meta }))
            .then_some(())
            .ok_or_else(foreign_frame)
    }

    /// Returns the subscriber's tag, whose handles the caller revokes.
    pub fn remove_outlet(&mut self, user: User) -> Option<Tag> {
        let outlet = self.outlets.remove(&user)?;
        self.readers[outlet.way.reader()] -= 1;
        self.ring.unsubscribe(user);
        Some(outlet.terms.tags[0])
    }

    pub fn remove_port(&mut self, id: u64) -> Option<Port> {
        let port = self.ports.remove(&id)?;
        self.publishers.remove(&id);
        port.requests.values().for_each(|&place| _ = self.borrowers.remove(place));
        Some(port)
    }

    /// Revoking takes time in proportion to the handles, so the pump does it.
    pub fn revoke_later(&self, tag: Tag) {
        let owner = self.owner;
        CHANNELS.run(move || owner.revoke_all(crate::owner::Group::Tagged(LOCAL, tag)));
    }

    /// Keeps a slot that is in use from being lent again, until the receipt is dropped.
    pub fn keep(&mut self, slot: Slot) -> Receipt {
        self.ring.keep(slot);
        self.receipt(PROBE, slot)
    }

    /// Whether a publisher has written something.
    pub fn has_news(&mut self) -> bool {
        let has_news = |id| self.ports.get_mut(id).is_some_and(|port| port.pipe.has_news());
        self.ended.is_none() && self.publishers.iter().any(has_news)
    }

    pub fn receipt(&self, user: User, slot: Slot) -> Receipt {
        self.returns.receipt(user * MAX_CAPACITY as u64 + slot as u64)
    }

    /// Names those who keep the buffers from the writer, the greatest holders first.
    pub fn describe_holders(&self) -> String {
        let mut loans = BTreeMap::<_, usize>::new();
        // Naming a borrower takes a while, so a long list is cut short.
        for Loan::Local(name) | Loan::Remote { name, .. } in self.loans.values().take(PER_STEP) {
            *loans.entry(name()).or_default() += 1;
        }
        let mut holdings: Vec<_> = self.ring.holdings().collect();
        holdings.sort_by_key(|it| std::cmp::Reverse(it.held as usize + it.waiting));
        let more = (loans.len() + holdings.len()).saturating_sub(NAMED_HOLDERS);
        let loans = loans.iter().map(|(name, count)| format!("{name} has {count} on loan"));
        let named: Vec<_> =
            holdings.iter().map(describe).chain(loans).take(NAMED_HOLDERS).collect();
        let mut text = format!("of the channel's {} buffers, ", self.ring.capacity());
        text += &if named.is_empty() {
            "a new subscriber is trying one".into()
        } else {
            named.join("; ")
        };
        if more > 0 {
            text += &format!("; and {more} more hold some");
        }
        with_hint(text)
    }

    /// Why a subscriber can get no frame, if that is not just for lack of a publisher.
    pub fn explain(&self, user: User) -> Option<String> {
        let own = self.ring.holding(user).filter(|it| Some(it.held) >= it.max_held);
        let own = own.map(|it| {
            let remedy = "release a frame, or subscribe with a larger max_held";
            with_hint(format!(
                "{}, which is its max_held: {remedy}",
                describe(&Holding { waiting: 0, ..it })
            ))
        });
        let is_full = self.ring.free() == 0 && self.borrowers.first().is_some();
        own.or_else(|| {
            is_full
                .then(|| format!("the publisher waits for a buffer: {}", self.describe_holders()))
        })
    }
}

fn describe(holding: &Holding<'_>) -> String {
    let Holding { name, held, waiting, max_held } = holding;
    let who = if max_held.is_some() { "the subscriber" } else { "the former subscriber" };
    let behind =
        if *waiting > 0 { format!(" and has {waiting} more waiting") } else { String::new() };
    format!("{who} {name} holds {held}{behind}")
}

fn with_hint(text: String) -> String {
    if text.contains("python (OS pid") { text + PYTHON_HINT } else { text }
}

pub(super) fn foreign_frame() -> Error {
    Reason::ForeignFrame
        .because("only a frame that this channel has loaned can be published on it, and only once")
}

pub(super) fn issue(
    owner: &Owner,
    buffer: &Arc<Buffer>,
    layout: Layout,
    terms: &Terms,
    receipt: &Receipt,
) -> Result<Handle> {
    let (by, receipt) = ((LOCAL, None), Some(receipt));
    owner.issue(buffer, Issue { layout, terms, by, receipt, has_moved_sibling: false }, Wait::No)
}

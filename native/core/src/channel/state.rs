//! All that a hub keeps under its lock, and the steps that carry out the ring's decisions.
//!
//! Subscribers send no message when they release a frame. Instead each loan and each delivery
//! carries a receipt, whose number encodes the slot and its user. It comes back when the last handle
//! and lease under it have ended, however they end. No step here blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::borrowers::{Borrowers, Name, Who};
use super::frame::{Delivery, Forms, Frame, Meta, Notice};
use super::outlet::{Outlet, Way, terms};
use super::port::Port;
use super::ring::{LOAN, MAX_CAPACITY, PROBE, Ring, Slot, User};
use crate::buffer::Buffer;
use crate::os::threads::CHANNELS;
use crate::owner::{Group, Issue, LOCAL, Owner};
use crate::wire::{FromChannel, HandleId, RequestId};
use crate::{
    Access, Error, Handle, Layout, Mat, Reason, Receipt, Reference, Result, Returns, Terms, Wait,
};

/// The most frames or loans that one step hands out, so that the lock is never held for long.
const PER_STEP: usize = 32;
/// Frames that come closer together than this are worth working ahead for.
pub(super) const BACK_TO_BACK: Duration = Duration::from_micros(100);

/// What a hub reads without its lock.
#[derive(Default)]
pub(super) struct Gauges {
    /// How many outlets read a local value, Erlang's format, and a message.
    readers: [AtomicUsize; 3],
    /// The threads that wait for the lock.
    pub contenders: AtomicUsize,
}

impl Gauges {
    pub fn forms(&self) -> Forms {
        let [local, erlang, message] = self.readers.each_ref().map(|it| it.load(Relaxed) > 0);
        Forms { local, erlang, message }
    }

    pub fn subscribers(&self) -> usize {
        self.readers.iter().map(|it| it.load(Relaxed)).sum()
    }
}

/// How [`State::advance`] goes about its work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    Ordinary,
    /// Nobody will look again by itself, so the next receipt must wake the hub.
    Last,
    /// The pump works beside a publisher. It has read the claim logs, and stops when the lock is wanted.
    Beside,
}

pub(super) struct State {
    pub owner: &'static Owner,
    pub returns: Arc<Returns>,
    pub ring: Ring<Arc<Frame>>,
    /// Empty once the channel has ended.
    pub slots: Vec<(Mat, Arc<Buffer>)>,
    pub loans: BTreeMap<Slot, Loan>,
    pub borrowers: Borrowers,
    pub outlets: BTreeMap<User, Outlet>,
    pub gauges: Arc<Gauges>,
    pub ports: BTreeMap<u64, Port>,
    /// The ports that have asked for a loan.
    pub publishers: BTreeSet<u64>,
    /// The outlets whose next frame could get no handle, as when the owner has too many.
    pub stalled: BTreeSet<User>,
    /// Whether that has happened to the first borrower.
    pub lending_stalled: bool,
    /// Whether a publisher may have a spare that it has not opened.
    pub has_spares: bool,
    /// Counts what the steps have done.
    pub work: u64,
    /// When this process last published to many subscribers.
    pub published: Option<Instant>,
    pub ended: Option<Error>,
}

pub(super) enum Loan {
    Local(Name),
    Remote { name: Name, port: u64, request: Option<RequestId>, handle: HandleId },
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
            gauges: Arc::default(),
            ports: BTreeMap::new(),
            publishers: BTreeSet::new(),
            stalled: BTreeSet::new(),
            lending_stalled: false,
            has_spares: false,
            work: 0,
            published: None,
            ended: None,
        }
    }

    pub fn check_running(&self) -> Result<()> {
        self.ended.clone().map_or(Ok(()), Err)
    }

    /// Whether a receipt that comes back would let a frame or a loan go out.
    pub fn awaits_returns(&self) -> bool {
        self.ended.is_none() && (self.borrowers.first().is_some() || self.ring.has_backlog())
    }

    /// Takes back the receipts, sends the frames that are due, and lends the free slots. Returns false
    /// if work may be left.
    pub fn advance(&mut self, turn: Turn) -> bool {
        if self.ring.free() == 0 || self.borrowers.first().is_some() {
            self.take_spares_back();
        }
        let returned = match turn {
            Turn::Beside => self.returns.take(None),
            _ => self.owner.poller.take_returns(&self.returns, turn == Turn::Last),
        };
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
            } else if let Some(outlet) = self.outlets.get_mut(&user) {
                outlet.returned(slot);
            }
            self.ring.returned(user, slot);
        }
        let delivered = self.deliver(turn);
        self.lend() && delivered && (was_quiet || turn != Turn::Last)
    }

    /// False if more frames may be due.
    pub fn deliver(&mut self, turn: Turn) -> bool {
        for _ in 0..PER_STEP {
            let Some(sent) = self.ring.next_delivery() else { return true };
            let (user, receipt) = (sent.user, self.receipt(sent.user, sent.slot));
            let outlet = self.outlets.get_mut(&user).expect("each subscriber has one");
            outlet.unsent.push_back((sent, receipt));
            self.send_unsent(user);
            if turn == Turn::Beside && self.gauges.contenders.load(Relaxed) > 0 {
                break;
            }
        }
        false
    }

    pub fn send_unsent(&mut self, user: User) {
        let Some(outlet) = self.outlets.get_mut(&user) else { return };
        while let Some((sent, receipt)) = outlet.unsent.front()
            && !matches!(outlet.way, Way::Port(None, _))
        {
            let (buffer, Frame { draft, meta }) = (&self.slots[sent.slot].1, &*sent.content);
            let Ok((id, handle)) = self.owner.issue_like(draft, buffer, &outlet.terms, receipt)
            else {
                self.stalled.insert(user);
                return;
            };
            let (seq, skipped) = (sent.seq, sent.skipped);
            match &outlet.way {
                Way::Local(sink) => {
                    let (sink, meta) = (sink.clone(), meta.clone());
                    CHANNELS
                        .run(move || sink(Notice::Frame(Delivery { handle, seq, skipped, meta })));
                }
                Way::Port(port, preferred) => {
                    let (format, payload) = meta.encoded(*preferred);
                    if let Some(port) = port.and_then(|port| self.ports.get_mut(&port)) {
                        port.send(&FromChannel::Frame { handle, seq, skipped, format }, payload);
                    }
                }
            }
            self.work += 1;
            outlet.sent.push_back((sent.slot, id));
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
                    if self.lend_through(slot, port, Some(request)).is_err() {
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

    /// The layout's offset counts from the buffer's start.
    pub fn publish(&mut self, slot: Slot, layout: Layout, meta: Meta) -> Result<()> {
        let terms = terms(Access::Read, None);
        let draft = self.owner.draft(&self.slots[slot].1, layout, &terms, Wait::No)?;
        self.ring
            .publish(slot, Arc::new(Frame { draft, meta }))
            .then_some(())
            .ok_or_else(foreign_frame)
    }

    pub fn add_outlet(&mut self, user: User, outlet: Outlet) {
        self.gauges.readers[outlet.way.reader()].fetch_add(1, Relaxed);
        self.outlets.insert(user, outlet);
    }

    /// With `revoke`, the pump then revokes the frames that the subscriber has not opened.
    pub fn remove_outlet(&mut self, user: User, revoke: bool) {
        let Some(Outlet { way, sent, .. }) = self.outlets.remove(&user) else { return };
        self.gauges.readers[way.reader()].fetch_sub(1, Relaxed);
        self.ring.unsubscribe(user);
        if revoke {
            let owner = self.owner;
            CHANNELS.run(move || owner.revoke_each(sent.into_iter().map(|(_, id)| id)));
        }
    }

    /// The pump then revokes the loans that the publisher has not opened.
    pub fn remove_port(&mut self, id: u64) -> Option<Port> {
        let port = self.ports.remove(&id)?;
        self.publishers.remove(&id);
        port.requests.values().for_each(|&place| _ = self.borrowers.remove(place));
        if port.subscriber.is_none() {
            let owner = self.owner;
            CHANNELS.run(move || owner.revoke_all(Group::Tagged(LOCAL, id)));
        }
        Some(port)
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

//! Decides which slot of a channel's ring is free, and which subscriber gets which frame: a pure
//! state machine with no clock and no I/O. A slot is just the index of a buffer.
//!
//! A slot is free when it has no uses. Each of these is one use: a loan; a frame in a subscriber's
//! backlog, where it waits for that subscriber to have room; and a frame that a subscriber has been
//! sent and has not released. No operation visits a subscriber that it does not change, so the
//! cost of a frame is linear in the number of subscribers.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::wire::Mode;
use crate::{Reason, Result};

/// The most buffers in a ring.
pub const MAX_CAPACITY: usize = 4096;

pub(super) type Slot = usize;
/// Who uses a slot: [`LOAN`], [`PROBE`] or a subscriber.
pub(super) type User = u64;

pub(super) const LOAN: User = 0;
/// Someone who keeps a slot for a moment, such as to learn whether it can be mapped.
pub(super) const PROBE: User = 1;

pub(super) struct Ring<T> {
    slots: Vec<SlotState<T>>,
    free: VecDeque<Slot>,
    subscribers: BTreeMap<User, Subscriber>,
    /// The names of those that have left, and how many frames each still holds.
    departed: BTreeMap<User, (String, u32)>,
    next_user: User,
    seq: u64,
    newest: Slot,
    /// The sum of the `Latest` subscribers' `max_held`.
    latest_held: u64,
    /// How many `Every` subscribers have each `max_held`.
    every_held: BTreeMap<u32, usize>,
    /// The `Latest` subscribers that have a backlog, which is then the newest frame.
    latest_waiting: BTreeSet<User>,
    /// The frames in all the backlogs.
    backlog: usize,
    /// The subscribers that may have a frame to take, each once.
    due: VecDeque<User>,
    closed: bool,
}

struct SlotState<T> {
    uses: usize,
    loan: Loan,
    frame: Option<(u64, T)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Loan {
    None,
    Writing,
    Published,
}

struct Subscriber {
    name: String,
    mode: Mode,
    max_held: u32,
    held: u32,
    /// The `seq` that follows its last frame.
    next: u64,
    backlog: VecDeque<Slot>,
    /// For one that gets frames only on request, whether it has asked for the next.
    asked: Option<bool>,
    is_listed_due: bool,
}

/// A frame that one subscriber now holds.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Sent<T> {
    pub user: User,
    pub slot: Slot,
    pub seq: u64,
    pub skipped: u64,
    pub content: T,
}

/// What one subscriber keeps from the writer.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Holding<'a> {
    pub name: &'a str,
    pub held: u32,
    /// The frames that wait for it and cannot be skipped.
    pub waiting: usize,
    /// `None` if it has unsubscribed.
    pub max_held: Option<u32>,
}

impl Subscriber {
    fn can_take(&self, closed: bool) -> bool {
        let has_room = self.held < self.max_held && self.asked != Some(false);
        !self.backlog.is_empty() && (closed || has_room)
    }

    fn list_if_due(&mut self, user: User, closed: bool, due: &mut VecDeque<User>) {
        if !self.is_listed_due && self.can_take(closed) {
            self.is_listed_due = true;
            due.push_back(user);
        }
    }

    fn holding(&self) -> Holding<'_> {
        let waiting = if self.mode == Mode::Every { self.backlog.len() } else { 0 };
        Holding { name: &self.name, held: self.held, waiting, max_held: Some(self.max_held) }
    }
}

impl<T: Clone> Ring<T> {
    pub fn new(capacity: usize) -> Self {
        let unused = |_| SlotState { uses: 0, loan: Loan::None, frame: None };
        Self {
            slots: (0..capacity).map(unused).collect(),
            free: (0..capacity).collect(),
            subscribers: BTreeMap::new(),
            departed: BTreeMap::new(),
            next_user: PROBE + 1,
            seq: 0,
            newest: 0,
            latest_held: 0,
            every_held: BTreeMap::new(),
            latest_waiting: BTreeSet::new(),
            backlog: 0,
            due: VecDeque::new(),
            closed: false,
        }
    }

    /// Adds a subscriber, if the ring is large enough. With `on_request` it gets each frame only
    /// after [`Self::ask`].
    pub fn subscribe(
        &mut self,
        name: String,
        mode: Mode,
        max_held: u32,
        on_request: bool,
    ) -> Result<User> {
        // Each `Latest` subscriber may hold frames of its own. The `Every` subscribers see the same
        // frames, and may stall the writer. The writer needs one slot.
        let every = self.every_held.last_key_value().map_or(0, |(&most, _)| most);
        let (latest, every) = match mode {
            Mode::Latest => (self.latest_held + u64::from(max_held), every),
            Mode::Every => (self.latest_held, every.max(max_held)),
        };
        let (needed, capacity) = (latest + u64::from(every) + 1, self.slots.len());
        if needed > capacity as u64 {
            return Err(Reason::Limit.because(format!(
                "the channel has a :capacity of {capacity} and this subscription would need \
                 {needed}: one for the writer, the largest :max_held of the :every subscribers, and \
                 the :max_held of each :latest one"
            )));
        }
        self.latest_held = latest;
        if mode == Mode::Every {
            *self.every_held.entry(max_held).or_default() += 1;
        }
        let subscriber = Subscriber {
            name,
            mode,
            max_held,
            held: 0,
            next: self.seq + 1,
            backlog: VecDeque::new(),
            asked: on_request.then_some(false),
            is_listed_due: false,
        };
        self.subscribers.insert(self.next_user, subscriber);
        self.next_user += 1;
        Ok(self.next_user - 1)
    }

    /// Removes a subscriber. The frames that it was sent keep their slots until they are returned.
    pub fn unsubscribe(&mut self, user: User) {
        let Some(subscriber) = self.subscribers.remove(&user) else { return };
        self.latest_waiting.remove(&user);
        self.backlog -= subscriber.backlog.len();
        subscriber.backlog.into_iter().for_each(|slot| self.end_use(slot));
        match (subscriber.mode, self.every_held.get_mut(&subscriber.max_held)) {
            (Mode::Latest, _) => self.latest_held -= u64::from(subscriber.max_held),
            (Mode::Every, Some(count @ 2..)) => *count -= 1,
            (Mode::Every, _) => _ = self.every_held.remove(&subscriber.max_held),
        }
        if subscriber.held > 0 {
            self.departed.insert(user, (subscriber.name, subscriber.held));
        }
    }

    /// A subscriber that gets frames on request wants one.
    pub fn ask(&mut self, user: User) {
        if let Some(subscriber) = self.subscribers.get_mut(&user) {
            subscriber.asked = subscriber.asked.map(|_| true);
            subscriber.list_if_due(user, self.closed, &mut self.due);
        }
    }

    /// A slot to write. With none free, the writer may take the newest frame's, if that frame's only
    /// uses are in the backlogs of `Latest` subscribers. They skip it.
    pub fn loan(&mut self) -> Option<Slot> {
        if self.free.is_empty() && self.slots[self.newest].uses == self.latest_waiting.len() {
            self.skip_newest();
        }
        let slot = self.free.pop_front()?;
        self.slots[slot] = SlotState { uses: 1, loan: Loan::Writing, frame: None };
        Some(slot)
    }

    /// Adds a use by [`PROBE`] to a slot that is not on loan.
    pub fn take_readable(&mut self) -> Option<Slot> {
        let published = self.slots.iter().position(|it| it.uses > 0 && it.loan == Loan::None);
        let slot = published.or_else(|| self.free.pop_back())?;
        self.slots[slot].uses += 1;
        Some(slot)
    }

    /// Adds a use by [`PROBE`] to a slot that is in use.
    pub fn keep(&mut self, slot: Slot) {
        self.slots[slot].uses += 1;
    }

    /// Adds a frame to each subscriber's backlog. The slot's loan goes on until it is returned.
    /// False if the slot is not being written.
    pub fn publish(&mut self, slot: Slot, content: T) -> bool {
        if self.slots.get(slot).is_none_or(|it| it.loan != Loan::Writing) {
            return false;
        }
        self.skip_newest();
        (self.seq, self.newest) = (self.seq + 1, slot);
        let state = &mut self.slots[slot];
        (state.loan, state.frame) = (Loan::Published, Some((self.seq, content)));
        state.uses += self.subscribers.len();
        self.backlog += self.subscribers.len();
        for (&user, subscriber) in &mut self.subscribers {
            subscriber.backlog.push_back(slot);
            subscriber.list_if_due(user, self.closed, &mut self.due);
            if subscriber.mode == Mode::Latest {
                self.latest_waiting.insert(user);
            }
        }
        true
    }

    /// Takes one of the frames that are due.
    pub fn next_delivery(&mut self) -> Option<Sent<T>> {
        while let Some(user) = self.due.pop_front() {
            let Some(subscriber) = self.subscribers.get_mut(&user) else { continue };
            subscriber.is_listed_due = false;
            if !subscriber.can_take(self.closed) {
                continue;
            }
            let slot = subscriber.backlog.pop_front().expect("checked by `can_take`");
            let (seq, content) = self.slots[slot].frame.clone().expect("a backlog has frames");
            let skipped = seq - std::mem::replace(&mut subscriber.next, seq + 1);
            subscriber.held += 1;
            subscriber.asked = subscriber.asked.map(|_| false);
            subscriber.list_if_due(user, self.closed, &mut self.due);
            self.latest_waiting.remove(&user);
            self.backlog -= 1;
            return Some(Sent { user, slot, seq, skipped, content });
        }
        None
    }

    /// A loan, a probe or a frame has ended. A frame's subscriber may have left.
    pub fn returned(&mut self, user: User, slot: Slot) {
        if user == LOAN {
            self.slots[slot].loan = Loan::None;
        } else if let Some(subscriber) = self.subscribers.get_mut(&user) {
            subscriber.held -= 1;
            subscriber.list_if_due(user, self.closed, &mut self.due);
        } else if let Some((_, held @ 2..)) = self.departed.get_mut(&user) {
            *held -= 1;
        } else {
            self.departed.remove(&user);
        }
        self.end_use(slot);
    }

    /// From now on every frame that waits is due, whatever its subscriber holds.
    pub fn close(&mut self) {
        self.closed = true;
        for (&user, subscriber) in &mut self.subscribers {
            subscriber.list_if_due(user, true, &mut self.due);
        }
    }

    pub fn capacity(&self) -> usize {
        self.slots.len()
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    pub fn subscribers(&self) -> usize {
        self.subscribers.len()
    }

    pub fn seq(&self) -> u64 {
        self.seq
    }

    /// Whether a frame waits for a subscriber.
    pub fn has_backlog(&self) -> bool {
        self.backlog > 0
    }

    pub fn holding(&self, user: User) -> Option<Holding<'_>> {
        self.subscribers.get(&user).map(Subscriber::holding)
    }

    /// The subscribers, present or departed, that keep slots from the writer.
    pub fn holdings(&self) -> impl Iterator<Item = Holding<'_>> {
        let departed = (self.departed.values()).map(|(name, held)| Holding {
            name,
            held: *held,
            waiting: 0,
            max_held: None,
        });
        let present = self.subscribers.values().map(Subscriber::holding);
        present.chain(departed).filter(|it| it.held > 0 || it.waiting > 0)
    }

    fn skip_newest(&mut self) {
        while let Some(user) = self.latest_waiting.pop_first() {
            self.subscribers.get_mut(&user).expect("listed while subscribed").backlog.clear();
            self.backlog -= 1;
            self.end_use(self.newest);
        }
    }

    fn end_use(&mut self, slot: Slot) {
        let state = &mut self.slots[slot];
        state.uses -= 1;
        if state.uses == 0 {
            state.frame = None;
            self.free.push_back(slot);
        }
    }
}

#[cfg(test)]
mod tests;

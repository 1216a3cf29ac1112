//! The ledger, kept in step with the board and the holders' rings. One lock guards all three.
//!
//! Whatever opens or ends a handle goes through here. The rest of the ledger
//! can be used directly.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use siphasher::sip128::SipHasher13;

use super::board::{self, Board, MAX_OPENS};
use super::ledger::{HandleId, LeaseKey, Ledger, Limits, PeerId, expired};
use super::ring::{Bell, ENTRIES, Entry, Reader};
use crate::Result;

pub(crate) struct Books<T> {
    pub ledger: Ledger<T>,
    secrets: Secrets,
    board: Option<Board>,
    /// What we have posted in each slot of the board.
    posted: Vec<Option<Posted>>,
    rings: BTreeMap<PeerId, Reader>,
    /// The rings that are polled. The others' holders send a `Wake`.
    active: BTreeSet<PeerId>,
    traffic: bool,
}

#[derive(Clone, Copy, Debug)]
struct Posted {
    id: HandleId,
    /// What its word holds, unless a holder has taken an open that we have not read of yet.
    opens: u32,
    limited: bool,
}

/// Derives each handle's secret from its id, so that even an ended handle can be told from a forged one.
#[derive(Clone, Copy)]
pub(super) struct Secrets(pub SipHasher13);

impl Secrets {
    pub fn of(&self, id: HandleId) -> u128 {
        self.0.hash(&id.to_le_bytes()).as_u128()
    }
}

impl<T> Books<T> {
    pub(super) fn new(limits: Limits, secrets: Secrets) -> Self {
        let (ledger, rings, active) = (Ledger::new(limits), BTreeMap::new(), BTreeSet::new());
        Self {
            ledger,
            secrets,
            board: None,
            posted: vec![None; board::SLOTS],
            rings,
            active,
            traffic: false,
        }
    }

    pub(super) fn set_board(&mut self, board: Board) {
        self.board = Some(board);
    }

    pub(super) fn add_ring(&mut self, peer: PeerId, ring: Reader) {
        ring.set_bell(Bell::OnAnything);
        self.rings.insert(peer, ring);
    }

    /// Puts a new handle on the board. The slot's older handle goes on by the socket.
    pub(super) fn post(&mut self, id: HandleId, digest: u64, ttl: Option<Duration>) {
        if let Some(older) = self.posted[board::slot(id)] {
            self.withdraw(older.id);
        }
        let (opens, limited) = match self.ledger.spare_opens(id) {
            None => (MAX_OPENS, false),
            Some(opens @ 1..=MAX_OPENS) => (opens, true),
            Some(_) => return,
        };
        if let Some(board) = &self.board {
            board.post(id, digest, opens, ttl);
            self.posted[board::slot(id)] = Some(Posted { id, opens, limited });
        }
    }

    /// An open that was asked for, and not claimed on the board.
    pub(super) fn open(
        &mut self,
        id: HandleId,
        digest: u64,
        key: LeaseKey,
        now: Duration,
    ) -> Result<&T> {
        // What the ledger would refuse must not cost an open on the board.
        self.ledger.admit_open(id, digest, key, now)?;
        let limited = self.posted(id).is_some_and(|posted| posted.limited);
        let won = limited && self.board.as_ref().is_some_and(|board| board.take(id));
        if limited && !won {
            // Holders have taken the rest, or one has scribbled: let the ledger say.
            self.withdraw(id);
        }
        if !won && self.ledger.spare_opens(id) == Some(0) {
            return Err(expired());
        }
        self.ledger.open(id, digest, key, now)?;
        if won {
            self.count_open(id);
        }
        self.ledger.payload_of(key)
    }

    /// Ends a lease and gives its open back, to be asked for over the socket.
    pub fn undo(&mut self, key: LeaseKey) {
        self.ledger.handle_of(key).into_iter().for_each(|id| self.withdraw(id));
        self.ledger.undo(key);
    }

    pub fn revoke(&mut self, id: HandleId) {
        self.withdraw(id);
        self.ledger.revoke(id);
    }

    /// Revokes a handle, and gives its payload if it had opens left.
    pub(super) fn expire(&mut self, id: HandleId) -> Option<T>
    where
        T: Clone,
    {
        self.withdraw(id);
        let payload = self.ledger.unopened(id).cloned();
        self.ledger.revoke(id);
        payload
    }

    /// Ends a lease of a holder that has died, whose ring we have read to its end.
    pub(super) fn bury(&mut self, key: LeaseKey) {
        // It may or may not have swapped the word, which therefore no longer tells the truth.
        if self.ledger.is_undecided(key) {
            self.ledger.handle_of(key).into_iter().for_each(|id| self.withdraw(id));
        }
        self.ledger.release(key);
    }

    /// Takes a handle off the board. Afterwards the ledger knows every claim that can succeed.
    fn withdraw(&mut self, id: HandleId) {
        if self.freeze(id) {
            self.read_all();
        }
    }

    /// The first half of `withdraw`. True if the second is needed.
    fn freeze(&mut self, id: HandleId) -> bool {
        let posted = self.posted[board::slot(id)].take_if(|posted| posted.id == id);
        posted
            .zip(self.board.as_ref())
            .is_some_and(|(posted, board)| board.freeze(id) != Some(posted.opens))
    }

    fn posted(&self, id: HandleId) -> Option<Posted> {
        self.posted[board::slot(id)].filter(|posted| posted.id == id)
    }

    /// Notes that an open has gone from a handle's word.
    fn count_open(&mut self, id: HandleId) {
        let slot = &mut self.posted[board::slot(id)];
        if let Some(posted) = slot.as_mut().filter(|posted| posted.id == id) {
            posted.opens = posted.opens.saturating_sub(1);
            // Only a scribbler can have left opens in the word of a handle that is used up.
            if !self.ledger.has_opens_left(id) {
                *slot = None;
                self.board.iter().for_each(|board| _ = board.freeze(id));
            }
        }
    }

    /// Acts on up to `most` entries of a peer's ring, and says how many there were.
    pub(super) fn read(&mut self, peer: PeerId, most: u64) -> u64 {
        let count = self.rings.get(&peer).map_or(0, Reader::waiting).min(most);
        self.traffic |= count > 0;
        for _ in 0..count {
            match self.rings.get_mut(&peer).and_then(Reader::pop) {
                Some(Entry::Intent { lease, handle, secret })
                    if secret == self.secrets.of(handle) =>
                {
                    self.ledger.intend(handle, (peer, lease));
                }
                Some(Entry::Won { lease }) => {
                    self.ledger
                        .decide((peer, lease))
                        .into_iter()
                        .for_each(|id| self.count_open(id));
                }
                Some(Entry::Release { lease }) => self.ledger.release((peer, lease)),
                _ => {}
            }
        }
        if let Some(ring) = self.rings.get(&peer).filter(|_| count > 0) {
            ring.acknowledge(self.ledger.has_room_for_leases());
        }
        count
    }

    /// Like `read`. It also tells a holder with an empty ring whether there is room for leases.
    pub(super) fn visit(&mut self, peer: PeerId, most: u64) -> u64 {
        let count = self.read(peer, most);
        if let Some(ring) = self.rings.get(&peer).filter(|_| count == 0) {
            ring.acknowledge(self.ledger.has_room_for_leases());
        }
        count
    }

    fn read_all(&mut self) {
        let waiting = self.rings.iter().filter(|(_, ring)| ring.waiting() > 0);
        for peer in waiting.map(|(&peer, _)| peer).collect::<Vec<_>>() {
            self.read(peer, ENTRIES);
        }
    }

    /// Reads a bounded number of entries from the rings that are polled, and says how many.
    pub(super) fn read_active(&mut self, most: u64) -> u64 {
        let (mut count, mut from) = (0, 0);
        while let Some(&peer) = self.active.range(from..).next().filter(|_| count < most) {
            count += self.read(peer, most - count);
            from = peer + 1;
        }
        count
    }

    /// Whether any entry was read since the last call.
    pub(super) fn take_traffic(&mut self) -> bool {
        std::mem::take(&mut self.traffic)
    }

    /// Polls a peer's ring from now on.
    pub(super) fn activate(&mut self, peer: PeerId) {
        if self.rings.contains_key(&peer) {
            self.active.insert(peer);
        }
    }

    /// Asks the holders that are polled to send a `Wake`. The caller reads their rings afterwards.
    pub(super) fn set_bells(&self, bell: Bell) {
        self.active.iter().for_each(|peer| self.rings[peer].set_bell(bell));
    }

    /// Stops polling the rings that are empty, and says whether any is left.
    pub(super) fn rest(&mut self) -> bool {
        self.set_bells(Bell::OnAnything);
        self.active.retain(|peer| self.rings[peer].waiting() > 0);
        !self.active.is_empty()
    }

    /// Reads a dead peer's ring to its end, and forgets it.
    pub(super) fn close_ring(&mut self, peer: PeerId) {
        self.read(peer, ENTRIES);
        self.active.remove(&peer);
        self.rings.remove(&peer);
    }
}

#[cfg(test)]
mod tests;

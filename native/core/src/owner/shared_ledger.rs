//! The ledger, kept in step with the open table and the holders' claim logs. One lock guards all.
//!
//! Whatever opens or ends a handle goes through here, because holders may be claiming that handle
//! at the same moment. The rest of the ledger can be used directly.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use siphasher::sip128::SipHasher13;

use super::endings::Ending;
use super::ledger::{LeaseKey, Ledger, Limits, PeerId};
use crate::Result;
use crate::ipc::claim_log::{ENTRIES, Entry, Reader, WakeOn};
use crate::ipc::open_table::{self, MAX_OPENS, OpenTable};
use crate::wire::HandleId;

pub(crate) struct SharedLedger<T> {
    pub ledger: Ledger<T>,
    secrets: Secrets,
    table: Option<OpenTable>,
    /// What we have posted in each slot of the open table.
    posted: Vec<Option<Posted>>,
    logs: BTreeMap<PeerId, Reader>,
    /// The logs that are polled. The others' holders send a `Wake`.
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

impl<T> SharedLedger<T> {
    pub(super) fn new(limits: Limits, secrets: Secrets) -> Self {
        let (ledger, logs, active) = (Ledger::new(limits), BTreeMap::new(), BTreeSet::new());
        Self {
            ledger,
            secrets,
            table: None,
            posted: vec![None; open_table::SLOTS],
            logs,
            active,
            traffic: false,
        }
    }

    pub(super) fn set_table(&mut self, table: OpenTable) {
        self.table = Some(table);
    }

    pub(super) fn add_log(&mut self, peer: PeerId, log: Reader) {
        log.request_wake(WakeOn::Anything);
        self.logs.insert(peer, log);
    }

    /// Puts a new handle in the open table. An older handle in its slot can from now on be
    /// opened only by asking over the socket.
    pub(super) fn post(&mut self, id: HandleId, digest: u64, ttl: Option<Duration>) {
        if let Some(older) = self.posted[open_table::slot(id)] {
            self.withdraw(older.id);
        }
        let (opens, limited) = match self.ledger.spare_opens(id) {
            None => (MAX_OPENS, false),
            Some(opens @ 1..=MAX_OPENS) => (opens, true),
            Some(_) => return,
        };
        if let Some(table) = &self.table {
            table.post(id, digest, opens, ttl);
            self.posted[open_table::slot(id)] = Some(Posted { id, opens, limited });
        }
    }

    /// Opens a handle for a holder that has asked, and has not claimed it by itself.
    pub(super) fn open(
        &mut self,
        id: HandleId,
        digest: u64,
        key: LeaseKey,
        now: Duration,
    ) -> Result<&T> {
        // What the ledger would refuse must not cost an open in the open table.
        self.ledger.admit_open(id, digest, key, now)?;
        let limited = self.posted(id).is_some_and(|posted| posted.limited);
        let won = limited && self.table.as_ref().is_some_and(|table| table.take(id));
        if limited && !won {
            // Holders have claimed the other opens, or the word is corrupt. The logs will tell.
            self.withdraw(id);
        }
        if !won && self.ledger.spare_opens(id) == Some(0) {
            return Err(Ending::UsedUp.refusal());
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
        self.end(id, Ending::Revoked);
    }

    /// Like `revoke`, with the cause that later opens are told.
    pub(super) fn end(&mut self, id: HandleId, ending: Ending) {
        self.withdraw(id);
        self.ledger.end(id, ending);
    }

    /// Revokes a handle, and gives its payload if it had opens left.
    pub(super) fn expire(&mut self, id: HandleId) -> Option<T>
    where
        T: Clone,
    {
        self.withdraw(id);
        let payload = self.ledger.unopened(id).cloned();
        self.ledger.end(id, Ending::TimedOut);
        payload
    }

    /// Ends a lease of a holder that has died, whose log we have read to its end.
    pub(super) fn end_lease_of_dead_holder(&mut self, key: LeaseKey) {
        // It died in the middle of a claim, so the count in the open table may be one too low.
        if self.ledger.is_undecided(key) {
            self.ledger.handle_of(key).into_iter().for_each(|id| self.withdraw(id));
        }
        self.ledger.release(key);
    }

    /// Takes a handle out of the open table. Afterwards the ledger knows every claim that can succeed.
    fn withdraw(&mut self, id: HandleId) {
        if self.freeze(id) {
            self.read_all();
        }
    }

    /// Stops further claims. Returns true if a holder may be in the middle of one, so that the
    /// caller must read the holders' logs.
    fn freeze(&mut self, id: HandleId) -> bool {
        let posted = self.posted[open_table::slot(id)].take_if(|posted| posted.id == id);
        posted
            .zip(self.table.as_ref())
            .is_some_and(|(posted, table)| table.freeze(id) != Some(posted.opens))
    }

    fn posted(&self, id: HandleId) -> Option<Posted> {
        self.posted[open_table::slot(id)].filter(|posted| posted.id == id)
    }

    /// Notes that an open has gone from a handle's word.
    fn count_open(&mut self, id: HandleId) {
        let slot = &mut self.posted[open_table::slot(id)];
        if let Some(posted) = slot.as_mut().filter(|posted| posted.id == id) {
            posted.opens = posted.opens.saturating_sub(1);
            // If the word of a used-up handle still has opens, it is corrupt: clear it.
            if !self.ledger.has_opens_left(id) {
                *slot = None;
                self.table.iter().for_each(|table| _ = table.freeze(id));
            }
        }
    }

    /// Acts on up to `most` entries of a peer's log, and says how many there were.
    pub(super) fn read(&mut self, peer: PeerId, most: u64) -> u64 {
        let count = self.logs.get(&peer).map_or(0, Reader::waiting).min(most);
        self.traffic |= count > 0;
        for _ in 0..count {
            match self.logs.get_mut(&peer).and_then(Reader::pop) {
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
        if let Some(log) = self.logs.get(&peer).filter(|_| count > 0) {
            log.acknowledge(self.ledger.has_room_for_leases());
        }
        count
    }

    /// Like `read`. It also tells a holder with an empty log whether there is room for leases.
    pub(super) fn visit(&mut self, peer: PeerId, most: u64) -> u64 {
        let count = self.read(peer, most);
        if let Some(log) = self.logs.get(&peer).filter(|_| count == 0) {
            log.acknowledge(self.ledger.has_room_for_leases());
        }
        count
    }

    fn read_all(&mut self) {
        let waiting = self.logs.iter().filter(|(_, log)| log.waiting() > 0);
        for peer in waiting.map(|(&peer, _)| peer).collect::<Vec<_>>() {
            self.read(peer, ENTRIES);
        }
    }

    /// Reads a bounded number of entries from the logs that are polled, and says how many.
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

    /// Polls a peer's log from now on.
    pub(super) fn activate(&mut self, peer: PeerId) {
        if self.logs.contains_key(&peer) {
            self.active.insert(peer);
        }
    }

    /// Asks the holders that are polled to send a `Wake`. The caller reads their logs afterwards.
    pub(super) fn request_wakes(&self, wake_on: WakeOn) {
        self.active.iter().for_each(|peer| self.logs[peer].request_wake(wake_on));
    }

    /// Stops polling the logs that are empty, and says whether any is left.
    pub(super) fn stop_polling_empty_logs(&mut self) -> bool {
        self.request_wakes(WakeOn::Anything);
        self.active.retain(|peer| self.logs[peer].waiting() > 0);
        !self.active.is_empty()
    }

    /// Reads a dead peer's log to its end, and forgets it.
    pub(super) fn close_log(&mut self, peer: PeerId) {
        self.read(peer, ENTRIES);
        self.active.remove(&peer);
        self.logs.remove(&peer);
    }
}

#[cfg(test)]
mod tests;

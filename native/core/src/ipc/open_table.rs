//! The owner's page of handles, on which holders take an open without asking.
//!
//! Each recent handle has a slot, whose one word holds the handle's id and the opens that may
//! still be taken here. Every holder can write the page, so the owner believes none of it: it
//! counts opens by what holders report in their rings, and the word only decides races.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::handle::Ticket;
use super::ledger::HandleId;
use crate::memory::host::shm::Words;

/// A handle has the slot of its id modulo this, until a newer handle needs it.
pub(super) const SLOTS: usize = 8192;
/// The word, the handle's digest, its deadline, and one to spare.
const SLOT_WORDS: usize = 4;
pub(super) const WORDS: usize = SLOTS * SLOT_WORDS;

const OPENS_BITS: u32 = 24;
/// The most opens that a word can hold.
pub(super) const MAX_OPENS: u32 = (1 << OPENS_BITS) - 1;
/// A swap that loses this often is up against someone who scribbles.
const ATTEMPTS: usize = 64;

pub(super) struct Board(pub Words);

impl Board {
    /// Offers `opens` opens of a handle, for at most `ttl`.
    pub fn post(&self, id: HandleId, digest: u64, opens: u32, ttl: Option<Duration>) {
        let nanoseconds = ttl.and_then(|ttl| u64::try_from(ttl.as_nanos()).ok());
        let deadline = nanoseconds.map_or(u64::MAX, |ttl| clock().saturating_add(ttl));
        let slot = slot(id) * SLOT_WORDS;
        self.0[slot + 1].store(digest, SeqCst);
        self.0[slot + 2].store(deadline, SeqCst);
        self.0[slot].store(word(id, opens), SeqCst);
    }

    /// Withdraws a handle, and says how many opens its word still had.
    pub fn freeze(&self, id: HandleId) -> Option<u32> {
        opens(id, self.0[slot(id) * SLOT_WORDS].swap(0, SeqCst))
    }

    /// Whether the board offers this very handle. Only `take` decides.
    pub fn offers(&self, ticket: Ticket) -> bool {
        let slot = slot(ticket.id) * SLOT_WORDS;
        opens(ticket.id, self.0[slot].load(SeqCst)).is_some_and(|opens| opens > 0)
            && self.0[slot + 1].load(SeqCst) == ticket.digest
            && self.0[slot + 2].load(SeqCst) > clock()
    }

    /// Takes one open, if there is one.
    pub fn take(&self, id: HandleId) -> bool {
        let cell = &self.0[slot(id) * SLOT_WORDS];
        for _ in 0..ATTEMPTS {
            let seen = cell.load(SeqCst);
            let Some(opens @ 1..) = opens(id, seen) else { return false };
            if cell.compare_exchange(seen, word(id, opens - 1), SeqCst, SeqCst).is_ok() {
                return true;
            }
        }
        false
    }
}

pub(super) fn slot(id: HandleId) -> usize {
    id as usize % SLOTS
}

/// The id's low 40 bits serve as the slot's generation.
fn word(id: HandleId, opens: u32) -> u64 {
    id << OPENS_BITS | u64::from(opens)
}

fn opens(id: HandleId, seen: u64) -> Option<u32> {
    let opens = seen as u32 & MAX_OPENS;
    (seen == word(id, opens)).then_some(opens)
}

/// Nanoseconds on a clock that the processes of one machine share.
fn clock() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

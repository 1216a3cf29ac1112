//! The owner's table of recent handles, in which a holder can take an open without asking.
//!
//! Each handle has a slot, whose first word holds the handle's id and the opens that are left.
//! Every holder can write the table, so the owner does not trust it. It counts opens by the holders'
//! claim logs, and the word only decides who wins a race for the last open.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::memory::host::shm::Words;
use crate::wire::{HandleId, Ticket};

/// A handle has the slot of its id modulo this, until a newer handle needs it.
pub(crate) const SLOTS: usize = 8192;
/// The word, the handle's digest, its deadline, and one to spare.
const SLOT_WORDS: usize = 4;
pub(crate) const WORDS: usize = SLOTS * SLOT_WORDS;

const OPENS_BITS: u32 = 24;
/// The most opens that a word can hold.
pub(crate) const MAX_OPENS: u32 = (1 << OPENS_BITS) - 1;
/// If a swap fails this often, some process is writing nonsense into the table.
const ATTEMPTS: usize = 64;

pub(crate) struct OpenTable(pub Words);

impl OpenTable {
    /// Offers `opens` opens of a handle, for at most `ttl`.
    pub fn post(&self, id: HandleId, digest: u64, opens: u32, ttl: Option<Duration>) {
        let nanoseconds = ttl.and_then(|ttl| u64::try_from(ttl.as_nanos()).ok());
        let deadline = nanoseconds.map_or(u64::MAX, |ttl| clock().saturating_add(ttl));
        let slot = slot(id) * SLOT_WORDS;
        self.0[slot + 1].store(digest, SeqCst);
        self.0[slot + 2].store(deadline, SeqCst);
        self.0[slot].store(word(id, opens), SeqCst);
    }

    /// Stops further opens of a handle here, and says how many opens its word still had.
    pub fn freeze(&self, id: HandleId) -> Option<u32> {
        opens(id, self.0[slot(id) * SLOT_WORDS].swap(0, SeqCst))
    }

    /// Whether the slot holds this handle, with opens and time left. `take` can still fail.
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

pub(crate) fn slot(id: HandleId) -> usize {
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

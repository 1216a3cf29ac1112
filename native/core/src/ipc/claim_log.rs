//! One holder's log of its claims and releases, in memory that it shares with the owner alone.
//!
//! An entry counts once the head has passed it, so a holder that is killed while writing one
//! leaves nothing behind. The owner keeps its own copy of the tail and checks all that it reads.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::memory::host::shm::Words;
use crate::wire::{HandleId, LeaseId};

pub(crate) const ENTRIES: u64 = 1024;
const ENTRY_WORDS: usize = 5;
// The holder's counter and the owner's words are on different cache lines.
const HEAD: usize = 0;
const TAIL: usize = 8;
const NO_ROOM_FOR_LEASES: usize = 9;
const WAKE_ON: usize = 16;
const FIRST: usize = 24;
pub(crate) const WORDS: usize = FIRST + ENTRIES as usize * ENTRY_WORDS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Entry {
    /// The holder is about to take an open from the open table.
    Intent { lease: LeaseId, handle: HandleId, secret: u128 },
    /// The holder has taken that open.
    Won { lease: LeaseId },
    /// The lease has ended, or the holder failed to take the open.
    Release { lease: LeaseId },
}

/// When the owner wants a `Wake` over the socket. Without one it finds entries by polling.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WakeOn {
    Anything = 1,
    Release = 2,
}

/// The holder's end.
pub(crate) struct Writer {
    words: Words,
    head: u64,
}

impl Writer {
    pub fn new(words: Words) -> Self {
        Self { words, head: 0 }
    }

    pub fn has_room(&self, entries: u64) -> bool {
        self.head.wrapping_sub(self.words[TAIL].load(SeqCst)) <= ENTRIES - entries
    }

    /// Whether the owner has room for another lease.
    pub fn is_open(&self) -> bool {
        self.words[NO_ROOM_FOR_LEASES].load(Relaxed) == 0
    }

    /// The caller has checked for room.
    pub fn push(&mut self, entry: Entry) {
        let fields = match entry {
            Entry::Intent { lease, handle, secret } => {
                [1, lease, handle, secret as u64, (secret >> 64) as u64]
            }
            Entry::Won { lease } => [2, lease, 0, 0, 0],
            Entry::Release { lease } => [3, lease, 0, 0, 0],
        };
        let cells = &self.words[position(self.head)..];
        cells.iter().zip(fields).for_each(|(cell, field)| cell.store(field, Relaxed));
        self.head += 1;
        self.words[HEAD].store(self.head, SeqCst);
    }

    /// Whether the owner must be woken for the entries just written. True once for each request.
    pub fn take_wake_request(&self, released: bool) -> bool {
        let wake_on = self.words[WAKE_ON].load(SeqCst);
        (wake_on == WakeOn::Anything as u64 || released && wake_on != 0)
            && self.words[WAKE_ON].swap(0, SeqCst) != 0
    }
}

/// The owner's end.
pub(crate) struct Reader {
    words: Words,
    tail: u64,
}

impl Reader {
    pub fn new(words: Words) -> Self {
        Self { words, tail: 0 }
    }

    /// How many entries wait. A head that no honest holder can have written counts as none.
    pub fn waiting(&self) -> u64 {
        let waiting = self.words[HEAD].load(SeqCst).wrapping_sub(self.tail);
        if waiting <= ENTRIES { waiting } else { 0 }
    }

    /// Takes one of the waiting entries; `None` if it is nonsense.
    pub fn pop(&mut self) -> Option<Entry> {
        self.tail += 1;
        self.entry(self.tail - 1)
    }

    #[cfg(test)]
    pub fn unread(&self) -> Vec<Option<Entry>> {
        (0..self.waiting()).map(|index| self.entry(self.tail + index)).collect()
    }

    fn entry(&self, count: u64) -> Option<Entry> {
        let cells = &self.words[position(count)..];
        let [kind, lease, handle, low, high] =
            std::array::from_fn(|index| cells[index].load(Relaxed));
        match kind {
            1 => Some(Entry::Intent {
                lease,
                handle,
                secret: u128::from(high) << 64 | u128::from(low),
            }),
            2 => Some(Entry::Won { lease }),
            3 => Some(Entry::Release { lease }),
            _ => None,
        }
    }

    /// Gives the popped entries' room back, and says whether more leases may be claimed.
    pub fn acknowledge(&self, open: bool) {
        self.words[NO_ROOM_FOR_LEASES].store(u64::from(!open), Relaxed);
        self.words[TAIL].store(self.tail, SeqCst);
    }

    /// Asks the holder for a `Wake`. It sends none for entries that are already written, so the
    /// caller reads the log afterwards.
    pub fn request_wake(&self, wake_on: WakeOn) {
        self.words[WAKE_ON].store(wake_on as u64, SeqCst);
    }
}

fn position(count: u64) -> usize {
    FIRST + (count % ENTRIES) as usize * ENTRY_WORDS
}

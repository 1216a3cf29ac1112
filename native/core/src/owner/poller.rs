//! When an owner reads its holders' rings.
//!
//! While a holder is busy its ring is polled, so that it makes no system call. A ring that has
//! stayed empty is left alone until its holder sends a `Wake`. Whoever needs an exact answer
//! reads the rings first.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::ledger::PeerId;
use super::owner::Owner;
use super::returns::Returns;
use super::ring::Bell;
use crate::threads::Alarm;

const INTERVAL: Duration = Duration::from_millis(1);
const EMPTY_POLLS_BEFORE_REST: u32 = 5;
/// Entries for one hold of the lock, so that a `share` never waits long behind the poller.
pub(super) const SIP: u64 = 16;
/// Entries for one call that must not block.
const GULP: u64 = 256;

#[derive(Default)]
pub(super) struct Poller {
    pub alarm: Alarm,
    empty_polls: AtomicU32,
    /// Cloned by each `Returns` whose user waits.
    waiting: Arc<()>,
}

impl Owner {
    /// Reads what the busy holders have logged. Takes a bounded, short time.
    pub fn read_rings(&self) {
        (0..GULP / SIP).find(|_| self.books(|books| books.read_active(SIP)) < SIP);
    }

    /// The receipts that have come back. If there is none, `wait` asks for the next at once.
    pub fn take_returns(&self, returns: &Returns, wait: bool) -> Vec<u64> {
        self.read_rings();
        let returned = returns.take(None);
        if !wait || !returned.is_empty() {
            return returned;
        }
        self.books(|books| {
            books.set_bells(Bell::OnRelease);
            books.read_active(GULP);
            returns.take(Some(self.poller.waiting.clone()))
        })
    }

    pub(super) fn wake(&self, peer: PeerId) {
        self.books(|books| {
            books.activate(peer);
            books.read(peer, GULP);
            if Arc::strong_count(&self.poller.waiting) > 1 {
                books.set_bells(Bell::OnRelease);
                books.read_active(GULP);
            }
        });
        self.poller.empty_polls.store(0, Relaxed);
        self.poller.alarm.ring_by(Instant::now() + INTERVAL);
    }

    /// Says when to poll next.
    pub(super) fn poll(&self) -> Option<Instant> {
        while self.books_in_turn(|books| books.read_active(SIP)) == SIP {}
        // Others may have read the rings for us, so it is their traffic that counts.
        if self.books(|books| books.take_traffic()) {
            self.poller.empty_polls.store(0, Relaxed);
        }
        let quiet = self.poller.empty_polls.fetch_add(1, Relaxed) >= EMPTY_POLLS_BEFORE_REST;
        (!quiet || self.books(|books| books.rest())).then(|| Instant::now() + INTERVAL)
    }
}

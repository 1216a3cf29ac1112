//! Decides when the owner reads its holders' claim logs.
//!
//! While a holder is busy, its log is polled, so that it needs no system call. A log that has
//! stayed empty is left alone until its holder sends a `Wake`. Whoever needs an exact answer from
//! the ledger reads the logs first.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::ledger::PeerId;
use super::ledger_lock::LedgerLock;
use crate::ipc::claim_log::{ENTRIES, WakeOn};
use crate::os::threads::Alarm;
use crate::{Result, Returns};

const INTERVAL: Duration = Duration::from_millis(1);
const EMPTY_POLLS_BEFORE_REST: u32 = 5;
/// How many entries a loop reads before it lets go of the lock, so that a `share` never waits long.
const ENTRIES_PER_LOCK: u64 = 16;
/// The most entries that a call reads if it must not block.
const ENTRIES_PER_CALL: u64 = 256;

pub(crate) struct Poller {
    lock: &'static LedgerLock,
    alarm: Alarm,
    empty_polls: AtomicU32,
    /// Each channel that waits for a buffer to come back holds a clone of this.
    waiting: Arc<()>,
}

impl Poller {
    pub(super) fn start(lock: &'static LedgerLock) -> Result<&'static Self> {
        let (alarm, empty_polls, waiting) = Default::default();
        let poller: &'static Self = Box::leak(Box::new(Self { lock, alarm, empty_polls, waiting }));
        poller.alarm.start(|| poller.poll()).map(|()| poller)
    }

    /// Reads what the busy holders have logged. Takes a bounded, short time.
    pub fn read_busy_logs(&self) {
        let read = || self.lock.shared(|shared| shared.read_active(ENTRIES_PER_LOCK));
        (0..ENTRIES_PER_CALL / ENTRIES_PER_LOCK).find(|_| read() < ENTRIES_PER_LOCK);
    }

    /// The same, for a thread that does this over and over, and so lets others have the ledger.
    pub fn read_busy_logs_in_turn(&self) {
        let read = || self.lock.shared_in_turn(|shared| shared.read_active(ENTRIES_PER_LOCK));
        (0..ENTRIES_PER_CALL / ENTRIES_PER_LOCK).find(|_| read() < ENTRIES_PER_LOCK);
    }

    /// Reads every entry that is in one holder's log now.
    pub fn read_log(&self, peer: PeerId) {
        let read = || self.lock.shared_in_turn(|shared| shared.visit(peer, ENTRIES_PER_LOCK));
        (0..ENTRIES / ENTRIES_PER_LOCK).find(|_| read() < ENTRIES_PER_LOCK);
    }

    /// The numbers of the receipts that have come back. If there is none and `wait` is set, holders
    /// are asked to announce their next release, so that `returns` is woken without a poll's delay.
    pub fn take_returns(&self, returns: &Returns, wait: bool) -> Vec<u64> {
        self.read_busy_logs();
        let returned = returns.take(None);
        if !wait || !returned.is_empty() {
            return returned;
        }
        self.lock.shared(|shared| {
            shared.request_wakes(WakeOn::Release);
            shared.read_active(ENTRIES_PER_CALL);
            returns.take(Some(self.waiting.clone()))
        })
    }

    /// A holder has sent a `Wake`: its log is polled from now on.
    pub(super) fn wake(&self, peer: PeerId) {
        self.lock.shared(|shared| {
            shared.activate(peer);
            shared.read(peer, ENTRIES_PER_CALL);
            if Arc::strong_count(&self.waiting) > 1 {
                shared.request_wakes(WakeOn::Release);
                shared.read_active(ENTRIES_PER_CALL);
            }
        });
        self.empty_polls.store(0, Relaxed);
        self.alarm.set_for(Instant::now() + INTERVAL);
    }

    /// Reads the busy holders' logs to their ends, and says when to poll next.
    fn poll(&self) -> Option<Instant> {
        let read = || self.lock.shared_in_turn(|shared| shared.read_active(ENTRIES_PER_LOCK));
        while read() == ENTRIES_PER_LOCK {}
        // A poll finds nothing if other calls have just read the logs, so count their reads too.
        if self.lock.shared(|shared| shared.take_traffic()) {
            self.empty_polls.store(0, Relaxed);
        }
        let quiet = self.empty_polls.fetch_add(1, Relaxed) >= EMPTY_POLLS_BEFORE_REST;
        let go_on = !quiet || self.lock.shared(|shared| shared.stop_polling_empty_logs());
        go_on.then(|| Instant::now() + INTERVAL)
    }
}

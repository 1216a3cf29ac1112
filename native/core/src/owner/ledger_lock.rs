//! The lock around the owner's ledger. A BEAM's schedulers take it, so nobody may keep it long.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::ledger::Ledger;
use super::shared_ledger::SharedLedger;
use crate::buffer::Buffer;
use crate::os::locks::Mutex;

/// How often a thread tries the lock before it sleeps.
const SPINS: usize = 1000;
/// How often a loop yields to waiting threads before it takes the lock anyway.
const COURTESY_YIELDS: usize = 100;

/// The ledger keeps a buffer alive by holding this.
pub(crate) type Payload = Arc<Buffer>;

pub(crate) struct LedgerLock {
    shared: Mutex<SharedLedger<Payload>>,
    /// The threads that are waiting for `shared`.
    waiting: AtomicUsize,
}

impl LedgerLock {
    pub(super) fn new(shared: SharedLedger<Payload>) -> Self {
        Self { shared: Mutex::new(shared), waiting: AtomicUsize::new(0) }
    }

    /// Runs one short step under the lock. It may drop buffers and receipts, which never block.
    pub fn shared<R>(&self, step: impl FnOnce(&mut SharedLedger<Payload>) -> R) -> R {
        // A step takes a microsecond or two, and waking a sleeping thread takes dozens.
        let spin = |_| {
            std::hint::spin_loop();
            self.shared.try_lock()
        };
        step(&mut self.shared.try_lock().unwrap_or_else(|| {
            self.waiting.fetch_add(1, Relaxed);
            let locked = (0..SPINS).find_map(spin).unwrap_or_else(|| self.shared.lock());
            self.waiting.fetch_sub(1, Relaxed);
            locked
        }))
    }

    /// Like `shared`, for one of many steps in a loop. The lock is not fair, so this first lets in
    /// the threads that are waiting for it.
    pub fn shared_in_turn<R>(&self, step: impl FnOnce(&mut SharedLedger<Payload>) -> R) -> R {
        for _ in (0..COURTESY_YIELDS).take_while(|_| self.waiting.load(Relaxed) > 0) {
            std::thread::yield_now();
        }
        self.shared(step)
    }

    /// For a step that neither opens nor ends a handle, and so cannot affect the open table.
    pub fn ledger<R>(&self, step: impl FnOnce(&mut Ledger<Payload>) -> R) -> R {
        self.shared(|shared| step(&mut shared.ledger))
    }
}

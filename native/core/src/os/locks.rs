//! Locks whose whole state is inside them.
//!
//! `parking_lot` queues every waiting thread in one table for the process. In a forked child that
//! table points at threads that no longer exist, so even a new lock can hang there.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use rustix_futex_sync::RawCondvar;
pub(crate) use rustix_futex_sync::{Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};

/// A notification makes no system call unless a thread waits. Waits may end for no reason.
pub(crate) struct Condvar {
    raw: RawCondvar,
    /// Raised under the mutex, so whoever changes the state afterwards sees it.
    waiters: AtomicUsize,
}

impl Default for Condvar {
    fn default() -> Self {
        Self { raw: RawCondvar::new(), waiters: AtomicUsize::new(0) }
    }
}

impl Condvar {
    pub fn notify_one(&self) {
        if self.waiters.load(SeqCst) > 0 {
            self.raw.notify_one();
        }
    }

    pub fn notify_all(&self) {
        if self.waiters.load(SeqCst) > 0 {
            self.raw.notify_all();
        }
    }

    pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        self.wait_until(guard, None);
    }

    /// False if the deadline has passed.
    pub fn wait_until<T>(&self, guard: &mut MutexGuard<'_, T>, deadline: Option<Instant>) -> bool {
        self.waiters.fetch_add(1, SeqCst);
        // SAFETY: the guard shows that we hold the mutex, and the wait takes it again before it
        // returns. The guard is borrowed meanwhile, so nothing reaches the data through it.
        unsafe {
            let mutex = MutexGuard::mutex(guard).raw();
            match deadline {
                Some(end) => {
                    self.raw.wait_timeout(mutex, end.saturating_duration_since(Instant::now()));
                }
                None => self.raw.wait(mutex),
            }
        }
        self.waiters.fetch_sub(1, SeqCst);
        deadline.is_none_or(|end| Instant::now() < end)
    }
}

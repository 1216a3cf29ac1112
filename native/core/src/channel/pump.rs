//! The thread that serves channels when no caller is there to do it.
//!
//! Whatever is woken is polled until it has been quiet for a moment, so a stream of frames costs its
//! sender no system call. Then it asks to be woken again, and an idle channel uses no CPU.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::os::threads::CHANNELS;

const QUIET: Duration = Duration::from_micros(100);

pub(super) trait Pumped: Send + Sync + 'static {
    /// Set while it is being polled.
    fn is_awake(&self) -> &AtomicBool;

    /// Does a bounded amount of work, and says whether there was any.
    fn poll(self: &Arc<Self>) -> bool;

    /// Arranges to be woken. False if there is work already.
    fn sleep(self: &Arc<Self>) -> bool;
}

/// Never blocks, and takes no lock but the pool's.
pub(super) fn wake<P: Pumped>(it: &Arc<P>) {
    if !it.is_awake().swap(true, SeqCst) {
        let it = it.clone();
        CHANNELS.run(move || turn(it, Instant::now()));
    }
}

fn turn<P: Pumped>(it: Arc<P>, mut last_work: Instant) {
    if it.poll() {
        last_work = Instant::now();
    } else if last_work.elapsed() < QUIET {
        std::thread::yield_now();
    } else {
        it.is_awake().store(false, SeqCst);
        return if it.sleep() {
        } else {
            wake(&it)
        };
    }
    CHANNELS.run(move || turn(it, last_work));
}

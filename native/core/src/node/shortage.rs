//! What to do when memory or descriptors run out. Every binding follows this one policy:
//!
//! 1. The binding collects its own garbage: the caller's in round 0, everyone's after that.
//! 2. It calls [`Node::relieve`], and repeats the failed call if that says so.

use std::time::{Duration, Instant};

use super::facade::Node;
use crate::Promise;
use crate::os::timers;

/// Round `n` ends with a pause of `2^(n-1)` ms, for consumers that may be about to let go.
const LAST_ROUND: u32 = 8;
/// Rounds go on for this long while an open is under way: its holder may be starting CUDA.
const OPENING_PATIENCE: Duration = Duration::from_secs(5);

/// How far one call has come in its attempts.
#[derive(Clone, Copy, Debug)]
pub struct Shortage {
    /// Whether it lacks descriptors, and not memory.
    pub of_descriptors: bool,
    /// How often [`Node::relieve`] has been called for it.
    pub round: u32,
    /// The time since its first failure.
    pub elapsed: Duration,
    /// The call's own deadline.
    pub deadline: Option<Instant>,
}

impl Node {
    /// Frees what can be freed, here and by asking holders, and says whether the call that failed
    /// should be tried again.
    pub fn relieve(&'static self, shortage: Shortage) -> Promise<bool> {
        let Shortage { of_descriptors, round, elapsed, deadline } = shortage;
        let stats = self.stats();
        let lent = stats.handles + stats.opening + stats.leases + stats.freeing_bytes > 0;
        let worthwhile = match round {
            0 | 1 => true,
            2..=LAST_ROUND => lent,
            _ => stats.opening > 0 && elapsed < OPENING_PATIENCE,
        };
        if !worthwhile || deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            return Promise::ready(false);
        }
        // An allocation empties the cache by itself if no idle block fits, but a socket does not.
        if of_descriptors {
            self.heap.cache.evict_all();
        }
        let freed = move || self.heap.cache.freed(deadline);
        if round == 0 {
            return freed().map(|_| Ok(true));
        }
        let pause = Duration::from_millis(1 << (round.min(LAST_ROUND) - 1));
        let (resolver, promise) = Promise::pending();
        self.owner.collect_holders(deadline).then(move |_| {
            let end = Instant::now() + pause;
            timers::at(deadline.map_or(end, |deadline| end.min(deadline)), move || {
                freed().then(|_| resolver.resolve(Ok(true)));
            });
        });
        promise
    }
}

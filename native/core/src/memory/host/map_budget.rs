//! Keeps the process below `vm.max_map_count`.
//!
//! At that limit every `mmap` in the process fails, and the BEAM aborts at its next one. So this
//! library refuses its own mappings while some thousands are still free.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::os::locks::Mutex;
use crate::{PerProcess, Reason, Result};

/// Mappings left to the rest of the process.
const SPARE: u64 = 4096;
/// We make this many mappings before the first count, and at least this many between counts.
const LEAST_STEP: u64 = 256;
/// Counting takes milliseconds, so a refusal is repeated for this long without a new count.
const RECOUNT_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Budget {
    ours: AtomicU64,
    /// How many more than `LEAST_STEP` we may have without counting the process's again.
    allowed: AtomicU64,
    /// When a count last found no room. Locked while counting.
    found_full: Mutex<Option<Instant>>,
}

static BUDGET: PerProcess<Budget> = PerProcess::new();

/// The right to one mapping.
pub(crate) struct MapPermit(&'static Budget);

impl MapPermit {
    pub fn new() -> Result<Self> {
        let budget = BUDGET.get();
        let ours = budget.ours.fetch_add(1, Relaxed);
        let permit = Self(budget);
        let is_allowed = || ours < LEAST_STEP + budget.allowed.load(Relaxed);
        if is_allowed() {
            return Ok(permit);
        }
        let mut found_full = budget.found_full.lock();
        if !is_allowed() && found_full.is_none_or(|when| when.elapsed() > RECOUNT_AFTER) {
            let room = room().unwrap_or(u64::from(u32::MAX));
            // Only half, since others may be mapping too.
            let step = (room / 2).max(room.min(LEAST_STEP));
            budget.allowed.store((ours + step).saturating_sub(LEAST_STEP), Relaxed);
            *found_full = (room == 0).then(Instant::now);
        }
        if is_allowed() { Ok(permit) } else { Err(out_of_mappings()) }
    }
}

impl Drop for MapPermit {
    fn drop(&mut self) {
        self.0.ours.fetch_sub(1, Relaxed);
    }
}

pub(super) fn out_of_mappings() -> crate::Error {
    Reason::Limit.because(
        "out of address space or of mappings: release some buffers or raise vm.max_map_count",
    )
}

/// How many more mappings we may make. `None` if the kernel does not say.
fn room() -> Option<u64> {
    let limit = std::fs::read_to_string("/proc/sys/vm/max_map_count").ok()?;
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let used = maps.iter().filter(|&&byte| byte == b'\n').count() as u64;
    Some(limit.trim().parse::<u64>().ok()?.saturating_sub(used + SPARE))
}

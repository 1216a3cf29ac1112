//! Refuses host memory that the process cannot have, before the kernel kills it or `malloc` aborts it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::system::{available_bytes, total_bytes};
use crate::os::locks::Mutex;
use crate::{PerProcess, Reason, Result, Wait};

/// Asking the kernel takes time, so it is asked once for this many bytes, or each time if fewer are left.
pub(super) const STEP: u64 = 16 << 20;
/// Memory left to the rest of the system.
const SPARE_BYTES: u64 = 64 << 20;

#[derive(Default)]
struct Room {
    /// What has been asked for since the kernel last had room to spare.
    unchecked: AtomicU64,
    /// The bytes of this process's blocks.
    taken: AtomicU64,
    /// The kernel's last figure, and `taken` when it first gave that one.
    seen: Mutex<(u64, u64)>,
}

static ROOM: PerProcess<Room> = PerProcess::new();

/// Fails if taking `len` more bytes would make the kernel kill a process for memory.
pub fn check_room(len: u64) -> Result<()> {
    ROOM.get().check(len, available_bytes)
}

/// A block's bytes, which are counted until this is dropped.
pub(super) struct Taken(&'static Room, u64);

impl Taken {
    pub fn new(len: u64) -> Result<Self> {
        let room = ROOM.get();
        room.check(len, available_bytes)?;
        room.taken.fetch_add(len, Relaxed);
        Ok(Self(room, len))
    }
}

impl Drop for Taken {
    fn drop(&mut self) {
        self.0.taken.fetch_sub(self.1, Relaxed);
    }
}

impl Room {
    fn check(&self, len: u64, ask: impl FnOnce() -> u64) -> Result<()> {
        if len == 0 || len < STEP && self.unchecked.fetch_add(len, Relaxed) + len < STEP {
            return Ok(());
        }
        Wait::Yes.allowed()?;
        let (mut seen, figure, taken) = (self.seen.lock(), ask(), self.taken.load(Relaxed));
        if seen.0 != figure {
            *seen = (figure, taken);
        }
        // The figure can lag, as in a sandbox, so one that has not moved lacks our latest blocks.
        let available = figure.saturating_sub(SPARE_BYTES + taken.saturating_sub(seen.1));
        let left = available.saturating_sub(len);
        self.unchecked.store(STEP.saturating_sub(left), Relaxed);
        if len <= available {
            return Ok(());
        }
        let reason = if len > total_bytes() { Reason::TooLarge } else { Reason::OutOfMemory };
        Err(reason
            .because(format!("cannot allocate {len} bytes on the host: {available} are available")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many MiB are granted one at a time, if the kernel says `figure` of those taken so far.
    fn granted(figure: impl Fn(u64) -> u64) -> u64 {
        let room = Room::default();
        let ask = || SPARE_BYTES + (figure(room.taken.load(Relaxed) >> 20) << 20);
        while room.check(1 << 20, ask).is_ok() {
            room.taken.fetch_add(1 << 20, Relaxed);
        }
        room.taken.load(Relaxed) >> 20
    }

    #[test]
    fn small_blocks_stop_where_the_memory_does() {
        assert_eq!(granted(|taken| 100 - taken), 100);
    }

    #[test]
    fn and_also_if_the_kernels_figure_stands_still() {
        assert_eq!(granted(|_| 100), 115);
    }
}

//! The decoders that a picture can be given to.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

static COUNTS: [AtomicU64; 4] = [const { AtomicU64::new(0) }; 4];

/// A kind of decoder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backend {
    /// Our kernels.
    Cuda,
    /// Our kernels, after libjpeg has read the file's codes on the CPU.
    Hybrid,
    /// The GPU's JPEG engines, which are used only if the caller names them.
    Hardware,
    /// The CPU, which alone takes other formats than JPEG.
    Cpu,
}

impl Backend {
    /// How many JPEGs it has decoded.
    pub fn count(self) -> u64 {
        COUNTS[self as usize].load(Relaxed)
    }

    pub(super) fn count_one(self) {
        COUNTS[self as usize].fetch_add(1, Relaxed);
    }
}

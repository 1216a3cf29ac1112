//! The decoders that a picture can be given to.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

static COUNTS: [AtomicU64; 3] = [const { AtomicU64::new(0) }; 3];

/// A kind of decoder. They are tried in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backend {
    /// The GPU's JPEG engines.
    Hardware,
    /// nvJPEG's kernels, after Huffman decoding on the CPU.
    Hybrid,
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

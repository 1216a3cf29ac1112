//! Limits how many pictures may wait to be decoded, so that a burst cannot exhaust memory.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gpu_mat_core::{Reason, Result};

/// A waiting picture holds its file and a few hundred bytes.
const MOST_PICTURES: usize = 65_536;

static ADMITTED: AtomicUsize = AtomicUsize::new(0);

/// Room in the queue for one call's pictures, until it is dropped.
pub struct Admission(usize);

impl Admission {
    /// Never blocks.
    pub fn new(pictures: usize) -> Result<Self> {
        let add = |now: usize| now.checked_add(pictures).filter(|&sum| sum <= MOST_PICTURES);
        ADMITTED.fetch_update(Relaxed, Relaxed, add).map(|_| Self(pictures)).map_err(|now| {
            Reason::Limit.because(format!(
                "the decoding queue is full: it has {now} pictures and room for {MOST_PICTURES}; \
                 try again later, or decode from fewer processes"
            ))
        })
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        ADMITTED.fetch_sub(self.0, Relaxed);
    }
}

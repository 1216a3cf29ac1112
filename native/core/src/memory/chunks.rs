//! Spreads a large transfer over several threads, a chunk at a time.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use once_cell::sync::Lazy;

use crate::Result;

pub(super) const CHUNK: u64 = 2 << 20;
/// The most threads that take bytes from a [`Source`].
pub(super) const MAX_READERS: usize = 16;

/// Fills a slice with the bytes that start at a position, as reading a file does. Several threads
/// call it at once.
pub type Source<'a> = &'a (dyn Fn(u64, &mut [u8]) -> Result<()> + Sync);

pub(super) fn cores() -> usize {
    static CORES: Lazy<usize> =
        Lazy::new(|| thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

/// A source may wait for a disk, so even a small machine gains from a few threads.
pub(super) fn readers() -> usize {
    cores().clamp(4, MAX_READERS)
}

/// Calls `transfer(first, len)` for each chunk of a range, on at most `threads` threads. After a
/// failure, no more chunks are begun.
pub(super) fn each(
    first: u64,
    len: u64,
    threads: usize,
    transfer: impl Fn(u64, u64) -> Result<()> + Sync,
) -> Result<()> {
    let next = AtomicU64::new(0);
    let work = || loop {
        let at = next.fetch_add(CHUNK, Relaxed);
        if at >= len {
            return Ok(());
        }
        transfer(first + at, CHUNK.min(len - at)).inspect_err(|_| next.store(len, Relaxed))?;
    };
    thread::scope(|scope| {
        // A helper that cannot be started leaves its chunks to the others.
        let helpers: Vec<_> = (1..threads.min((len / CHUNK) as usize))
            .filter_map(|_| {
                thread::Builder::new().name("gpu_mat_copy".into()).spawn_scoped(scope, work).ok()
            })
            .collect();
        let results = helpers.into_iter().map(|helper| helper.join().expect("a transfer panicked"));
        work().and(results.collect())
    })
}

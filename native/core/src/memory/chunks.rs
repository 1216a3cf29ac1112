//! Spreads a large transfer over several threads, a chunk at a time.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use crate::{Result, cores};

pub(super) const CHUNK: u64 = 2 << 20;
/// The most threads that take bytes from a [`Source`].
pub(super) const MAX_READERS: usize = 16;

/// Fills a slice with the bytes that start at a position, as reading a file does. Several threads
/// call it at once.
pub type Source<'a> = &'a (dyn Fn(u64, &mut [u8]) -> Result<()> + Sync);

/// A source may wait for a disk, so even a small machine gains from a few threads.
pub(super) fn readers() -> usize {
    cores().clamp(4, MAX_READERS)
}

/// The first byte and the length of each chunk that one thread gets.
pub(super) type Chunks<'a> = &'a mut dyn Iterator<Item = (u64, u64)>;

/// Calls `transfer(first, len)` for each chunk of a range, on at most `threads` threads.
pub(super) fn each(
    first: u64,
    len: u64,
    threads: usize,
    transfer: impl Fn(u64, u64) -> Result<()> + Sync,
) -> Result<()> {
    deal(first, len, threads, |mut chunks| {
        Iterator::try_for_each(&mut chunks, |(first, len)| transfer(first, len))
    })
}

/// Calls `transfer` on at most `threads` threads, which take the chunks of a range as they need
/// them. After a failure, no more chunks are begun.
pub(super) fn deal(
    first: u64,
    len: u64,
    threads: usize,
    transfer: impl Fn(Chunks<'_>) -> Result<()> + Sync,
) -> Result<()> {
    let next = AtomicU64::new(0);
    let take = || {
        let at = next.fetch_add(CHUNK, Relaxed);
        (at < len).then(|| (first + at, CHUNK.min(len - at)))
    };
    let work = || transfer(&mut std::iter::from_fn(take)).inspect_err(|_| next.store(len, Relaxed));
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

//! Puts the CPU to full use for large work: all its cores, and its vector instructions.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use once_cell::sync::{Lazy, OnceCell};
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::fork::PerProcess;

/// Helpers give way to the threads of the VM, or of any other program.
const NICENESS: i32 = 5;

/// Their pool, and how many threads are at work in `in_pieces`.
static HELPERS: PerProcess<(OnceCell<ThreadPool>, AtomicUsize)> = PerProcess::new();

/// The cores that this process may use. The answer is kept, because finding it reads files.
pub fn cores() -> usize {
    static CORES: Lazy<usize> =
        Lazy::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

/// Whether large work has every core, so that polling would take time from it.
pub fn are_cores_busy() -> bool {
    HELPERS.get().1.load(Relaxed) >= cores()
}

/// Calls `work` for each piece of `0..count`, of `grain` items at most. The calling thread takes
/// part, and is helped by as many cores as other such calls leave free.
pub fn in_parallel(count: u64, grain: u64, work: impl Fn(Range<u64>) + Sync) {
    in_pieces(count, grain, 1, work);
}

/// Like `in_parallel`, where a thread is worth waking only for `per_thread` pieces. Small pieces let
/// the threads end together, though some start late or run slowly.
pub fn in_pieces(count: u64, size: u64, per_thread: u64, work: impl Fn(Range<u64>) + Sync) {
    let size = size.max(1);
    let pieces = count.div_ceil(size);
    let threads = pieces.div_ceil(per_thread);
    let piece = |index: u64| work(index * size..count.min((index + 1) * size));
    if threads <= 1 {
        return (0..pieces).for_each(piece);
    }
    let (pool, busy) = HELPERS.get();
    let start = || {
        let builder = ThreadPoolBuilder::new().num_threads(cores() - 1);
        let builder = builder.thread_name(|_| "gpu_mat_helper".into());
        builder.start_handler(|_| _ = rustix::process::nice(NICENESS)).build()
    };
    let _own = Busy::count(busy);
    let Some(Ok(pool)) = (cores() > 1).then(|| pool.get_or_try_init(start)) else {
        return (0..pieces).for_each(piece);
    };
    // Each thread begins with the same share in every call, which its own cache may still hold.
    let shares = pieces.min(cores() as u64);
    let first = |share: u64| share * pieces / shares;
    let next: Vec<_> = (0..shares).map(|share| AtomicU64::new(first(share))).collect();
    let take_pieces = || {
        let own = pool.current_thread_index().map_or(0, |index| index as u64 + 1);
        for share in (own..own + shares).map(|share| share % shares) {
            while let index = next[share as usize].fetch_add(1, Relaxed)
                && index < first(share + 1)
            {
                piece(index);
            }
        }
    };
    pool.in_place_scope(|scope| {
        for _ in (1..threads).take_while(|_| busy.load(Relaxed) < cores()) {
            let helper = Busy::count(busy);
            scope.spawn(|_| {
                take_pieces();
                drop(helper);
            });
        }
        take_pieces();
    });
}

/// Counts a thread that is at work.
struct Busy(&'static AtomicUsize);

impl Busy {
    fn count(threads: &'static AtomicUsize) -> Self {
        threads.fetch_add(1, Relaxed);
        Self(threads)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// Compiles each function for AVX-512, for AVX2 and for any CPU, and picks one at run time. A loop
/// is vectorised only if its arithmetic wraps, since an overflow check is a branch.
#[macro_export]
macro_rules! vectorised {
    ($($function:item)*) => {$(
        #[multiversion::multiversion(targets(
            "x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx512vbmi+avx2+fma+f16c",
            "x86_64+avx2+fma+f16c",
        ))]
        $function
    )*};
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_item_is_worked_on_once() {
        let small = (0..70).flat_map(|count| [(count, 1, 1), (count, 3, 4)]);
        for (count, size, per_thread) in small.chain([(1, 0, 1), (1000, 7, 4), (1000, 5000, 1)]) {
            let seen: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
            in_pieces(count, size, per_thread, |it| {
                assert!(it.end - it.start <= size.max(1));
                it.for_each(|at| _ = seen[at as usize].fetch_add(1, Relaxed))
            });
            assert!(seen.iter().all(|it| it.load(Relaxed) == 1));
        }
    }
}

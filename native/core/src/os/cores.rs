//! Puts the CPU to full use for large work: all its cores, and its vector instructions.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use once_cell::sync::{Lazy, OnceCell};
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::fork::PerProcess;

/// Helpers give way to the threads of the VM, or of any other program.
const NICENESS: i32 = 5;

/// Their pool, and how many threads are at work in `in_parallel`.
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
    let (next, grain) = (AtomicU64::new(0), grain.max(1));
    let take_pieces = || {
        while let first = next.fetch_add(grain, Relaxed)
            && first < count
        {
            work(first..count.min(first + grain));
        }
    };
    if count <= grain {
        return take_pieces();
    }
    let (pool, busy) = HELPERS.get();
    let start = || {
        let builder = ThreadPoolBuilder::new().num_threads(cores() - 1);
        let builder = builder.thread_name(|_| "gpu_mat_helper".into());
        builder.start_handler(|_| _ = rustix::process::nice(NICENESS)).build()
    };
    let _own = Busy::count(busy);
    let Some(Ok(pool)) = (cores() > 1).then(|| pool.get_or_try_init(start)) else {
        return take_pieces();
    };
    pool.in_place_scope(|scope| {
        for _ in (1..count.div_ceil(grain)).take_while(|_| busy.load(Relaxed) < cores()) {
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
        for (count, grain) in [(0, 1), (1, 0), (1000, 7), (1000, 5000)] {
            let seen: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
            in_parallel(count, grain, |it| {
                it.for_each(|at| _ = seen[at as usize].fetch_add(1, Relaxed))
            });
            assert!(seen.iter().all(|it| it.load(Relaxed) == 1));
        }
    }
}

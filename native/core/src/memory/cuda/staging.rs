//! Transfers between pageable host memory and a GPU, through a bounded set of pinned buffers.
//!
//! A transfer is cut into chunks. Each chunk passes through a stage, which is a pinned buffer
//! with its own stream, and is copied twice: by the CPU and by the GPU. The CPU's copy is the
//! slower, so a large transfer uses several stages on several threads, and the copies overlap.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use super::driver::cu;
use super::gpu::{Gpu, PerGpu};
use super::stream::Stream;
use crate::Result;
use crate::memory::Span;
use crate::memory::host::copy::copy as host_copy;
use crate::os::locks::{Condvar, Mutex};

const CHUNK: u64 = 2 << 20;
const MAX_STAGES: usize = 8;

static POOL: PerGpu<Pool> = PerGpu::new();

/// A pinned buffer of `CHUNK` bytes, and a stream to copy it on. Made on demand and never freed.
struct Stage {
    pinned: u64,
    stream: Stream,
}

#[derive(Default)]
struct Pool {
    /// The idle stages, and how many exist.
    state: Mutex<(Vec<Stage>, usize)>,
    returned: Condvar,
}

/// # Safety
/// See [`crate::memory::Backend::upload`].
pub(super) unsafe fn upload(gpu: &'static Gpu, dst: &Span, src: &Span) -> Result<()> {
    each_chunk(gpu, 0, src.bytes, |stage, first, len| {
        let staged = src.dense_window(stage.pinned, first);
        // SAFETY: the stage is ours and has room for a chunk; the caller vouches for the spans,
        // and the GPU's work ends before we return.
        unsafe {
            host_copy(&staged, src, first, len);
            stage.stream.copy_range(dst, &staged, first, len)?;
        }
        stage.stream.synchronize()
    })
}

/// # Safety
/// See [`crate::memory::Backend::download`].
pub(super) unsafe fn download(
    gpu: &'static Gpu,
    dst: &Span,
    src: &Span,
    first: u64,
    len: u64,
) -> Result<()> {
    each_chunk(gpu, first, len, |stage, first, len| {
        let staged = src.dense_window(stage.pinned, first);
        // SAFETY: as in `upload`.
        unsafe {
            stage.stream.copy_range(&staged, src, first, len)?;
            stage.stream.synchronize()?;
            host_copy(dst, &staged, first, len);
        }
        Ok(())
    })
}

/// Calls `transfer(stage, first, len)` for each chunk of a range, on as many threads as pay off.
fn each_chunk(
    gpu: &'static Gpu,
    first: u64,
    len: u64,
    transfer: impl Fn(&Stage, u64, u64) -> Result<()> + Sync,
) -> Result<()> {
    let next = AtomicU64::new(0);
    let work = || loop {
        let at = next.fetch_add(CHUNK, Ordering::Relaxed);
        if at >= len {
            return Ok(());
        }
        let stage = POOL.get(gpu).take(gpu)?;
        let result = transfer(&stage, first + at, CHUNK.min(len - at));
        POOL.get(gpu).give_back(stage);
        result?;
    };
    thread::scope(|scope| {
        // A helper that cannot be started leaves its chunks to the others.
        let helpers: Vec<_> = (1..threads_for(len))
            .filter_map(|_| {
                thread::Builder::new().name("gpu_mat_copy".into()).spawn_scoped(scope, work).ok()
            })
            .collect();
        let results = helpers.into_iter().map(|helper| helper.join().expect("a transfer panicked"));
        work().and(results.collect())
    })
}

fn threads_for(len: u64) -> usize {
    static HALF_THE_CORES: once_cell::sync::Lazy<usize> = once_cell::sync::Lazy::new(|| {
        thread::available_parallelism().map_or(1, |cores| cores.get() / 2)
    });
    ((len / CHUNK) as usize).min(MAX_STAGES).min((*HALF_THE_CORES).max(2))
}

impl Pool {
    /// An idle stage, or else a new one. At the limit, this waits for one to be given back.
    fn take(&self, gpu: &'static Gpu) -> Result<Stage> {
        let mut state = self.state.lock();
        loop {
            if let Some(stage) = state.0.pop() {
                return Ok(stage);
            }
            if state.1 < MAX_STAGES {
                let stream = Stream::new(gpu)?;
                let mut pinned = std::ptr::null_mut();
                // SAFETY: making the stream bound the context. With unified addressing, the GPU
                // reaches this memory at the same address.
                unsafe { cu!(cuMemHostAlloc(&mut pinned, CHUNK as usize, 0))? };
                state.1 += 1;
                return Ok(Stage { pinned: pinned as u64, stream });
            }
            self.returned.wait(&mut state);
        }
    }

    fn give_back(&self, stage: Stage) {
        self.state.lock().0.push(stage);
        self.returned.notify_one();
    }
}

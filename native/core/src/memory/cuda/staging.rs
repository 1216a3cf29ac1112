//! Transfers between pageable host memory and a GPU, through a bounded set of pinned buffers.
//!
//! A transfer is cut into chunks. Each chunk takes a lane, which is a pinned buffer and a stream,
//! and is copied twice: by the CPU and by the GPU. The CPU's copy is the slower, so a large
//! transfer runs several lanes on several threads, and the two kinds of copy overlap.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use super::Gpu;
use super::driver::cu;
use super::stream::Stream;
use crate::Result;
use crate::memory::Span;
use crate::memory::host::copy::copy as host_copy;
use crate::os::locks::{Condvar, Mutex};

const CHUNK: u64 = 2 << 20;
const MAX_LANES: usize = 8;

/// Made on demand and never freed.
struct Lane {
    pinned: u64,
    stream: Stream,
}

#[derive(Default)]
pub(super) struct Lanes {
    /// The idle lanes, and how many exist.
    state: Mutex<(Vec<Lane>, usize)>,
    returned: Condvar,
}

/// # Safety
/// See [`crate::memory::Backend::upload`].
pub(super) unsafe fn upload(gpu: &'static Gpu, dst: &Span, src: &Span) -> Result<()> {
    each_chunk(gpu, 0, src.bytes, |lane, first, len| {
        let staged = src.dense_window(lane.pinned, first);
        // SAFETY: the lane is ours and has room for a chunk; the caller vouches for the spans,
        // and the GPU's work ends before we return.
        unsafe {
            host_copy(&staged, src, first, len);
            lane.stream.copy_range(dst, &staged, first, len)?;
        }
        lane.stream.synchronize()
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
    each_chunk(gpu, first, len, |lane, first, len| {
        let staged = src.dense_window(lane.pinned, first);
        // SAFETY: as in `upload`.
        unsafe {
            lane.stream.copy_range(&staged, src, first, len)?;
            lane.stream.synchronize()?;
            host_copy(dst, &staged, first, len);
        }
        Ok(())
    })
}

fn each_chunk(
    gpu: &'static Gpu,
    first: u64,
    len: u64,
    transfer: impl Fn(&Lane, u64, u64) -> Result<()> + Sync,
) -> Result<()> {
    let next = AtomicU64::new(0);
    let work = || loop {
        let at = next.fetch_add(CHUNK, Ordering::Relaxed);
        if at >= len {
            return Ok(());
        }
        let lane = gpu.lanes.take(gpu)?;
        let result = transfer(&lane, first + at, CHUNK.min(len - at));
        gpu.lanes.give_back(lane);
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
    ((len / CHUNK) as usize).min(MAX_LANES).min((*HALF_THE_CORES).max(2))
}

impl Lanes {
    fn take(&self, gpu: &'static Gpu) -> Result<Lane> {
        let mut state = self.state.lock();
        loop {
            if let Some(lane) = state.0.pop() {
                return Ok(lane);
            }
            if state.1 < MAX_LANES {
                let stream = Stream::new(gpu)?;
                let mut pinned = std::ptr::null_mut();
                // SAFETY: making the stream bound the context. With unified addressing, the GPU
                // reaches this memory at the same address.
                unsafe { cu!(cuMemHostAlloc(&mut pinned, CHUNK as usize, 0))? };
                state.1 += 1;
                return Ok(Lane { pinned: pinned as u64, stream });
            }
            self.returned.wait(&mut state);
        }
    }

    fn give_back(&self, lane: Lane) {
        self.state.lock().0.push(lane);
        self.returned.notify_one();
    }
}

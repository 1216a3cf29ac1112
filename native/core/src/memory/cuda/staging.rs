//! Transfers between pageable host memory and a GPU, through a bounded set of pinned buffers.
//!
//! A transfer is cut into chunks. Each chunk passes through a stage, which is a pinned buffer
//! with its own stream, and is copied twice: by the CPU and by the GPU. A stage has room for two
//! chunks, so that the CPU copies one while the GPU copies the other. The CPU's copy is the slower,
//! so a large transfer also uses several stages, on several threads.

use super::gpu::{Gpu, PerGpu};
use super::pinned::Pinned;
use super::stream::Stream;
use crate::Result;
use crate::memory::Span;
use crate::memory::chunks::{self, CHUNK, Chunks, Source};
use crate::memory::host::copy::copy_range as host_copy;
use crate::os::locks::{Condvar, Mutex};

const MAX_THREADS: usize = 12;
/// More than one transfer uses, so that a small one need not wait for a large one.
const MAX_STAGES: usize = 16;
/// The most chunks that a thread moves before it gives its stage back.
const RUN: usize = 16;

static POOL: PerGpu<Pool> = PerGpu::new();
/// The stages that files are read into. They are apart, so that a slow disk delays no upload.
static READING: PerGpu<Pool> = PerGpu::new();

/// A pinned buffer, and a stream to copy it on. Made on demand and never freed.
struct Stage {
    /// The address of `_memory`.
    pinned: u64,
    _memory: Pinned,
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
    in_runs(gpu, 0, src.bytes, |stage, chunks| {
        for (turn, (first, len)) in chunks.enumerate() {
            let staged = src.dense_window(stage.half(turn), first);
            // SAFETY: the stage is ours, and the GPU has finished with this half: the turn before
            // waited for that. The caller vouches for the spans, and `in_runs` for the last wait.
            unsafe {
                host_copy(&staged, src, first, len);
                if turn > 0 {
                    stage.stream.synchronize()?;
                }
                stage.stream.copy_range(dst, &staged, first, len)?;
            }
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
    in_runs(gpu, first, len, |stage, chunks| {
        let mut fetch = |turn| {
            let Some((first, len)) = chunks.next() else { return Ok(None) };
            let staged = src.dense_window(stage.half(turn), first);
            // SAFETY: the stage is ours, and this half has been emptied. The caller vouches for `src`.
            let queued = unsafe { stage.stream.copy_range(&staged, src, first, len) };
            queued.map(|()| Some((turn, staged, first, len)))
        };
        let mut next = fetch(0)?;
        while let Some((turn, staged, first, len)) = next {
            stage.stream.synchronize()?;
            next = fetch(turn + 1)?;
            // SAFETY: the GPU has filled this half and now fills the other. The caller vouches for `dst`.
            unsafe { host_copy(dst, &staged, first, len) };
        }
        Ok(())
    })
}

/// # Safety
/// See [`crate::memory::Backend::read_in`].
pub(super) unsafe fn read_in(
    gpu: &'static Gpu,
    dst: &Span,
    first: u64,
    len: u64,
    source: Source<'_>,
) -> Result<()> {
    chunks::each(first, len, chunks::readers(), |first, len| {
        READING.get(gpu).with_stage(gpu, (chunks::MAX_READERS, CHUNK), |stage| {
            // SAFETY: the stage is ours and has room for a chunk. It was zeroed when it was made, so
            // its bytes are initialised. The caller vouches for `dst`.
            unsafe {
                source(
                    first,
                    std::slice::from_raw_parts_mut(stage.pinned as *mut u8, len as usize),
                )?;
                stage.stream.copy_range(dst, &dst.dense_window(stage.pinned, first), first, len)?;
            }
            stage.stream.synchronize()
        })
    })
}

/// Calls `transfer` with a stage and a run of chunks until a range is done, on as many threads as pay
/// off. `transfer` must leave no work on the stage's stream, unless it fails.
fn in_runs(
    gpu: &'static Gpu,
    first: u64,
    len: u64,
    transfer: impl Fn(&Stage, Chunks<'_>) -> Result<()> + Sync,
) -> Result<()> {
    chunks::deal(first, len, (crate::cores() * 3 / 4).clamp(2, MAX_THREADS), |chunks| {
        while let Some(chunk) = chunks.next() {
            let mut run = std::iter::once(chunk).chain(&mut *chunks).take(RUN);
            POOL.get(gpu).with_stage(gpu, (MAX_STAGES, 2 * CHUNK), |stage| {
                transfer(stage, &mut run).inspect_err(|_| _ = stage.stream.synchronize())
            })?;
        }
        Ok(())
    })
}

impl Stage {
    fn half(&self, turn: usize) -> u64 {
        self.pinned + turn as u64 % 2 * CHUNK
    }
}

impl Pool {
    fn with_stage(
        &self,
        gpu: &'static Gpu,
        sizes: (usize, u64),
        work: impl FnOnce(&Stage) -> Result<()>,
    ) -> Result<()> {
        let stage = self.take(gpu, sizes)?;
        let result = work(&stage);
        self.give_back(stage);
        result
    }

    /// An idle stage, or else a new one of `bytes`. At the limit, this waits for one to be given back.
    fn take(&self, gpu: &'static Gpu, (limit, bytes): (usize, u64)) -> Result<Stage> {
        let mut state = self.state.lock();
        loop {
            if let Some(stage) = state.0.pop() {
                return Ok(stage);
            }
            if state.1 < limit {
                let (stream, mut memory) =
                    (Stream::new(gpu)?, Pinned::new(gpu.device(), bytes as usize)?);
                state.1 += 1;
                return Ok(Stage { pinned: memory.as_mut_ptr() as u64, _memory: memory, stream });
            }
            self.returned.wait(&mut state);
        }
    }

    fn give_back(&self, stage: Stage) {
        self.state.lock().0.push(stage);
        self.returned.notify_one();
    }
}

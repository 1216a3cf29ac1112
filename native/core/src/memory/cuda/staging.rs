//! Transfers between pageable host memory and a GPU, through a bounded set of pinned buffers.
//!
//! A transfer is cut into chunks. Each chunk passes through a stage, which is a pinned buffer
//! with its own stream, and is copied twice: by the CPU and by the GPU. The CPU's copy is the
//! slower, so a large transfer uses several stages on several threads, and the copies overlap.

use super::driver::cu;
use super::gpu::{Gpu, PerGpu};
use super::stream::Stream;
use crate::Result;
use crate::memory::Span;
use crate::memory::chunks::{self, CHUNK, Source};
use crate::memory::host::copy::copy as host_copy;
use crate::os::locks::{Condvar, Mutex};

const MAX_STAGES: usize = 8;

static POOL: PerGpu<Pool> = PerGpu::new();
/// The stages that files are read into. They are apart, so that a slow disk delays no upload.
static READING: PerGpu<Pool> = PerGpu::new();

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
        READING.get(gpu).with_stage(gpu, chunks::MAX_READERS, |stage| {
            // SAFETY: as in `upload`. A stage is zeroed when it is made, so its bytes are initialised.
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

/// Calls `transfer(stage, first, len)` for each chunk of a range, on as many threads as pay off.
fn each_chunk(
    gpu: &'static Gpu,
    first: u64,
    len: u64,
    transfer: impl Fn(&Stage, u64, u64) -> Result<()> + Sync,
) -> Result<()> {
    chunks::each(first, len, (chunks::cores() / 2).clamp(2, MAX_STAGES), |first, len| {
        POOL.get(gpu).with_stage(gpu, MAX_STAGES, |stage| transfer(stage, first, len))
    })
}

impl Pool {
    fn with_stage(
        &self,
        gpu: &'static Gpu,
        limit: usize,
        work: impl FnOnce(&Stage) -> Result<()>,
    ) -> Result<()> {
        let stage = self.take(gpu, limit)?;
        let result = work(&stage);
        self.give_back(stage);
        result
    }

    /// An idle stage, or else a new one. At the limit, this waits for one to be given back.
    fn take(&self, gpu: &'static Gpu, limit: usize) -> Result<Stage> {
        let mut state = self.state.lock();
        loop {
            if let Some(stage) = state.0.pop() {
                return Ok(stage);
            }
            if state.1 < limit {
                let stream = Stream::new(gpu)?;
                let mut pinned = std::ptr::null_mut();
                // SAFETY: making the stream bound the context. With unified addressing, the GPU
                // reaches this memory at the same address.
                unsafe {
                    cu!(cuMemHostAlloc(&mut pinned, CHUNK as usize, 0))?;
                    pinned.cast::<u8>().write_bytes(0, CHUNK as usize);
                }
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

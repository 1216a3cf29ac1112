//! The GPU's queue: a CUDA stream that keeps its work's memory alive until that work is done.
//!
//! Each fence is stored with whatever keeps that memory alive. While a stream has such fences, one
//! thread of the `WAITERS` pool waits for them in order and drops what was stored with each.

use std::collections::VecDeque;
use std::sync::Arc;

use cudarc::driver::sys;

use super::driver::cu;
use super::event::Event;
use super::gpu::{Gpu, gpu, gpus};
use super::kernels;
use super::raw_stream::RawStream;
use crate::memory::fence::{Fence, Position};
use crate::memory::span::Plan;
use crate::memory::{Device, Queue, Span, host::system};
use crate::os::locks::Mutex;
use crate::os::threads::{REAPER, WAITERS};
use crate::{Reason, Result, unique_id};

/// The driver's names for the default streams.
pub(super) const LEGACY: u64 = 1;
const PER_THREAD: u64 = 2;

pub(crate) struct Stream {
    gpu: &'static Gpu,
    raw: usize,
    /// False for another library's stream, which we must not destroy.
    owned: bool,
    id: u64,
    pending: Mutex<Pending>,
}

#[derive(Default)]
struct Pending {
    /// How many fences the stream has had.
    recorded: u64,
    /// The fences that the waiting thread has yet to take, each with what its work needs alive.
    work: VecDeque<(Fence, Box<dyn Send>)>,
    /// Whether a thread is running `retire`.
    has_waiter: bool,
}

impl Stream {
    /// A new stream that runs independently of the legacy default stream.
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        gpu.bind()?;
        let mut raw = std::ptr::null_mut();
        // SAFETY: a context is current, and the pointer is to a local.
        unsafe {
            cu!(cuStreamCreate(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?
        };
        Ok(Self::wrap(gpu, raw as usize, true))
    }

    /// Wraps another library's stream, after checking it as far as that is possible.
    ///
    /// # Safety
    /// See [`crate::Stream::borrow`].
    pub unsafe fn borrow(address: u64, ordinal: Option<u32>) -> Result<Self> {
        let (gpus, first) = (gpus()?, gpu(ordinal.unwrap_or(0))?);
        let invalid = |why: &str| Reason::InvalidPointer.because(format!("{address:#x} is {why}"));
        match address {
            0 | LEGACY => return Ok(Self::wrap(first, address as usize, false)),
            PER_THREAD => {
                return Err(invalid("the per-thread stream, which our threads cannot reach"));
            }
            _ => {}
        }
        // The driver would crash on an address that is not mapped, so check that first.
        if !address.is_multiple_of(8) || !system::is_writable(address) {
            return Err(invalid("not a CUDA stream"));
        }
        first.bind()?;
        let (mut context, mut raw) = (std::ptr::null_mut(), 0);
        // SAFETY: the caller vouches for the stream, and the other pointers are to locals.
        unsafe {
            cu!(cuStreamGetCtx(address as sys::CUstream, &mut context))
                .map_err(|_| invalid("not a CUDA stream"))?;
            cu!(cuCtxSetCurrent(context)).and_then(|()| cu!(cuCtxGetDevice(&mut raw)))?;
        }
        let gpu = gpus.iter().find(|gpu| gpu.raw == raw).unwrap_or(first);
        gpu.bind()?;
        if gpu.context.get() != Some(&(context as usize))
            || ordinal.is_some_and(|it| it != gpu.ordinal)
        {
            let why = format!("the stream is not in the primary context of {}", first.device());
            return Err(Reason::WrongDevice.because(why));
        }
        Ok(Self::wrap(gpu, address as usize, false))
    }

    pub(super) fn wrap(gpu: &'static Gpu, raw: usize, owned: bool) -> Self {
        Self { gpu, raw, owned, id: unique_id(), pending: Mutex::default() }
    }

    pub fn device(&self) -> Device {
        self.gpu.device()
    }

    pub fn address(&self) -> u64 {
        self.raw as u64
    }

    /// The `CUstream`. This also makes its context current, as any use of it needs.
    pub fn raw(&self) -> Result<sys::CUstream> {
        self.gpu.bind().map(|()| self.raw as sys::CUstream)
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        unsafe { cu!(cuStreamSynchronize(self.raw()?)) }
    }

    /// Copies bytes `first..first + len`, counted in row-major order. Either span may be in
    /// pinned host memory.
    ///
    /// # Safety
    /// The spans have one shape and stay valid at those positions until the work is done.
    pub unsafe fn copy_range(&self, dst: &Span, src: &Span, first: u64, len: u64) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let (stream, plan) = (self.raw()?, Plan::new(dst, src));
        // SAFETY: either way, only the range that the caller vouches for is touched.
        unsafe {
            if plan.axes.is_empty() {
                let (dst, src) = (plan.dst.wrapping_add(first), plan.src.wrapping_add(first));
                cu!(cuMemcpyAsync(dst, src, len as usize, stream))
            } else {
                kernels::copy(self.gpu, stream, &plan, first, len)
            }
        }
    }

    /// Waits for each fence in turn and lets go of what it held, until none is left.
    fn retire(&self) {
        loop {
            let mut pending = self.pending.lock();
            let Some((fence, held)) = pending.work.pop_front() else {
                return pending.has_waiter = false;
            };
            drop(pending);
            // A failed wait means that the context is dead, and nothing runs any more. The
            // fence stays undone, so whoever needs the result gets the error.
            let _ = fence.wait();
            drop(held);
        }
    }
}

impl Queue for Stream {
    fn cuda_stream(&self) -> Result<Option<RawStream<'_>>> {
        // SAFETY: the result borrows `self`, which keeps the stream, and `raw` binds the context.
        self.raw().map(|raw| Some(unsafe { RawStream::new(raw) }))
    }

    fn after(&self, fence: &Fence) -> Result<()> {
        if fence.queue() == self.id {
            return Ok(());
        }
        let Some(event) = fence.signal::<Event>() else { return fence.wait() };
        // SAFETY: the stream and the event are alive, and the driver captures the event's state now.
        unsafe { cu!(cuStreamWaitEvent(self.raw()?, event.raw(), 0)) }
    }

    unsafe fn copy(&self, dst: &Span, src: &Span) -> Result<()> {
        // SAFETY: the caller vouches for the whole of both spans.
        unsafe { self.copy_range(dst, src, 0, src.bytes) }
    }

    unsafe fn fill(&self, dst: &Span, element: &[u8]) -> Result<()> {
        if dst.bytes == 0 {
            return Ok(());
        }
        let (stream, plan) = (self.raw()?, Plan::new(dst, dst));
        // SAFETY: either way, only the span that the caller vouches for is touched.
        unsafe {
            if plan.axes.is_empty() && element.iter().all(|&byte| byte == element[0]) {
                cu!(cuMemsetD8Async(plan.dst, element[0], plan.run as usize, stream))
            } else {
                kernels::fill(self.gpu, stream, &plan, dst.bytes, element)
            }
        }
    }

    fn fence(self: Arc<Self>, held: Box<dyn Send>) -> Result<Option<Fence>> {
        let stream = self.raw()?;
        let mut pending = self.pending.lock();
        pending.recorded += 1;
        // SAFETY: the stream is alive and its context current.
        let recorded = unsafe { Event::record(self.gpu, stream) };
        // A failure drops `held` at once, so the work that uses it must be finished first.
        let event = recorded.inspect_err(|_| _ = self.synchronize())?;
        let fence = Fence::new(Position { queue: self.id, sequence: pending.recorded }, event);
        pending.work.push_back((fence.clone(), held));
        if !std::mem::replace(&mut pending.has_waiter, true) {
            let this = self.clone();
            WAITERS.run(move || this.retire());
        }
        Ok(Some(fence))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if !self.owned {
            return;
        }
        let (gpu, raw) = (self.gpu, self.raw);
        REAPER.run(move || {
            // SAFETY: the stream is ours and has no other user. Queued work still completes.
            let _ =
                gpu.bind().and_then(|()| unsafe { cu!(cuStreamDestroy_v2(raw as sys::CUstream)) });
        });
    }
}

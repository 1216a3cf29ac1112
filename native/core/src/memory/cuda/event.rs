//! Points in a stream that can be waited for, and asked about without calling the driver.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUevent_flags as Flags, CUresult};

use super::Gpu;
use super::driver::{check, cu};
use crate::Result;
use crate::os::locks::Mutex;

/// Most work ends sooner than a sleeping thread could be woken, so a wait polls this long first.
const SPIN: Duration = Duration::from_micros(500);

/// Events to use again. A fence may be dropped on any thread, so it must not destroy its own.
#[derive(Default)]
pub(super) struct Events(Mutex<Vec<usize>>);

/// The end of some queued work.
#[derive(Clone)]
pub(crate) struct Fence(Arc<Inner>);

struct Inner {
    gpu: &'static Gpu,
    event: usize,
    /// Which stream, and how far along it.
    position: (u64, u64),
    done: AtomicBool,
}

impl Fence {
    /// # Safety
    /// `stream` is a live stream of `gpu`, whose context is current.
    pub(super) unsafe fn record(
        gpu: &'static Gpu,
        stream: sys::CUstream,
        position: (u64, u64),
    ) -> Result<Self> {
        let spare = gpu.events.0.lock().pop();
        let mut event = spare.unwrap_or(0) as sys::CUevent;
        if spare.is_none() {
            let flags =
                Flags::CU_EVENT_DISABLE_TIMING as u32 | Flags::CU_EVENT_BLOCKING_SYNC as u32;
            // SAFETY: the pointer is to a local.
            unsafe { cu!(cuEventCreate(&mut event, flags))? };
        }
        let inner = Inner { gpu, event: event as usize, position, done: AtomicBool::new(false) };
        // SAFETY: events are never destroyed, and the caller vouches for the stream.
        unsafe { cu!(cuEventRecord(event, stream))? };
        Ok(Self(Arc::new(inner)))
    }

    /// Whether a wait has seen the work succeed. The stream's own waiter sees to that promptly.
    pub fn is_done(&self) -> bool {
        self.0.done.load(Ordering::Acquire)
    }

    /// Whether this fence's passing implies the other's.
    pub fn implies(&self, other: &Self) -> bool {
        self.stream() == other.stream() && self.0.position >= other.0.position
    }

    pub fn wait(&self) -> Result<()> {
        if self.is_done() {
            return Ok(());
        }
        self.0.gpu.bind()?;
        let start = Instant::now();
        // SAFETY: events are never destroyed, and this one is ours until `self` is dropped.
        unsafe {
            let mut status = sys::cuEventQuery(self.event());
            while status == CUresult::CUDA_ERROR_NOT_READY && start.elapsed() < SPIN {
                std::thread::yield_now();
                status = sys::cuEventQuery(self.event());
            }
            if status == CUresult::CUDA_ERROR_NOT_READY {
                status = sys::cuEventSynchronize(self.event());
            }
            check("waiting for the GPU", status)?;
        }
        self.0.done.store(true, Ordering::Release);
        Ok(())
    }

    pub(super) fn stream(&self) -> u64 {
        self.0.position.0
    }

    pub(super) fn event(&self) -> sys::CUevent {
        self.0.event as sys::CUevent
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.gpu.events.0.lock().push(self.event);
    }
}

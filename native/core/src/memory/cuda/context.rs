//! Prepares a thread for our calls to the driver, and leaves a caller's thread as it was.
//!
//! The CUDA runtime takes a thread's context for its current device, so binding ours would move
//! other libraries to another GPU. And unless a thread's capture mode is relaxed, an allocation or a
//! wait there breaks a graph capture on any other thread.

use std::cell::Cell;

use cudarc::driver::sys::{self, CUstreamCaptureMode as Mode};

use super::library::status;

#[derive(Clone, Copy)]
enum Saved {
    /// The thread is outside `keeping_context`, and has not been prepared.
    NotWanted,
    /// It is outside, and has been prepared for good.
    Prepared,
    /// It is inside, and has not been changed.
    NotYet,
    State(sys::CUcontext, Mode),
}

thread_local!(static SAVED: Cell<Saved> = const { Cell::new(Saved::NotWanted) });

/// Runs `calls`, then restores the thread's CUDA context and capture mode. Use it on threads that
/// belong to the application. It never calls the driver if `calls` uses no GPU.
pub fn keeping_context<R>(calls: impl FnOnce() -> R) -> R {
    let outer = SAVED.replace(Saved::NotYet);
    let result = calls();
    if let Saved::State(context, mut mode) = SAVED.replace(outer) {
        // SAFETY: this was the thread's context, or null, when `calls` began. The pointer is to a local.
        unsafe {
            status!(cuCtxSetCurrent(context));
            status!(cuThreadExchangeStreamCaptureMode(&mut mode));
        }
    }
    result
}

/// Must come before the thread's context is changed. The driver must be initialised.
pub(super) fn prepare() {
    let (mut context, mut mode) = (std::ptr::null_mut(), Mode::CU_STREAM_CAPTURE_MODE_RELAXED);
    let saved @ (Saved::NotWanted | Saved::NotYet) = SAVED.get() else { return };
    // SAFETY: the pointers are to locals.
    unsafe {
        status!(cuCtxGetCurrent(&mut context));
        status!(cuThreadExchangeStreamCaptureMode(&mut mode));
    }
    SAVED.set(if let Saved::NotYet = saved {
        Saved::State(context, mode)
    } else {
        Saved::Prepared
    });
}

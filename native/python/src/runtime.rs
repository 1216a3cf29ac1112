//! How a call into the core waits, and how it fails.

use std::time::{Duration, Instant};

use gpu_mat_core::{Device, Promise, Reason, Result, Shortage, Stream, Wait, keeping_context};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::process::node;

pyo3::import_exception!(gpu_mat._error, Error);

/// How often a wait for another process looks for Ctrl-C.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

/// Turns the core's errors into exceptions.
pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| {
            if error.reason == Reason::Argument {
                return PyValueError::new_err(error.message);
            }
            Error::new_err((error.reason.public().name(), error.message, error.cuda_code))
        })
    }
}

/// Runs a job without the GIL.
pub fn blocking<T: Send>(py: Python<'_>, job: impl FnOnce() -> T + Send) -> T {
    py.detach(|| keeping_context(job))
}

/// Keeps the GIL if the job needs no wait: getting it back can take milliseconds.
pub fn soon<T: Send>(py: Python<'_>, job: impl Fn(Wait) -> Result<T> + Sync) -> Result<T> {
    match job(Wait::No) {
        Err(error) if error.reason == Reason::WouldBlock => blocking(py, || job(Wait::Yes)),
        result => result,
    }
}

/// Waits for a promise without the GIL. Ctrl-C abandons it, and is the outer error.
pub fn resolve<T: Send + 'static>(py: Python<'_>, promise: Promise<T>) -> PyResult<Result<T>> {
    let mut outcome = promise.now();
    loop {
        match outcome {
            Ok(result) => return Ok(result),
            Err(promise) => {
                py.check_signals()?;
                outcome = py.detach(|| promise.wait_until(Some(Instant::now() + SIGNAL_CHECK)));
            }
        }
    }
}

/// The time `timeout_ms` from now; `None` stands for never.
pub fn deadline(timeout_ms: Option<u64>) -> Option<Instant> {
    Instant::now().checked_add(Duration::from_millis(timeout_ms?))
}

/// For a call that allocates. If memory is short, it is tried again as the core's policy says.
pub fn with_room<T>(py: Python<'_>, call: impl Fn() -> Result<T>) -> PyResult<T> {
    with_room_until(py, None, || Ok(call()))
}

/// Like `with_room`, for a call that has a deadline and can be interrupted.
pub fn with_room_until<T>(
    py: Python<'_>,
    deadline: Option<Instant>,
    call: impl Fn() -> PyResult<Result<T>>,
) -> PyResult<T> {
    let (mut round, mut since) = (0, None);
    loop {
        match call()? {
            Err(error) if error.reason.is_shortage() => {
                let (node, elapsed) = (node()?, since.get_or_insert_with(Instant::now).elapsed());
                // Round 0 is often enough, and a collection can take a tenth of a second.
                if round == 1 {
                    collect_garbage(py)?;
                }
                let of_descriptors = error.reason == Reason::Descriptors;
                let shortage = Shortage { of_descriptors, round, elapsed, deadline };
                let again = blocking(py, || node.relieve(shortage));
                if !resolve(py, again)?.or_raise()? {
                    return Err(error).or_raise();
                }
                round += 1;
            }
            result => return result.or_raise(),
        }
    }
}

pub fn collect_garbage(py: Python<'_>) -> PyResult<()> {
    py.import("gc")?.call_method0("collect").map(drop)
}

/// The stream at an address. Host memory has none.
pub fn stream(py: Python<'_>, address: Option<u64>, device: Device) -> PyResult<Option<Stream>> {
    let Some(address) = address.filter(|_| device != Device::Host) else { return Ok(None) };
    // SAFETY: the docs of `stream` ask for a live stream, and ours ends with the call.
    blocking(py, || unsafe { Stream::borrow(address, Some(device)) }).map(Some).or_raise()
}

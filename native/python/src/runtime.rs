//! Connects the core to the interpreter: starts this process's node, releases the GIL around
//! waits, retries when memory is short, and turns the core's errors into exceptions.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use gpu_mat_core::{
    Device, Lane, Limits, Node, PerProcess, Promise, Reason, Result, Shortage, Site, Stream,
    WORKERS, Wait, keeping_context,
};
use once_cell::sync::OnceCell;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::lane;

pyo3::import_exception!(gpu_mat._error, Error);

/// How often a wait for another process looks for Ctrl-C.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);
/// How long such a wait polls before it sleeps.
const POLLING: Duration = Duration::from_micros(200);

static NODE: PerProcess<OnceCell<&'static Node>> = PerProcess::new();
static EXITING: PerProcess<AtomicBool> = PerProcess::new();

/// This process's node. It starts at first use, and a forked child starts one of its own.
pub fn node() -> PyResult<&'static Node> {
    let start = || {
        Node::start(Limits::default()).inspect(|node| {
            node.on_collect(|collected| {
                WORKERS.run(move || {
                    if !is_exiting() {
                        Python::try_attach(|py| _ = collect_garbage(py));
                    }
                    drop(collected);
                });
            });
        })
    };
    NODE.get().get_or_try_init(start).copied().or_raise()
}

/// The node, if anything has used it.
pub fn started() -> Option<&'static Node> {
    NODE.get().get().copied()
}

pub fn is_exiting() -> bool {
    EXITING.get().load(SeqCst)
}

/// Records that the interpreter is exiting, and gives the node if one was ever started.
pub fn begin_exit() -> Option<&'static Node> {
    EXITING.get().store(true, SeqCst);
    started()
}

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
            let error = crate::read_only::explained(error);
            Error::new_err((error.reason.public().name(), error.message, error.cuda_code))
        })
    }
}

/// Runs a job without the GIL.
pub fn blocking<T: Send>(py: Python<'_>, job: impl FnOnce() -> T + Send) -> T {
    let lane = lane::current(py);
    py.detach(|| Lane::run(lane, || keeping_context(job)))
}

/// Runs a job, and releases the GIL only if the job has to wait. Getting the GIL back can take
/// milliseconds.
pub fn soon<T: Send>(py: Python<'_>, job: impl Fn(Wait) -> Result<T> + Sync) -> Result<T> {
    match Lane::run(lane::current(py), || job(Wait::No)) {
        Err(error) if error.reason == Reason::WouldBlock => blocking(py, || job(Wait::Yes)),
        result => result,
    }
}

/// Waits for a promise without the GIL. Ctrl-C abandons the promise and gives the outer error;
/// the inner result is the promise's own.
pub fn resolve<T: Send + 'static>(py: Python<'_>, promise: Promise<T>) -> PyResult<Result<T>> {
    let mut outcome = promise.now();
    if let Err(promise) = outcome {
        let node = node()?;
        outcome = py.detach(|| poll(node, promise));
    }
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

/// Waits for a value until the deadline, and gives `None` if it has not come. `attempt` waits until
/// the time that it is given, without the GIL; its first call is given none, and keeps the GIL.
pub fn wait_for<T: Send>(
    py: Python<'_>,
    deadline: Option<Instant>,
    mut attempt: impl FnMut(Option<Instant>) -> Result<Option<T>> + Send,
) -> PyResult<Option<T>> {
    let mut value = attempt(None).or_raise()?;
    while value.is_none() && deadline.is_none_or(|deadline| Instant::now() < deadline) {
        py.check_signals()?;
        let next_check = Instant::now() + SIGNAL_CHECK;
        let until = deadline.map_or(next_check, |deadline| deadline.min(next_check));
        value = py.detach(|| attempt(Some(until))).or_raise()?;
    }
    Ok(value)
}

/// Where peers find this process. The name has no `@`, so no BEAM takes it for a node's.
pub fn site(socket_dir: Option<PathBuf>) -> Site {
    Site { name: "python".into(), socket_dir }
}

/// A running owner answers sooner than this thread could fall asleep and be woken again.
fn poll<T: Send + 'static>(
    node: &Node,
    promise: Promise<T>,
) -> std::result::Result<Result<T>, Promise<T>> {
    let end = Instant::now() + POLLING;
    while !promise.is_resolved() && Instant::now() < end {
        std::thread::yield_now();
        node.poll_owners();
    }
    promise.wait_until(Some(Instant::now()))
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
                // Collect garbage only if the first retry failed: it can take a tenth of a second.
                if round == 1 {
                    collect_garbage(py)?;
                }
                let of_descriptors = error.reason == Reason::Descriptors;
                let shortage = Shortage { of_descriptors, round, elapsed, deadline };
                let again = blocking(py, || node.relieve(shortage));
                if !resolve(py, again)?.or_raise()? {
                    // The last block may have come back since the attempt above.
                    let in_time = deadline.is_none_or(|deadline| Instant::now() < deadline);
                    return if in_time { call()? } else { Err(error) }.or_raise();
                }
                round += 1;
            }
            result => return result.or_raise(),
        }
    }
}

fn collect_garbage(py: Python<'_>) -> PyResult<()> {
    py.import("gc")?.call_method0("collect").map(drop)
}

/// The stream at an address. Host memory has none.
pub fn stream(py: Python<'_>, address: Option<u64>, device: Device) -> PyResult<Option<Stream>> {
    let Some(address) = address.filter(|_| device != Device::Host) else { return Ok(None) };
    // SAFETY: the docs of `stream` ask for a live stream, and ours ends with the call.
    blocking(py, || unsafe { Stream::borrow(address, Some(device)) }).map(Some).or_raise()
}

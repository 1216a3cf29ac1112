//! This process's node, and the calls about it as a whole.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use gpu_mat_core::{Limits, Node, PerProcess, WORKERS};
use once_cell::sync::OnceCell;
use pyo3::prelude::*;

use crate::call::{OrRaise, blocking, collect_garbage, deadline, resolve};

static NODE: PerProcess<OnceCell<&'static Node>> = PerProcess::new();
static EXITING: PerProcess<AtomicBool> = PerProcess::new();

/// Starts at first use, and again in a forked child.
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

pub fn is_exiting() -> bool {
    EXITING.get().load(SeqCst)
}

/// For `atexit`. Our threads must not be calling the driver while it is torn down.
#[pyfunction]
pub fn exiting(py: Python<'_>) {
    EXITING.get().store(true, SeqCst);
    if let Some(node) = NODE.get().get() {
        blocking(py, || node.settle());
    }
}

#[pyfunction]
pub fn gpu_count(py: Python<'_>) -> PyResult<u32> {
    blocking(py, gpu_mat_core::gpu_count).or_raise()
}

#[pyfunction]
pub fn set_memory_limit(limit: Option<u64>) -> PyResult<()> {
    node().map(|node| node.set_memory_limit(limit))
}

#[pyfunction]
pub fn stats(py: Python<'_>) -> PyResult<[(&'static str, u64); 8]> {
    let node = node()?;
    Ok(blocking(py, || node.stats()).named())
}

#[pyfunction]
pub fn drain(py: Python<'_>, leases: bool, timeout_ms: Option<u64>) -> PyResult<()> {
    resolve(py, node()?.drain(leases, deadline(timeout_ms), || true))?.or_raise()
}

#[pyfunction]
pub fn trim(py: Python<'_>) -> PyResult<()> {
    let node = node()?;
    resolve(py, blocking(py, || (node.settle(), node.trim()).1))?.or_raise()
}

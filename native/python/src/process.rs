//! The package's functions about the whole process: its counters, its limits, its forks and its exit.

use std::cell::Cell;
use std::os::fd::OwnedFd;

use gpu_mat_core::Node;
use pyo3::prelude::*;

use crate::read_only;
use crate::runtime::{OrRaise, begin_exit, blocking, deadline, node, resolve, started};

/// Runs from `atexit`. Waits for the core's threads, which must not call CUDA while it shuts down.
#[pyfunction]
pub fn exiting(py: Python<'_>) {
    if let Some(node) = begin_exit() {
        blocking(py, || node.settle());
        read_only::explain_at_exit(py);
    }
}

thread_local!(static FORKING: Cell<Option<OwnedFd>> = const { Cell::new(None) });

/// Runs from `os.register_at_fork`, as do the next two.
#[pyfunction]
pub fn before_fork() -> PyResult<()> {
    FORKING.set(started().map_or(Ok(None), Node::keep_for_child).or_raise()?);
    Ok(())
}

#[pyfunction]
pub fn forked_in_parent() {
    FORKING.set(None);
}

#[pyfunction]
pub fn forked_in_child() {
    std::mem::forget(FORKING.take());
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

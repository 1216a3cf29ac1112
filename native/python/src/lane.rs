//! Gives the core the lane of the pool call that is running. `_worker/lanes.py` keeps them.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::runtime::{OrRaise, blocking, node};

static FIND: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

#[pyclass(frozen, module = "gpu_mat")]
pub struct Lane(gpu_mat_core::Lane);

#[pymethods]
impl Lane {
    #[new]
    fn new() -> Self {
        Self(gpu_mat_core::Lane::default())
    }

    fn switch(
        &self,
        py: Python<'_>,
        from: Option<(u32, u64)>,
        to: Option<(u32, u64)>,
    ) -> PyResult<()> {
        // SAFETY: lanes.py passes only the streams of PyTorch's own pool, which are never destroyed.
        blocking(py, || unsafe { self.0.switch(from, to) }).or_raise()
    }

    fn expect_work_on(&self, place: (u32, u64)) {
        self.0.expect_work_on(place);
    }

    fn has_side_work(&self) -> bool {
        self.0.has_side_work()
    }

    fn finish_side_work(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.0.finish_side_work()).or_raise()
    }
}

/// From now on, `find` is asked for the lane.
#[pyfunction]
pub fn find_lanes_with(py: Python<'_>, find: Py<PyAny>) {
    _ = FIND.set(py, find);
}

/// Waits for other libraries' work on a GPU: that of this call, or else all.
#[pyfunction]
pub fn finish_foreign(py: Python<'_>, gpu: u32) -> PyResult<()> {
    let node = node()?;
    blocking(py, || node.synchronize_device(gpu_mat_core::Device::Cuda(gpu))).or_raise()
}

pub fn current(py: Python<'_>) -> Option<gpu_mat_core::Lane> {
    let lane = FIND.get(py)?.bind(py).call0().ok()?;
    Some(lane.cast::<Lane>().ok()?.get().0.clone())
}

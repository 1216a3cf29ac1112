//! A pool call's arguments, which end with the call.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use gpu_mat_core::{Device, Reference, Trace};
use pyo3::prelude::*;

use crate::anchor::Anchor;
use crate::mat::Mat;
use crate::runtime::{OrRaise, blocking, node, resolve, soon};

/// Follows the mats that a call was given. It does not keep them from the script's `release`.
#[pyclass(frozen, module = "gpu_mat")]
pub struct Arguments(Vec<(Reference, Weak<Anchor>, Trace)>);

#[pymethods]
impl Arguments {
    #[new]
    fn new(mats: Vec<Bound<'_, Mat>>) -> PyResult<Self> {
        let follow = |mat: &Bound<'_, Mat>| {
            let anchor = mat.get().anchor()?;
            let reference = anchor.0.reference.clone();
            Ok((reference.clone(), Arc::downgrade(&anchor), reference.trace().or_raise()?))
        };
        mats.iter().map(follow).collect::<PyResult<_>>().map(Self)
    }

    /// Ends the lease of each mat that Python has dropped, once the GPU has finished with it. Returns
    /// whether all have ended. Raises if that work has faulted.
    fn end(&self, py: Python<'_>) -> PyResult<bool> {
        let node = node()?;
        let dropped = self.0.iter().filter(|(_, anchor, _)| anchor.strong_count() == 0);
        let dropped: Vec<_> = dropped.map(|(reference, ..)| reference.clone()).collect();
        // A release would hide a fault, and the next call would get the blame for it.
        for reference in dropped.iter().filter(|it| it.bytes().is_some()) {
            soon(py, |wait| node.synchronize(reference, None, wait)).or_raise()?;
        }
        let released = soon(py, |wait| node.release_all(&dropped, None, wait));
        resolve(py, released.or_raise()?)?.or_raise()?;
        // Views that were dropped on a GPU end on the core's threads.
        let is_ending = |(reference, anchor, trace): &&(Reference, Weak<_>, Trace)| {
            reference.device() != Device::Host && anchor.strong_count() == 0 && !trace.has_ended()
        };
        let devices: BTreeSet<_> =
            self.0.iter().filter(is_ending).map(|it| it.0.device()).collect();
        for device in devices {
            blocking(py, || node.retire_work(device).map(|()| node.settle())).or_raise()?;
        }
        Ok(self.0.iter().all(|(.., trace)| trace.has_ended()))
    }
}

/// Makes a read-only mat writable. It is copied when the script first asks for its memory.
#[pyfunction]
pub fn copy_on_use(mat: &Mat) {
    mat.copy_on_use();
}

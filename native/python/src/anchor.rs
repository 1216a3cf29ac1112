//! Keeps a mat's memory alive. The `Mat` object and each tensor exported from it share one
//! [`Anchor`], so the memory is released when the last of them goes.

use std::sync::Arc;

use gpu_mat_core::{Allocation, Device, Wait};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;

use crate::read_only;
use crate::runtime::{OrRaise, blocking, is_exiting, node, soon, with_room};

/// Releases the mat's reference when dropped. That needs no GIL and never waits, because a DLPack
/// deleter may run on any thread.
pub struct Anchor(pub gpu_mat_core::Mat);

/// A shape and strides in the signed integers that Python's protocols use.
pub struct Axes {
    pub shape: Vec<isize>,
    /// In bytes.
    pub strides: Vec<isize>,
}

impl Anchor {
    /// The first element's address, for another library, once our own work on it is done.
    pub fn address(&self, py: Python<'_>) -> PyResult<u64> {
        let node = node()?;
        read_only::guard(&self.0);
        soon(py, |wait| node.address(&self.0, true, None, wait)).or_raise()
    }

    /// Waits for what tensors that were exported earlier may be writing, on streams we don't know.
    pub fn await_writes(&self, py: Python<'_>) -> PyResult<()> {
        let (node, reference) = (node()?, &self.0.reference);
        match reference.access() {
            gpu_mat_core::Access::Read => Ok(()),
            _ => soon(py, |wait| node.synchronize(reference, None, wait)).or_raise(),
        }
    }

    /// A dense copy that nothing else has.
    pub fn copy(&self, py: Python<'_>, device: Device) -> PyResult<Arc<Self>> {
        let (node, wanted) = (node()?, Allocation::like(&self.0.layout, device).or_raise()?);
        let copy = with_room(py, || blocking(py, || node.clone_into_new(&self.0, &wanted, None)))?;
        Ok(Arc::new(Self(copy)))
    }

    /// The shape and strides to export. An axis of one element never uses its stride, but consumers
    /// check it, so it gets the stride that a dense array would have.
    pub fn axes(&self) -> PyResult<Axes> {
        let layout = &self.0.layout;
        let signed = |value: u64| {
            isize::try_from(value)
                .map_err(|_| PyBufferError::new_err("an axis is over 63 bits long"))
        };
        let mut strides = vec![0; layout.shape().len()];
        let mut next = layout.dtype().size();
        for (axis, &size) in layout.shape().iter().enumerate().rev() {
            let used = size > 1 && layout.bytes() > 0;
            let stride = if used { layout.strides()[axis] } else { next };
            strides[axis] = signed(stride)?;
            next = stride.saturating_mul(size.max(1));
        }
        Ok(Axes {
            shape: layout.shape().iter().map(|&size| signed(size)).collect::<PyResult<_>>()?,
            strides,
        })
    }
}

impl Drop for Anchor {
    fn drop(&mut self) {
        // A release that has to wait is normally finished by the core's threads. They must not call
        // CUDA while the process exits, so then the reference is leaked, and the exit frees it.
        if self.0.reference.release(Wait::No).is_err() && is_exiting() {
            std::mem::forget(self.0.reference.clone());
        }
    }
}

//! What a pool's worker needs beyond messages: arguments that end with their call, and results
//! that the script cannot change afterwards.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use gpu_mat_core::{Access, Device, Memory, Reference, Terms, Trace};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};

use crate::anchor::Anchor;
use crate::mat::Mat;
use crate::message::Draft;
use crate::runtime::{Error, OrRaise, blocking, node, resolve, soon};
use crate::sharing::{Offer, Source};

/// How long a result waits for the owner of a mat in it, before that mat is copied instead.
const PATIENCE_MS: u64 = 100;
const TIMEOUT_MS: u64 = 5_000;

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

/// The message for the value in `slot`, which is taken out so that the caller keeps no part of it.
///
/// A mat goes in place only if nothing here can write to it any more, and it does not keep a much
/// larger buffer alive. The node revokes the handles that nobody opens.
#[pyfunction]
pub fn dumps_result<'py>(
    slot: &Bound<'py, PyList>,
    socket_dir: Option<PathBuf>,
) -> PyResult<Bound<'py, PyBytes>> {
    let (py, opens) = (slot.py(), NonZeroU32::new(1));
    let mut offer = Offer {
        terms: Terms { access: Access::Read, opens, ttl_ms: None, moved: false, tags: Vec::new() },
        // This memory stays readable if the worker dies.
        memory: Memory::Vmm,
        also_copy: is_unfit,
        stream: None,
        timeout_ms: Some(PATIENCE_MS),
    };
    let mut draft = Draft::of(&slot.get_item(0)?, &offer)?;
    slot.del_item(0)?;
    // Each mat gets a reference of its own. That is the sole one, unless the script has kept the mat
    // or a tensor on it.
    let mut anchors = Vec::new();
    for source in &mut draft.sources {
        if let Source::Mat(mat) = source
            && mat.get().anchor()?.0.reference.access() == Access::Write
        {
            anchors.push(mat.get().anchor()?);
            *mat = Bound::new(py, mat.get().duplicate()?)?;
        }
    }
    let dropped: Vec<_> = anchors.into_iter().filter_map(Arc::into_inner).collect();
    if !dropped.is_empty() {
        let (node, references) = (node()?, dropped.iter().map(|it| it.0.reference.clone()));
        let references: Vec<_> = references.collect();
        soon(py, |wait| node.release_all(&references, None, wait).map(drop)).or_raise()?;
    }
    draft.finish(py, &offer, socket_dir.clone()).or_else(|error| {
        if !error.is_instance_of::<Error>(py) {
            return Err(error);
        }
        match &*error.value(py).getattr("reason")?.extract::<String>()? {
            "not_exportable" => offer.memory = Memory::Default,
            "timeout" => offer.also_copy = |mat| is_unfit(mat) || is_anothers(mat),
            _ => {}
        }
        offer.timeout_ms = Some(TIMEOUT_MS);
        draft.finish(py, &offer, socket_dir)
    })
}

fn is_unfit(mat: &gpu_mat_core::Mat) -> bool {
    mat.reference.access() == Access::Write && !mat.reference.is_sole() || mat.keeps_much_more()
}

fn is_anothers(mat: &gpu_mat_core::Mat) -> bool {
    node().is_ok_and(|node| node.has_remote_owner(&mat.reference))
}

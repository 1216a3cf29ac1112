//! A pool call's result, which the script cannot change once it has returned it.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;

use gpu_mat_core::{Access, Allocation, Device, Lane, Memory, Reason, Reference, Stream, Terms};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};

use crate::lane;
use crate::mat::Mat;
use crate::message::{Draft, Outline};
use crate::protocols::{self, Array};
use crate::runtime::{Error, OrRaise, blocking, node, soon, with_room};
use crate::sharing::{Offer, Source};

/// How long a result waits for the owner of a mat in it, before that mat is copied instead.
const PATIENCE_MS: u64 = 100;
const TIMEOUT_MS: u64 = 5_000;

/// The message for the value in `slot`, which is taken out so that the caller keeps no part of it.
/// Inside a lane, a value with arrays on a GPU gives an `Unsent`, without a wait for their work.
///
/// A mat goes in place only if nothing here can write to it any more, and it does not keep a much
/// larger buffer alive. The node revokes the handles that nobody opens.
#[pyfunction]
pub fn dumps_result<'py>(
    slot: &Bound<'py, PyList>,
    socket_dir: Option<PathBuf>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = slot.py();
    let Draft { outline, mut sources, .. } = Draft::of(&slot.get_item(0)?, &offer())?;
    slot.del_item(0)?;
    // Each mat gets a reference of its own. That is the sole one, unless the script has kept the mat
    // or a tensor on it.
    let mut anchors = Vec::new();
    for source in &mut sources {
        if let Source::Mat(mat) = source
            && mat.get().anchor()?.0.reference.access() == Access::Write
        {
            anchors.push(mat.get().anchor()?);
            *mat = Bound::new(py, mat.get().duplicate()?)?;
        }
    }
    let dropped: Vec<_> = anchors.into_iter().filter_map(Arc::into_inner).collect();
    release(py, &dropped.iter().map(|it| it.0.reference.clone()).collect::<Vec<_>>())?;
    let is_on_gpu = |it: &Source<'_>| matches!(it, Source::Array(it) if it.device != Device::Host);
    match sources.iter().any(is_on_gpu).then(|| lane::current(py)).flatten() {
        Some(lane) => {
            let mut unsent = Unsent::default();
            (unsent.outline, unsent.socket_dir) = (outline, socket_dir);
            sources.into_iter().try_for_each(|source| unsent.add(py, source, &lane))?;
            Ok(Bound::new(py, unsent)?.into_any())
        }
        None => finish(py, &outline, &sources, socket_dir).map(Bound::into_any),
    }
}

/// A result whose copies are queued behind the call's own work, and ahead of any later call's.
#[pyclass(frozen, module = "gpu_mat")]
#[derive(Default)]
pub struct Unsent {
    outline: Outline,
    socket_dir: Option<PathBuf>,
    mats: Vec<Py<Mat>>,
    streams: Vec<(u32, Option<Stream>)>,
    /// The arrays that are being copied, and our references to them.
    arrays: Vec<Array>,
    borrowed: Vec<Reference>,
}

// SAFETY: only `arrays` is not, since it must be dropped with the GIL. Nothing reads it, and an
// `Unsent` is always dropped with the GIL.
unsafe impl Send for Unsent {}
// SAFETY: as for `Send`.
unsafe impl Sync for Unsent {}

#[pymethods]
impl Unsent {
    /// Waits for the copies, on any thread.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        let node = node()?;
        self.mats.iter().try_for_each(|mat| {
            let anchor = mat.get().anchor()?;
            soon(py, |wait| node.synchronize(&anchor.0.reference, None, wait)).or_raise()
        })
    }

    fn finish<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let sources: Vec<_> = self.mats.iter().map(|it| Source::Mat(it.bind(py).clone())).collect();
        finish(py, &self.outline, &sources, self.socket_dir.clone())
    }
}

impl Unsent {
    fn add(&mut self, py: Python<'_>, source: Source<'_>, lane: &Lane) -> PyResult<()> {
        let original = match source {
            Source::Mat(mat) if !is_unfit(&mat.get().anchor()?.0) => {
                self.mats.push(mat.unbind());
                return Ok(());
            }
            Source::Mat(mat) => mat.get().anchor()?.0.clone(),
            Source::Array(array) => {
                // SAFETY: `self` keeps the array until `drop` has released the reference.
                let mat = unsafe { array.borrow(py, Memory::Default)? };
                self.arrays.push(array);
                self.borrowed.push(mat.reference.clone());
                mat
            }
        };
        let device = original.reference.device();
        let copy = lasting_copy(py, &original, device, self.stream(py, device, lane)?)?;
        self.mats.push(Py::new(py, Mat::new(copy))?);
        Ok(())
    }

    fn stream(&mut self, py: Python<'_>, device: Device, lane: &Lane) -> PyResult<Option<&Stream>> {
        let Device::Cuda(gpu) = device else { return Ok(None) };
        if self.streams.iter().all(|it| it.0 != gpu) {
            self.streams.push((gpu, blocking(py, || Stream::after(lane, gpu)).or_raise()?));
        }
        Ok(self.streams.iter().find(|it| it.0 == gpu).and_then(|it| it.1.as_ref()))
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        // The arrays are only read, so other work on them need not end before they are let go.
        self.borrowed.iter().for_each(Reference::note_foreign_work_done);
        Python::attach(|py| _ = release(py, &self.borrowed));
    }
}

/// A mat on the worker's GPU that can be a result without another copy. The array is free on return.
#[pyfunction]
pub fn copy_to_gpu(array: &Bound<'_, PyAny>) -> PyResult<Mat> {
    let (py, array) = (array.py(), protocols::import(array, None)?);
    // SAFETY: the mat is only read, and is released below.
    let original = unsafe { array.borrow(py, Memory::Default)? };
    let copy = lasting_copy(py, &original, Device::Cuda(0), None);
    original.reference.note_foreign_work_done();
    release(py, &[original.reference]).and(copy).map(Mat::new)
}

/// A copy in memory that outlives this process, if the device has such memory.
fn lasting_copy(
    py: Python<'_>,
    original: &gpu_mat_core::Mat,
    device: Device,
    stream: Option<&Stream>,
) -> PyResult<gpu_mat_core::Mat> {
    let (node, like) = (node()?, Allocation::like(&original.layout, device).or_raise()?);
    let copy =
        |memory| node.clone_into_new(original, &Allocation { memory, ..like.clone() }, stream);
    with_room(py, || {
        blocking(py, || match copy(Memory::Vmm) {
            Err(error) if error.reason == Reason::NotExportable => copy(Memory::Default),
            copy => copy,
        })
    })
}

fn release(py: Python<'_>, references: &[Reference]) -> PyResult<()> {
    if references.is_empty() {
        return Ok(());
    }
    let node = node()?;
    soon(py, |wait| node.release_all(references, None, wait).map(drop)).or_raise()
}

fn offer() -> Offer {
    let opens = NonZeroU32::new(1);
    Offer {
        terms: Terms { access: Access::Read, opens, ttl_ms: None, moved: false, tags: Vec::new() },
        // This memory stays readable if the worker dies.
        memory: Memory::Vmm,
        also_copy: is_unfit,
        stream: None,
        timeout_ms: Some(PATIENCE_MS),
    }
}

fn finish<'py>(
    py: Python<'py>,
    outline: &Outline,
    sources: &[Source<'py>],
    socket_dir: Option<PathBuf>,
) -> PyResult<Bound<'py, PyBytes>> {
    let mut offer = offer();
    outline.finish(py, sources, &offer, socket_dir.clone()).or_else(|error| {
        if !error.is_instance_of::<Error>(py) {
            return Err(error);
        }
        match &*error.value(py).getattr("reason")?.extract::<String>()? {
            "not_exportable" => offer.memory = Memory::Default,
            "timeout" => offer.also_copy = |mat| is_unfit(mat) || is_anothers(mat),
            _ => {}
        }
        offer.timeout_ms = Some(TIMEOUT_MS);
        outline.finish(py, sources, &offer, socket_dir)
    })
}

fn is_unfit(mat: &gpu_mat_core::Mat) -> bool {
    mat.reference.access() == Access::Write && !mat.reference.is_sole() || mat.keeps_much_more()
}

fn is_anothers(mat: &gpu_mat_core::Mat) -> bool {
    node().is_ok_and(|node| node.has_remote_owner(&mat.reference))
}

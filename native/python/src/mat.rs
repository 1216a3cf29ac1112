//! The class `gpu_mat.Mat`, which other libraries read through the `protocols`, and `empty`.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use dlpark::python::ExportRequest;
use gpu_mat_core::{Access, Allocation, Device, Layout, Memory, Reason, check_host_room};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyMemoryView, PyTuple};
use pyo3::{ffi, intern};

use crate::anchor::Anchor;
use crate::protocols::{buffer, cuda_array, dlpack};
use crate::runtime::{self, OrRaise, blocking, node, soon, with_room};
use crate::{index, read_only, types};

/// An array on a GPU or in shared memory, from `open` or `empty`.
///
/// Give it to `torch.from_dlpack`, or NumPy's, CuPy's or JAX's. The memory lasts until it is
/// released or collected, and every such tensor is gone too.
///
/// Indexing by ints, slices with positive steps, `...` and None gives a view of the same memory.
/// The view is a mat of its own: it keeps the memory, and is released by itself.
#[pyclass(frozen, weakref, module = "gpu_mat")]
pub struct Mat {
    layout: Layout,
    device: Device,
    access: Access,
    /// `None` once released. Locked only under the GIL, so never across a fork.
    anchor: Mutex<Option<Arc<Anchor>>>,
    /// For consumers that keep this object and never say when they are done.
    anchor_for_life: OnceLock<Arc<Anchor>>,
    /// Whether the script may write to it, even if its memory is read-only. See `usable_anchor`.
    copies_on_use: AtomicBool,
}

#[pyfunction]
pub fn empty(
    py: Python<'_>,
    shape: Vec<u64>,
    dtype: &str,
    gpu: Option<u32>,
    vmm: bool,
) -> PyResult<Mat> {
    let dtype = types::find(|it| it.python_name() == dtype, || format!("{dtype:?}"))?;
    let memory = if vmm { Memory::Vmm } else { Memory::Default };
    let layout = Layout::dense(dtype, shape).or_raise()?;
    allocate(py, &layout, gpu.map_or(Device::Host, Device::Cuda), memory).map(Mat::new)
}

pub fn allocate(
    py: Python<'_>,
    like: &Layout,
    device: Device,
    memory: Memory,
) -> PyResult<gpu_mat_core::Mat> {
    let (node, wanted) =
        (node()?, Allocation { memory, ..Allocation::like(like, device).or_raise()? });
    with_room(py, || soon(py, |wait| node.allocate(&wanted, None, wait)))
}

impl Mat {
    pub fn new(mat: gpu_mat_core::Mat) -> Self {
        let anchor = Arc::new(Anchor(mat));
        Self {
            layout: anchor.0.layout.clone(),
            device: anchor.0.reference.device(),
            access: anchor.0.reference.access(),
            anchor: Mutex::new(Some(anchor)),
            anchor_for_life: OnceLock::new(),
            copies_on_use: AtomicBool::new(false),
        }
    }

    pub fn anchor(&self) -> PyResult<Arc<Anchor>> {
        let anchor = self
            .slot()
            .clone()
            .ok_or_else(|| Reason::Released.because("this mat was released or moved"));
        anchor.and_then(|anchor| anchor.0.check().map(|()| anchor)).or_raise()
    }

    pub fn copy_on_use(&self) {
        self.copies_on_use.store(true, Relaxed);
    }

    /// The anchor for whatever may write. After `copy_on_use`, a copy takes a read-only one's place.
    fn usable_anchor(&self, py: Python<'_>) -> PyResult<Arc<Anchor>> {
        let anchor = self.anchor()?;
        if !self.copies_on_use.load(Relaxed) || anchor.0.reference.access() == Access::Write {
            return Ok(anchor);
        }
        let copy = anchor.copy(py, self.device)?;
        // Another thread may have copied or released it meanwhile.
        if let Some(held) = self.slot().as_mut().filter(|held| Arc::ptr_eq(held, &anchor)) {
            *held = copy;
        }
        self.anchor()
    }

    /// Takes the anchor away for a move, so that no tensor can be made meanwhile. Fails if a tensor
    /// made from the mat is alive.
    pub fn give_up(&self) -> PyResult<Arc<Anchor>> {
        let anchor = self.anchor()?;
        // One is in the slot, and one is ours.
        if Arc::strong_count(&anchor) > 2 {
            let why = "a mat cannot be moved while tensors made from it are alive";
            return Err(Reason::Shared.because(why)).or_raise();
        }
        *self.slot() = None;
        Ok(anchor)
    }

    /// Undoes `give_up`, after a move has failed.
    pub fn restore(&self, anchor: Arc<Anchor>) {
        *self.slot() = Some(anchor);
    }

    /// Another mat on the same elements.
    pub fn duplicate(&self) -> PyResult<Self> {
        Self::view(&*self.anchor()?, |layout| Ok(layout.clone()))
    }

    fn view(of: &Anchor, cut: impl FnOnce(&Layout) -> PyResult<Layout>) -> PyResult<Self> {
        let (reference, layout) = (of.0.reference.clone(), cut(&of.0.layout)?);
        let view = gpu_mat_core::Mat { reference, layout };
        let reference = node()?.duplicate(&view).or_raise()?;
        Ok(Self::new(gpu_mat_core::Mat { reference, ..view }))
    }

    fn slot(&self) -> MutexGuard<'_, Option<Arc<Anchor>>> {
        self.anchor.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Mat {
    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.layout.shape())
    }

    /// In bytes.
    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        if self.copies_on_use.load(Relaxed) {
            return PyTuple::new(py, self.usable_anchor(py)?.0.layout.strides());
        }
        PyTuple::new(py, self.layout.strides())
    }

    /// The number of axes.
    #[getter]
    fn ndim(&self) -> usize {
        self.layout.shape().len()
    }

    /// The size of the elements, without any gaps between them.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.layout.bytes()
    }

    /// A name such as "uint8", "float32" or "bfloat16".
    #[getter]
    fn dtype(&self) -> &'static str {
        self.layout.dtype().python_name()
    }

    /// "host" or "cuda:N".
    #[getter]
    fn device(&self) -> String {
        types::device_name(self.device)
    }

    /// "read" or "write".
    #[getter]
    fn access(&self) -> &'static str {
        types::access_name(if self.copies_on_use.load(Relaxed) {
            Access::Write
        } else {
            self.access
        })
    }

    /// A dense copy of the bytes, from any device.
    fn tobytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let (node, anchor, len) = (node()?, self.anchor()?, self.layout.bytes());
        check_host_room(len).or_raise()?;
        // SAFETY: without a source, this makes an object whose bytes only we can reach, and `read` sets
        // them all before it is returned. `PyBytes::new_with` would zero them first.
        unsafe {
            let made = ffi::PyBytes_FromStringAndSize(std::ptr::null(), len as isize);
            let made = Bound::from_owned_ptr_or_err(py, made)?.cast_into_unchecked::<PyBytes>();
            let start = ffi::PyBytes_AsString(made.as_ptr()).cast::<MaybeUninit<u8>>();
            let bytes = std::slice::from_raw_parts_mut(start, len as usize);
            blocking(py, || node.read(&anchor.0, 0, bytes, None)).or_raise().map(|()| made)
        }
    }

    /// Lets go of the memory. It can be repeated, and tensors made from the mat stay valid.
    ///
    /// If none is left, this waits for the GPU work that they queued: on `stream`, the address of
    /// a live CUDA stream, or else on the whole device.
    #[pyo3(signature = (*, stream = None))]
    fn release(&self, py: Python<'_>, stream: Option<u64>) -> PyResult<()> {
        let stream = runtime::stream(py, stream, self.device)?;
        let anchor = self.slot().take();
        // In a forked child the check fails, and the lease is the parent's to release.
        let Some(anchor) =
            anchor.and_then(Arc::into_inner).filter(|anchor| anchor.0.check().is_ok())
        else {
            return Ok(());
        };
        let node = node()?;
        let released = soon(py, |wait| node.release(&anchor.0.reference, stream.as_ref(), wait));
        runtime::resolve(py, released.or_raise()?)?.or_raise()
    }

    /// A view of a dense mat with another shape, given as sizes or as one sequence of them.
    #[pyo3(signature = (*shape))]
    fn reshape(&self, shape: &Bound<'_, PyTuple>) -> PyResult<Self> {
        Self::view(&*self.usable_anchor(shape.py())?, |layout| index::reshape(layout, shape))
    }

    fn __len__(&self) -> PyResult<usize> {
        let first = self.layout.shape().first().map(|&size| size as usize);
        first.ok_or_else(|| PyTypeError::new_err("a Mat with no axes has no length"))
    }

    /// A mat is true whatever its length, so that `if mat:` tells it from None.
    fn __bool__(&self) -> bool {
        true
    }

    fn __getitem__(&self, index: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::view(&*self.usable_anchor(index.py())?, |layout| index::select(layout, index))
    }

    fn __iter__<'py>(this: Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let builtins = this.py().import("builtins")?;
        let rows = builtins.call_method1("range", (this.len()?,))?;
        builtins.call_method1("map", (this.getattr("__getitem__")?, rows))
    }

    /// Without this, `in` would compare with each row, and always be false.
    #[classattr]
    #[allow(non_upper_case_globals)]
    const __contains__: Option<Py<PyAny>> = None;

    fn __enter__(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        this.get().anchor().map(|_| this)
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.release(py, None)
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i64, i64)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let narrow = |(kind, id): (i64, i64)| {
            kind.try_into().ok().zip(id.try_into().ok().filter(|&id| id >= 0))
        };
        let dl_device =
            dl_device.map(|it| narrow(it).ok_or_else(dlpack::impossible_device)).transpose()?;
        dlpack::export(
            py,
            self.usable_anchor(py)?,
            &ExportRequest::parse(stream, max_version, dl_device, copy)?,
        )
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        let device = dlpack::device(self.device);
        (device.device_type.0, device.device_id)
    }

    /// This protocol never says when a consumer is done, so once it is read the memory lasts
    /// as long as this object, which the consumer keeps.
    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let typestr = cuda_array::typestr(self.device, self.layout.dtype())?;
        let own = self.usable_anchor(py)?;
        let anchor = match self.anchor_for_life.get() {
            Some(exported) => exported.clone(),
            None if read_only::needs_copy(&own.0) => {
                read_only::note_copy(py, &own.0)?;
                own.copy(py, self.device)?
            }
            None => own,
        };
        // Another thread may have made its own copy meanwhile.
        cuda_array::export(py, self.anchor_for_life.get_or_init(|| anchor), typestr)
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: Python passes a view to be filled.
        let view = unsafe { &mut *view };
        // The protocol asks for this after any failure.
        view.obj = std::ptr::null_mut();
        // SAFETY: Python calls `__releasebuffer__` once for each view that is filled.
        unsafe { buffer::export(this.as_any(), this.get().usable_anchor(this.py())?, view, flags) }
    }

    unsafe fn __releasebuffer__(&self, view: *mut ffi::Py_buffer) {
        // SAFETY: Python passes each view that was filled, once.
        unsafe { buffer::release(&mut *view) }
    }

    /// NumPy calls this when the buffer protocol fails. Without it, NumPy would hide that error and
    /// make an array of one object.
    #[pyo3(signature = (*args, **kwargs))]
    fn __array__<'py>(
        this: Bound<'py, Self>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, view) = (this.py(), PyMemoryView::from(&this)?);
        let array = py.import("numpy")?.call_method1("asarray", (view,))?;
        array.call_method(intern!(py, "__array__"), args, kwargs)
    }

    fn __reduce__(&self) -> PyResult<()> {
        Err(PyTypeError::new_err("a Mat cannot be pickled: send the bytes of gpu_mat.share(mat)"))
    }

    fn __repr__(&self) -> String {
        let state = if self.slot().is_some() { self.access() } else { "released" };
        format!("<gpu_mat.Mat {}{:?} {} {state}>", self.dtype(), self.layout.shape(), self.device())
    }
}

//! The class `gpu_mat.Mat`.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use dlpark::python::ExportRequest;
use gpu_mat_core::{Access, Allocation, Device, Layout, Memory, Reason, check_host_room};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyMemoryView, PyTuple};
use pyo3::{ffi, intern};

use crate::call::{self, OrRaise, blocking, soon, with_room};
use crate::hold::Hold;
use crate::process::node;
use crate::{buffer_protocol, cuda_array, dlpack, types};

/// An array on a GPU or in shared memory, from `open` or `empty`.
///
/// Give it to `torch.from_dlpack`, or NumPy's, CuPy's or JAX's. The memory lasts until it is
/// released or collected, and every such tensor is gone too.
#[pyclass(frozen, weakref, module = "gpu_mat")]
pub struct Mat {
    layout: Layout,
    device: Device,
    access: Access,
    /// `None` once released. Locked only under the GIL, so never across a fork.
    hold: Mutex<Option<Arc<Hold>>>,
    /// For consumers that keep this object and never say when they are done.
    hold_for_life: OnceLock<Arc<Hold>>,
}

#[pyfunction]
pub fn empty(
    py: Python<'_>,
    shape: Vec<u64>,
    dtype: &str,
    gpu: Option<u32>,
    vmm: bool,
) -> PyResult<Mat> {
    let dtype = types::find(|it| types::name(it) == dtype, || format!("{dtype:?}"))?;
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
        Self {
            layout: mat.layout.clone(),
            device: mat.reference.device(),
            access: mat.reference.access(),
            hold: Mutex::new(Some(Arc::new(Hold(mat)))),
            hold_for_life: OnceLock::new(),
        }
    }

    pub fn hold(&self) -> PyResult<Arc<Hold>> {
        let hold = self
            .slot()
            .clone()
            .ok_or_else(|| Reason::Released.because("this mat was released or moved"));
        hold.and_then(|hold| hold.0.check().map(|()| hold)).or_raise()
    }

    /// Runs a step that ends the reference if it succeeds, with no tensor on it before or meanwhile.
    pub fn give_up<T>(&self, step: impl FnOnce(&Hold) -> PyResult<T>) -> PyResult<T> {
        let hold = self.hold()?;
        *self.slot() = None;
        let result = match Arc::strong_count(&hold) {
            1 => step(&hold),
            _ => Err(Reason::Shared
                .because("a mat cannot be moved while tensors made from it are alive"))
            .or_raise(),
        };
        result.inspect_err(|_| *self.slot() = Some(hold))
    }

    fn slot(&self) -> MutexGuard<'_, Option<Arc<Hold>>> {
        self.hold.lock().unwrap_or_else(PoisonError::into_inner)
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
        PyTuple::new(py, self.layout.strides())
    }

    /// A name such as "uint8", "float32" or "bfloat16".
    #[getter]
    fn dtype(&self) -> String {
        types::name(self.layout.dtype())
    }

    /// "host" or "cuda:N".
    #[getter]
    fn device(&self) -> String {
        types::device_name(self.device)
    }

    /// "read" or "write".
    #[getter]
    fn access(&self) -> &'static str {
        types::access_name(self.access)
    }

    /// A dense copy of the bytes, from any device.
    fn tobytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let (node, hold, len) = (node()?, self.hold()?, self.layout.bytes());
        check_host_room(len).or_raise()?;
        PyBytes::new_with(py, len as usize, |bytes| {
            // SAFETY: `read` only writes initialised bytes.
            let bytes = unsafe { &mut *(std::ptr::from_mut(bytes) as *mut [MaybeUninit<u8>]) };
            blocking(py, || node.read(&hold.0, 0, bytes, None)).or_raise()
        })
    }

    /// Lets go of the memory. It can be repeated, and tensors made from the mat stay valid.
    ///
    /// If none is left, this waits for the GPU work that they queued: on `stream`, the address of
    /// a live CUDA stream, or else on the whole device.
    #[pyo3(signature = (*, stream = None))]
    fn release(&self, py: Python<'_>, stream: Option<u64>) -> PyResult<()> {
        let stream = call::stream(py, stream, self.device)?;
        let hold = self.slot().take();
        // In a forked child the check fails, and the lease is the parent's to release.
        let Some(hold) = hold.and_then(Arc::into_inner).filter(|hold| hold.0.check().is_ok())
        else {
            return Ok(());
        };
        let node = node()?;
        let released = soon(py, |wait| node.release(&hold.0.reference, stream.as_ref(), wait));
        call::resolve(py, released.or_raise()?)?.or_raise()
    }

    fn __enter__(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        this.get().hold().map(|_| this)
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
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        dlpack::export(
            py,
            self.hold()?,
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
        let hold = self.hold()?;
        cuda_array::export(py, &hold, typestr).inspect(|_| _ = self.hold_for_life.set(hold))
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: Python passes a view to be filled.
        unsafe { buffer_protocol::export(&this, &mut *view, flags) }
    }

    unsafe fn __releasebuffer__(&self, view: *mut ffi::Py_buffer) {
        // SAFETY: Python passes each view that was filled, once.
        unsafe { buffer_protocol::release(&mut *view) }
    }

    /// NumPy hides why the buffer protocol failed, and would wrap this object in an array.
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

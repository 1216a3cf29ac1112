//! Exports and imports host memory through Python's buffer protocol.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;

use gpu_mat_core::{Access, Device, Layout};
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use super::array::{self, Array};
use crate::anchor::{Anchor, Axes};
use crate::{read_only, types};

/// What a view's `internal` points to.
type Kept = (Axes, Arc<Anchor>);

/// Fills a view of the Python object `mat`. The view keeps the anchor until it is released.
///
/// # Safety
/// On success, `release` is called with the view exactly once.
pub unsafe fn export(
    mat: &Bound<'_, PyAny>,
    anchor: Arc<Anchor>,
    view: &mut ffi::Py_buffer,
    flags: c_int,
) -> PyResult<()> {
    let wants = |flag| flags & flag == flag;
    let (layout, reference) = (&anchor.0.layout, &anchor.0.reference);
    let is_read_only = reference.access() == Access::Read;
    let refuse = |why: &str| Err(PyBufferError::new_err(format!("the mat {why}")));
    if reference.device() != Device::Host {
        return refuse("is on a GPU: use from_dlpack, or copy it with tobytes()");
    }
    let Some(format) = types::format(layout.dtype()) else {
        return refuse(&format!(
            "is {}, which NumPy and the buffer protocol lack: use PyTorch's or JAX's from_dlpack",
            layout.dtype().python_name()
        ));
    };
    if wants(ffi::PyBUF_WRITABLE) && is_read_only {
        return refuse("is read-only");
    }
    // `torch.from_numpy` would drop NumPy's flag.
    let is_copied = read_only::needs_copy(&anchor.0);
    let anchor = if is_copied { anchor.copy(mat.py(), Device::Host)? } else { anchor };
    let layout = &anchor.0.layout;
    // A consumer that takes no strides assumes C's order.
    let (c_order, f_order) = (layout.is_contiguous(), is_fortran_ordered(layout));
    if (!wants(ffi::PyBUF_STRIDES) || wants(ffi::PyBUF_C_CONTIGUOUS)) && !c_order
        || wants(ffi::PyBUF_F_CONTIGUOUS) && !f_order
        || wants(ffi::PyBUF_ANY_CONTIGUOUS) && !c_order && !f_order
    {
        return refuse("is not contiguous in the order asked for");
    }
    let mut axes = anchor.axes()?;
    let ranked = |flag| wants(flag) && !layout.shape().is_empty();
    view.buf = anchor.address(mat.py())? as *mut _;
    view.len = layout.bytes() as isize;
    view.itemsize = layout.dtype().size() as isize;
    view.readonly = c_int::from(is_read_only);
    view.ndim = if wants(ffi::PyBUF_ND) { layout.shape().len() as c_int } else { 1 };
    view.format = if wants(ffi::PyBUF_FORMAT) { format.as_ptr().cast_mut() } else { null_mut() };
    view.shape = if ranked(ffi::PyBUF_ND) { axes.shape.as_mut_ptr() } else { null_mut() };
    view.strides = if ranked(ffi::PyBUF_STRIDES) { axes.strides.as_mut_ptr() } else { null_mut() };
    view.suboffsets = null_mut();
    view.internal = Box::into_raw(Box::<Kept>::new((axes, anchor))).cast();
    view.obj = mat.clone().into_ptr();
    Ok(())
}

fn is_fortran_ordered(layout: &Layout) -> bool {
    let reversed = |values: &[u64]| values.iter().rev().copied().collect();
    Layout::new(layout.dtype(), reversed(layout.shape()), reversed(layout.strides()), 0)
        .is_ok_and(|transposed| transposed.is_contiguous())
}

/// # Safety
/// `export` has filled the view, and it is not used again.
pub unsafe fn release(view: &mut ffi::Py_buffer) {
    // SAFETY: `export` has put the box there.
    drop(unsafe { Box::from_raw(view.internal.cast::<Kept>()) });
}

/// `None` if the object gives no buffer, as an array on a GPU does not.
pub fn import(object: &Bound<'_, PyAny>) -> PyResult<Option<Array>> {
    let Ok(view) = PyMemoryView::from(object) else { return Ok(None) };
    let (format, size): (String, u64) =
        (view.getattr("format")?.extract()?, view.getattr("itemsize")?.extract()?);
    // The width of `l` depends on the prefix, so the letter only gives the kind.
    let kind = match format.trim_start_matches(['@', '=', '<']) {
        // ctypes calls a union or a packed structure `B`, whatever its size.
        "B" if size != 1 => "",
        "B" | "H" | "I" | "L" | "Q" | "N" => "uint",
        "b" | "h" | "i" | "l" | "q" | "n" => "int",
        "e" | "f" | "d" => "float",
        "Zf" | "Zd" => "complex",
        "?" if size == 1 => "bool",
        _ => "",
    };
    let given = || match object.getattr("dtype") {
        Ok(dtype) => dtype.to_string(),
        Err(_) => format!("with format {format:?} and {size}-byte elements"),
    };
    let name = if kind == "bool" { kind.into() } else { format!("{kind}{}", size * 8) };
    let dtype = types::find(|it| it.python_name() == name, given)?;
    let (shape, strides) = (view.getattr("shape")?.extract()?, view.getattr("strides")?.extract()?);
    let (layout, flipped) = array::layout(dtype, shape, strides)?;
    let mut raw = ffi::Py_buffer::new();
    // SAFETY: `raw` is ours. These flags refuse a buffer of pointers, and `view` keeps the memory
    // after `raw` is released.
    unsafe {
        if ffi::PyObject_GetBuffer(view.as_ptr(), &mut raw, ffi::PyBUF_RECORDS_RO) != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        let address = raw.buf as u64;
        ffi::PyBuffer_Release(&mut raw);
        Ok(Some(Array {
            address,
            layout,
            flipped,
            device: Device::Host,
            _keep: Box::new(view.unbind()),
        }))
    }
}

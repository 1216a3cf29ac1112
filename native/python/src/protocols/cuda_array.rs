//! Exports and imports GPU memory through `__cuda_array_interface__`.

use gpu_mat_core::{Access, DType, Device, locate};
use pyo3::exceptions::{PyAttributeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::array::{self, Array};
use crate::anchor::{Anchor, Axes};
use crate::runtime::{OrRaise, blocking};
use crate::types;

/// Fails with the exception that makes `hasattr` false, so that consumers try another protocol.
pub fn typestr(device: Device, dtype: DType) -> PyResult<String> {
    types::typestr(dtype).filter(|_| device != Device::Host).ok_or_else(|| {
        PyAttributeError::new_err(
            "host, bfloat16 and float8 mats have no __cuda_array_interface__: use from_dlpack",
        )
    })
}

pub fn export<'py>(
    py: Python<'py>,
    anchor: &Anchor,
    typestr: String,
) -> PyResult<Bound<'py, PyDict>> {
    let (Axes { shape, strides }, layout, interface) =
        (anchor.axes()?, &anchor.0.layout, PyDict::new(py));
    anchor.await_writes(py)?;
    let address = if layout.bytes() == 0 { 0 } else { anchor.address(py)? };
    let strides = (!layout.is_contiguous()).then(|| PyTuple::new(py, strides)).transpose()?;
    interface.set_item("shape", PyTuple::new(py, shape)?)?;
    interface.set_item("strides", strides)?;
    interface.set_item("typestr", typestr)?;
    interface.set_item("data", (address, anchor.0.reference.access() == Access::Read))?;
    interface.set_item("stream", py.None())?;
    interface.set_item("version", 3)?;
    Ok(interface)
}

pub fn import(object: &Bound<'_, PyAny>, interface: &Bound<'_, PyAny>) -> PyResult<Array> {
    let optional = |key| interface.call_method1("get", (key,));
    if !optional("mask")?.is_none() {
        return Err(PyValueError::new_err("GpuMat has no masked arrays"));
    }
    let typestr: String = interface.get_item("typestr")?.extract()?;
    let dtype =
        types::find(|it| types::typestr(it).as_ref() == Some(&typestr), || format!("{typestr:?}"))?;
    let (layout, flipped) = array::layout(
        dtype,
        interface.get_item("shape")?.extract()?,
        optional("strides")?.extract()?,
    )?;
    if !flipped.is_empty() {
        return Err(super::flipped::refusal());
    }
    let address = interface.get_item("data")?.get_item(0)?.extract()?;
    let device = match layout.extent().end {
        0 => Device::Cuda(0),
        len => blocking(object.py(), || locate(address, len)).or_raise()?,
    };
    Ok(Array { address, layout, flipped, device, _keep: Box::new(object.clone().unbind()) })
}

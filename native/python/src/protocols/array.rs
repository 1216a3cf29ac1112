//! Another library's array, by whichever protocol it speaks.

use std::any::Any;

use gpu_mat_core::{DType, Device, Layout, MAX_RANK};
use pyo3::exceptions::{PyBufferError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;

use crate::call::OrRaise;
use crate::{buffer_protocol, cuda_array, dlpack, types};

/// Its producer vouches for the memory until this is dropped, which needs the GIL.
pub struct Array {
    pub address: u64,
    pub layout: Layout,
    pub device: Device,
    pub _keep: Box<dyn Any>,
}

impl Array {
    /// Memory that holds the object's values, or an error. `stream` is where the array's pending
    /// work is, if the caller knows.
    pub fn import(object: &Bound<'_, PyAny>, stream: Option<u64>) -> PyResult<Self> {
        let py = object.py();
        let (object, claimed): (Bound<'_, PyAny>, Option<String>) = py
            .import(intern!(py, "gpu_mat._meaning"))?
            .call_method1(intern!(py, "prepare"), (object,))?
            .extract()?;
        let array = Self::by_protocol(&object, stream)?;
        let exported = types::name(array.layout.dtype());
        if let Some(claimed) = claimed.filter(|claimed| *claimed != exported) {
            return Err(PyTypeError::new_err(format!(
                "the array has dtype {claimed}, but exports its memory as {exported}: \
                 convert it to another dtype first"
            )));
        }
        if array.address == 0 && array.layout.bytes() > 0 {
            return Err(PyBufferError::new_err("the array has elements, but no memory"));
        }
        Ok(array)
    }

    fn by_protocol(object: &Bound<'_, PyAny>, stream: Option<u64>) -> PyResult<Self> {
        let py = object.py();
        // First, because it has any stride and read-only arrays in every version of NumPy.
        if let Some(array) = buffer_protocol::import(object)? {
            Ok(array)
        } else if object.hasattr(intern!(py, "__dlpack__"))? {
            dlpack::import(object, stream)
        } else if let Some(interface) =
            object.getattr_opt(intern!(py, "__cuda_array_interface__"))?
        {
            cuda_array::import(object, &interface)
        } else {
            Err(PyTypeError::new_err(format!(
                "expected an array with __dlpack__, __cuda_array_interface__ or the buffer protocol, got {}",
                object.get_type().name()?
            )))
        }
    }
}

/// A layout from signed numbers. No strides, which are in bytes, means dense.
pub fn layout(dtype: DType, shape: Vec<i128>, strides: Option<Vec<i128>>) -> PyResult<Layout> {
    if shape.len() > MAX_RANK {
        let why =
            format!("GpuMat has at most {MAX_RANK} axes, and this array has rank {}", shape.len());
        return Err(PyValueError::new_err(why));
    }
    let sizes = shape.iter().map(|&size| u64::try_from(size)).collect::<Result<Vec<_>, _>>();
    let sizes = sizes.map_err(|_| PyValueError::new_err(format!("{shape:?} is not a shape")))?;
    let Some(strides) = strides.filter(|_| !sizes.contains(&0)) else {
        return Layout::dense(dtype, sizes).or_raise();
    };
    let unsigned = strides.iter().enumerate().map(|(axis, &stride)| {
        u64::try_from(if sizes.get(axis) == Some(&1) { stride.max(0) } else { stride })
    });
    let unsigned = unsigned.collect::<Result<_, _>>().map_err(|_| {
        PyValueError::new_err(format!(
            "GpuMat has no negative strides, and this array has {strides:?}: share a contiguous copy"
        ))
    })?;
    Layout::new(dtype, sizes, unsigned, 0).or_raise()
}

//! Imports another library's array through the first protocol that it speaks.

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::array::Array;
use super::{buffer, cuda_array, dlpack, flipped};

/// Finds the memory that holds an object's values. `stream` is the CUDA stream with the array's
/// pending work, if the caller knows it.
pub fn import(object: &Bound<'_, PyAny>, stream: Option<u64>) -> PyResult<Array> {
    static PREPARE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = object.py();
    let (object, declared): (Bound<'_, PyAny>, Option<String>) =
        PREPARE.import(py, "gpu_mat._meaning", "prepare")?.call1((object,))?.extract()?;
    let array = by_protocol(&object, stream)?;
    let exported = array.layout.dtype().python_name();
    if let Some(declared) = declared.filter(|declared| *declared != exported) {
        return Err(PyTypeError::new_err(format!(
            "the array has dtype {declared}, but exports its memory as {exported}: \
                 convert it to another dtype first"
        )));
    }
    if array.address == 0 && array.layout.bytes() > 0 {
        return Err(PyBufferError::new_err("the array has elements, but no memory"));
    }
    flipped::straighten(py, array)
}

fn by_protocol(object: &Bound<'_, PyAny>, stream: Option<u64>) -> PyResult<Array> {
    let py = object.py();
    // The buffer protocol comes first, because every version of NumPy exports read-only arrays
    // and arbitrary strides through it.
    if let Some(array) = buffer::import(object)? {
        Ok(array)
    } else if object.hasattr(intern!(py, "__dlpack__"))? {
        dlpack::import(object, stream)
    } else if let Some(interface) = object.getattr_opt(intern!(py, "__cuda_array_interface__"))? {
        cuda_array::import(object, &interface)
    } else {
        Err(PyTypeError::new_err(format!(
            "expected an array with __dlpack__, __cuda_array_interface__ or the buffer protocol, got {}",
            object.get_type().name()?
        )))
    }
}

//! The description of another library's array, which importing by any protocol gives.

use std::any::Any;

use gpu_mat_core::{DType, Device, Layout, MAX_RANK};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::runtime::OrRaise;

/// The array's library keeps the memory valid until this is dropped. Dropping it needs the GIL.
pub struct Array {
    pub address: u64,
    pub layout: Layout,
    pub device: Device,
    pub _keep: Box<dyn Any>,
}

/// Checks the signed numbers that a protocol reports. Strides are in bytes, and `None` means dense.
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

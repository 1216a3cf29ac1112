//! The description of another library's array, which importing by any protocol gives.

use std::any::Any;

use gpu_mat_core::{DType, Device, Layout, MAX_RANK, Mat, Memory};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::mat;
use crate::runtime::{OrRaise, node, soon};

/// The array's library keeps the memory valid until this is dropped. Dropping it needs the GIL.
pub struct Array {
    /// Of the element whose indices are all 0.
    pub address: u64,
    pub layout: Layout,
    /// The axes whose strides in `layout` count backwards. `import` gives arrays that have none.
    pub flipped: Vec<usize>,
    pub device: Device,
    pub _keep: Box<dyn Any>,
}

impl Array {
    /// A mat on this memory. An empty array may have a null address, so it gives a new mat in `memory`.
    ///
    /// # Safety
    /// The mat is only read, and is released before `self` is dropped.
    pub unsafe fn borrow(&self, py: Python<'_>, memory: Memory) -> PyResult<Mat> {
        let (node, Self { address, layout, device, .. }) = (node()?, self);
        if layout.bytes() == 0 {
            return mat::allocate(py, layout, *device, memory);
        }
        // SAFETY: the array's library keeps the memory until `self` is dropped.
        soon(py, |wait| unsafe { node.borrow_array((*address, layout.clone()), *device, wait) })
            .or_raise()
    }
}

/// Checks the signed numbers that a protocol reports. Strides are in bytes, and `None` means dense.
/// Gives an array's `layout` and `flipped`.
pub fn layout(
    dtype: DType,
    shape: Vec<i128>,
    strides: Option<Vec<i128>>,
) -> PyResult<(Layout, Vec<usize>)> {
    if shape.len() > MAX_RANK {
        let why =
            format!("GpuMat has at most {MAX_RANK} axes, and this array has rank {}", shape.len());
        return Err(PyValueError::new_err(why));
    }
    let sizes = shape.iter().map(|&size| u64::try_from(size)).collect::<Result<Vec<_>, _>>();
    let sizes = sizes.map_err(|_| {
        PyValueError::new_err(format!("{} is not a shape", gpu_mat_core::Tuple(&shape)))
    })?;
    let Some(strides) = strides.filter(|_| !sizes.contains(&0)) else {
        return Ok((Layout::dense(dtype, sizes).or_raise()?, Vec::new()));
    };
    let is_flipped = |&axis: &usize| strides[axis] < 0 && sizes.get(axis) != Some(&1);
    let flipped = (0..strides.len()).filter(is_flipped).collect();
    let unsigned = strides.iter().map(|it| u64::try_from(it.unsigned_abs()).unwrap_or(u64::MAX));
    Ok((Layout::new(dtype, sizes, unsigned.collect(), 0).or_raise()?, flipped))
}

//! Copies an array that has negative strides, such as `image[..., ::-1]`, which no layout describes.

use gpu_mat_core::{Device, Layout, check_host_room};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::array::Array;
use crate::runtime::OrRaise;

/// For a GPU array whose library `_meaning.py` cannot ask for a copy.
pub fn refusal() -> PyErr {
    PyValueError::new_err(
        "this GPU array has negative strides, and only CuPy's may: share a contiguous copy",
    )
}

/// The array itself if it has no flipped axis, and otherwise a dense copy.
pub fn straighten(py: Python<'_>, array: Array) -> PyResult<Array> {
    let Array { address, layout, flipped, .. } = &array;
    if flipped.is_empty() {
        return Ok(array);
    }
    if array.device != Device::Host {
        return Err(refusal());
    }
    check_host_room(layout.bytes()).or_raise()?;
    let signed = |(axis, (&size, &stride)): (usize, (&u64, &u64))| {
        (size as usize, if flipped.contains(&axis) { -(stride as isize) } else { stride as isize })
    };
    let mut axes: Vec<_> =
        layout.shape().iter().zip(layout.strides()).enumerate().map(signed).collect();
    // The last axes are copied as one run, as far as they are dense.
    let mut run = layout.dtype().size() as usize;
    while let Some((size, _)) =
        axes.pop_if(|&mut (size, stride)| size == 1 || stride == run as isize)
    {
        run *= size;
    }
    let (mut copy, first) = (vec![0u8; layout.bytes() as usize], *address as usize);
    // SAFETY: `array` keeps the memory that its shape and strides describe.
    py.detach(|| unsafe { gather(first as *const u8, &axes, &mut copy) });
    Ok(Array {
        address: copy.as_ptr() as u64,
        layout: Layout::dense(layout.dtype(), layout.shape().to_vec()).or_raise()?,
        flipped: Vec::new(),
        device: Device::Host,
        _keep: Box::new(copy),
    })
}

/// Fills `into` with the runs of bytes that `axes`, each a size and a stride, reach from `first`.
///
/// # Safety
/// Every run is readable. No size is 0, and `into` has room for exactly all the runs.
unsafe fn gather(first: *const u8, axes: &[(usize, isize)], into: &mut [u8]) {
    // SAFETY: each call reads a part of what the caller has vouched for.
    unsafe {
        match *axes {
            [] => first.copy_to_nonoverlapping(into.as_mut_ptr(), into.len()),
            // A copy of a constant size is one instruction, not a call.
            [(size, stride)] if into.len() == size => row::<1>(first, stride, into),
            [(size, stride)] if into.len() == size * 2 => row::<2>(first, stride, into),
            [(size, stride)] if into.len() == size * 4 => row::<4>(first, stride, into),
            [(size, stride), ref inner @ ..] => {
                for (index, part) in into.chunks_exact_mut(into.len() / size).enumerate() {
                    gather(first.offset(index as isize * stride), inner, part);
                }
            }
        }
    }
}

/// # Safety
/// As for `gather`, with one axis and runs of `RUN` bytes.
unsafe fn row<const RUN: usize>(first: *const u8, stride: isize, into: &mut [u8]) {
    for (index, run) in into.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
        // SAFETY: the caller has vouched for this run, and bytes need no alignment.
        *run = unsafe { first.offset(index as isize * stride).cast::<[u8; RUN]>().read() };
    }
}

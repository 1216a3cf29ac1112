//! Turns `mat[index]` and `mat.reshape` into layouts, by the rules of NumPy's basic indexing.

use gpu_mat_core::{Layout, Reason};
use pyo3::exceptions::{PyIndexError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyEllipsis, PySlice, PyTuple};

use crate::runtime::OrRaise;

/// The part of `layout` that `index` selects.
pub fn select(layout: &Layout, index: &Bound<'_, PyAny>) -> PyResult<Layout> {
    let parts =
        index.cast::<PyTuple>().map_or_else(|_| vec![index.clone()], |it| it.iter().collect());
    let is_ellipsis = |part: &Bound<'_, PyAny>| part.is_instance_of::<PyEllipsis>();
    if parts.iter().filter(|part| is_ellipsis(part)).count() > 1 {
        return Err(PyIndexError::new_err("an index has at most one ellipsis"));
    }
    let (rank, named) =
        (layout.shape().len(), parts.iter().filter(|it| !it.is_none() && !is_ellipsis(it)).count());
    let unnamed = rank.checked_sub(named).ok_or_else(|| {
        PyIndexError::new_err(format!("the index names {named} axes, and the mat has {rank}"))
    })?;
    // Each axis is a size and a stride.
    let mut axes = layout.shape().iter().copied().zip(layout.strides().iter().copied());
    let (mut kept, mut skipped) = (Vec::new(), 0u64);
    for part in &parts {
        if part.is_none() {
            kept.push((1, layout.dtype().size()));
        } else if is_ellipsis(part) {
            kept.extend(axes.by_ref().take(unnamed));
        } else {
            let (size, stride) = axes.next().expect("counted above");
            let start = match part.cast::<PySlice>() {
                Ok(slice) => {
                    let (start, count, step) = range(slice, size)?;
                    kept.push((
                        count,
                        if count > 1 { stride.saturating_mul(step) } else { stride },
                    ));
                    start
                }
                Err(_) => position(part, size)?,
            };
            // This can overflow only in an empty view, which ignores it.
            skipped = skipped.saturating_add(start.saturating_mul(stride));
        }
    }
    let (shape, strides): (Vec<_>, Vec<_>) = kept.into_iter().chain(axes).unzip();
    let offset = layout.offset() + if shape.contains(&0) { 0 } else { skipped };
    Layout::new(layout.dtype(), shape, strides, offset).or_raise()
}

/// The same dense elements in another shape.
pub fn reshape(layout: &Layout, sizes: &Bound<'_, PyTuple>) -> PyResult<Layout> {
    let given = if sizes.len() == 1 { sizes.get_item(0)? } else { sizes.clone().into_any() };
    let shape = sizes.py().import("gpu_mat._options")?.call_method1("shape", (given,))?;
    let dense = Layout::dense(layout.dtype(), shape.extract()?).or_raise()?;
    if dense.bytes() != layout.bytes() {
        let (old, new) = (layout.shape(), dense.shape());
        return Err(PyValueError::new_err(format!(
            "cannot reshape {old:?} to {new:?}: their sizes differ"
        )));
    }
    if !layout.is_contiguous() {
        return Err(Reason::NotContiguous.because("only a dense mat can be reshaped")).or_raise();
    }
    dense.at(layout.offset()).or_raise()
}

/// A slice's start, length and step.
fn range(slice: &Bound<'_, PySlice>, size: u64) -> PyResult<(u64, u64, u64)> {
    let range = slice.indices(isize::try_from(size)?)?;
    if range.step < 0 {
        return Err(PyValueError::new_err(
            "a Mat has no negative steps: flip the array that from_dlpack gives",
        ));
    }
    Ok((range.start as u64, range.slicelength as u64, range.step as u64))
}

fn position(part: &Bound<'_, PyAny>, size: u64) -> PyResult<u64> {
    // NumPy reads a bool as a mask, and not as 0 or 1.
    if part.is_instance_of::<PyBool>() || !part.hasattr("__index__")? {
        return Err(PyTypeError::new_err(format!(
            "a Mat is indexed by ints, slices, ... and None, got {}: index the array that \
             from_dlpack gives",
            part.get_type().name()?
        )));
    }
    let number = part.call_method0("__index__")?;
    let from_start = |it: i128| if it < 0 { it + i128::from(size) } else { it };
    let position = number.extract().ok().and_then(|it| u64::try_from(from_start(it)).ok());
    position.filter(|&it| it < size).ok_or_else(|| {
        PyIndexError::new_err(format!("index {number} is outside an axis of size {size}"))
    })
}

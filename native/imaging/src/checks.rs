//! Checks of alignment and overlap, which run before a kernel does. They matter because one
//! misaligned access on a GPU breaks CUDA for the whole process.

use gpu_mat_core::{Layout, Reason, Result};

/// A layout at the address of its first element.
pub type Placed<'a> = (u64, &'a Layout);

pub fn require(holds: bool, expected: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Reason::Argument.because(format!("expected {expected}"))) }
}

pub fn is_aligned((address, layout): Placed, bytes: u64) -> bool {
    let axes = layout.shape().iter().zip(layout.strides());
    address.is_multiple_of(bytes)
        && axes.into_iter().all(|(&size, stride)| size < 2 || stride.is_multiple_of(bytes))
}

pub fn aligned(mat: Placed) -> Result<()> {
    require(
        is_aligned(mat, mat.1.dtype().size()),
        "a mat whose elements are aligned: clone it first",
    )
}

/// Fails if the two address ranges overlap, even if the views interleave and share no element.
pub fn apart(a: Placed, b: Placed) -> Result<()> {
    let end = |(address, layout): Placed| address + (layout.extent().end - layout.offset());
    require(a.0 >= end(b) || b.0 >= end(a), ":into not to overlap the source")
}

/// Allows two mats that are apart or are the very same elements. That is enough for work that
/// reads each element just before it writes it.
pub fn elementwise(a: Placed, b: Placed) -> Result<()> {
    aligned(a).and(aligned(b))?;
    let same =
        a.0 == b.0 && a.1.strides() == b.1.strides() && a.1.dtype().size() == b.1.dtype().size();
    if same { Ok(()) } else { apart(a, b) }
}

//! Where an array's elements lie in its buffer. All the overflow checks on sizes are here.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::dtype::DType;
use super::tuple::Tuple;
use crate::{Reason, Result};

/// The most axes that a layout has.
pub const MAX_RANK: usize = 8;

/// Where each element of an array lies, in bytes from some base. Every size that can be
/// derived from a `Layout` fits in 63 bits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Fields")]
pub struct Layout {
    dtype: DType,
    shape: Vec<u64>,
    strides: Vec<u64>,
    offset: u64,
}

#[derive(Deserialize)]
struct Fields(DType, Vec<u64>, Vec<u64>, u64);

impl TryFrom<Fields> for Layout {
    type Error = crate::Error;

    fn try_from(Fields(dtype, shape, strides, offset): Fields) -> Result<Self> {
        Self::new(dtype, shape, strides, offset)
    }
}

impl Layout {
    /// Checks the rank and that nothing overflows.
    pub fn new(dtype: DType, shape: Vec<u64>, strides: Vec<u64>, offset: u64) -> Result<Self> {
        if shape.len() > MAX_RANK || shape.len() != strides.len() {
            return Err(Reason::Argument.because(format!(
                "expected at most {MAX_RANK} axes and a stride for each, got {} and {}",
                shape.len(),
                strides.len()
            )));
        }
        let layout = Self { dtype, shape, strides, offset };
        let fits = |size: Option<u64>| size.is_some_and(|size| i64::try_from(size).is_ok());
        if fits(layout.checked_bytes()) && fits(layout.checked_end()) {
            Ok(layout)
        } else {
            Err(Reason::OutOfBounds.because(format!(
                "shape {} with strides {} and offset {offset} overflows a 64-bit size",
                Tuple(&layout.shape),
                Tuple(&layout.strides)
            )))
        }
    }

    /// A row-major layout with no gaps.
    pub fn dense(dtype: DType, shape: Vec<u64>) -> Result<Self> {
        let strides = dense_strides(dtype.size(), &shape);
        Self::new(dtype, shape, strides, 0)
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// The bytes from one index to the next, for each axis.
    pub fn strides(&self) -> &[u64] {
        &self.strides
    }

    /// The position of the first element.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The same array, starting at another position.
    pub fn at(&self, offset: u64) -> Result<Self> {
        Self::new(self.dtype, self.shape.clone(), self.strides.clone(), offset)
    }

    /// The size of a dense copy.
    pub fn bytes(&self) -> u64 {
        self.checked_bytes().expect("checked on construction")
    }

    /// From the first byte to just past the last.
    pub fn extent(&self) -> Range<u64> {
        self.offset..self.checked_end().expect("checked on construction")
    }

    /// Whether the elements are in row-major order with no gaps.
    pub fn is_contiguous(&self) -> bool {
        let dense = dense_strides(self.dtype.size(), &self.shape);
        let mut axes = self.shape.iter().zip(&self.strides).zip(dense);
        self.is_empty() || axes.all(|((&size, &stride), dense)| size == 1 || stride == dense)
    }

    /// Whether there are more elements than their extent has room for, as with a stride of 0.
    pub fn repeats(&self) -> bool {
        self.bytes() > self.extent().end - self.offset
    }

    fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    fn checked_bytes(&self) -> Option<u64> {
        if self.is_empty() {
            return Some(0);
        }
        self.shape.iter().try_fold(self.dtype.size(), |bytes, &size| bytes.checked_mul(size))
    }

    fn checked_end(&self) -> Option<u64> {
        if self.is_empty() {
            return Some(self.offset);
        }
        let first_end = self.offset.checked_add(self.dtype.size())?;
        self.shape.iter().zip(&self.strides).try_fold(first_end, |end, (&size, &stride)| {
            end.checked_add((size - 1).checked_mul(stride)?)
        })
    }
}

/// Saturates, which [`Layout::new`] then refuses unless the array is empty.
pub(crate) fn dense_strides(element: u64, shape: &[u64]) -> Vec<u64> {
    let mut strides = vec![0; shape.len()];
    let mut stride = element;
    for (slot, &size) in strides.iter_mut().zip(shape).rev() {
        *slot = stride;
        stride = stride.saturating_mul(size.max(1));
    }
    strides
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_extent_of_a_pitched_image_ends_with_its_last_pixel() {
        let layout = Layout::new(DType::U8, vec![576, 768, 3], vec![2560, 3, 1], 16).unwrap();
        assert_eq!(layout.extent(), 16..16 + 575 * 2560 + 2304);
        assert_eq!(layout.bytes(), 576 * 2304);
        assert!(!layout.is_contiguous());
    }

    #[test]
    fn empty_and_rank_0_layouts_are_contiguous() {
        let empty = Layout::dense(DType::F32, vec![u64::MAX, u64::MAX, 0]).unwrap();
        assert_eq!((empty.bytes(), empty.extent(), empty.is_contiguous()), (0, 0..0, true));
        let scalar = Layout::dense(DType::F64, vec![]).unwrap();
        assert_eq!((scalar.bytes(), scalar.extent(), scalar.is_contiguous()), (8, 0..8, true));
    }

    #[test]
    fn overflow_is_refused() {
        for (shape, strides, offset) in [
            (vec![1 << 32, 1 << 32], vec![0, 0], 0),
            (vec![3], vec![1 << 63], 0),
            (vec![1], vec![1], u64::MAX),
        ] {
            let error = Layout::new(DType::U8, shape, strides, offset).unwrap_err();
            assert_eq!(error.reason, Reason::OutOfBounds);
        }
    }
}

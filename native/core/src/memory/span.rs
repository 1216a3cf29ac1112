//! Describes a copy for either back end. A [`Span`] is a strided array at an absolute address, and
//! a [`Plan`] is the fewest nested loops that copy one span to another.

use crate::array::{Layout, dense_strides};

/// A layout placed in memory.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Span {
    /// The address of the first element.
    pub address: u64,
    /// The bytes in one element.
    pub element: u64,
    pub shape: Vec<u64>,
    pub strides: Vec<u64>,
    /// The size of a dense copy.
    pub bytes: u64,
}

impl Span {
    /// The layout, with its offset counted from `base`.
    pub fn new(base: u64, layout: &Layout) -> Self {
        Self {
            address: base + layout.offset(),
            element: layout.dtype().size(),
            shape: layout.shape().to_vec(),
            strides: layout.strides().to_vec(),
            bytes: layout.bytes(),
        }
    }

    /// Whether its elements follow each other in row-major order.
    pub fn is_dense(&self) -> bool {
        Plan::new(&self.dense_window(0, 0), self).axes.is_empty()
    }

    /// A dense span of the same shape whose byte number `first` is at `address`. Its own start
    /// may wrap around; the arithmetic of a [`Plan`] wraps back.
    pub fn dense_window(&self, address: u64, first: u64) -> Self {
        Self {
            address: address.wrapping_sub(first),
            shape: self.shape.clone(),
            strides: dense_strides(self.element, &self.shape),
            ..*self
        }
    }
}

/// One loop of a copy: its length, and the stride on each side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axis {
    pub size: u64,
    pub dst: u64,
    pub src: u64,
}

/// A copy as runs of contiguous bytes, in row-major order.
#[derive(Debug)]
pub(crate) struct Plan {
    pub dst: u64,
    pub src: u64,
    /// The bytes in one run.
    pub run: u64,
    /// The loops around the run, innermost first. None for a dense copy.
    pub axes: Vec<Axis>,
}

impl Plan {
    /// Merges the axes that follow each other without a gap on both sides. The spans have one
    /// shape, which is not empty.
    pub fn new(dst: &Span, src: &Span) -> Self {
        let mut run = dst.element;
        let mut axes: Vec<Axis> = Vec::new();
        for index in (0..dst.shape.len()).rev().filter(|&index| dst.shape[index] != 1) {
            let axis =
                Axis { size: dst.shape[index], dst: dst.strides[index], src: src.strides[index] };
            match axes.last_mut() {
                None if axis.dst == run && axis.src == run => run *= axis.size,
                Some(inner) if inner.continues_as(axis) => inner.size *= axis.size,
                _ => axes.push(axis),
            }
        }
        Self { dst: dst.address, src: src.address, run, axes }
    }

    /// The addresses, `(dst, src)`, at which run number `index` starts.
    pub fn locate(&self, mut index: u64) -> (u64, u64) {
        let (mut dst, mut src) = (self.dst, self.src);
        for axis in &self.axes {
            dst = dst.wrapping_add(axis.dst.wrapping_mul(index % axis.size));
            src = src.wrapping_add(axis.src.wrapping_mul(index % axis.size));
            index /= axis.size;
        }
        (dst, src)
    }
}

impl Axis {
    /// How far a step goes in the source. On the host, a stride may wrap around to go backwards.
    pub fn reach(&self) -> u64 {
        self.src.cast_signed().unsigned_abs()
    }

    fn continues_as(&self, outer: Axis) -> bool {
        self.size.checked_mul(self.dst) == Some(outer.dst)
            && self.size.checked_mul(self.src) == Some(outer.src)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    fn to_dense(shape: &[u64], strides: &[u64]) -> Plan {
        let layout = Layout::new(DType::U8, shape.to_vec(), strides.to_vec(), 0).unwrap();
        let src = Span::new(4096, &layout);
        Plan::new(&src.dense_window(0, 0), &src)
    }

    #[test]
    fn a_dense_copy_is_one_run() {
        let plan = to_dense(&[4, 1, 5, 3], &[15, 999, 3, 1]);
        assert_eq!((plan.run, plan.axes), (60, vec![]));
    }

    #[test]
    fn a_pitched_batch_is_one_loop_over_rows() {
        let plan = to_dense(&[2, 4, 5, 3], &[64, 16, 3, 1]);
        assert_eq!(plan.locate(5), (75, 4096 + 80));
        assert_eq!((plan.run, plan.axes), (15, vec![Axis { size: 8, dst: 15, src: 16 }]));
    }
}

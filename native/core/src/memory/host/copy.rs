//! Strided copies and fills on the CPU.
//!
//! Other processes may write this memory at any time, so it is touched through raw pointers
//! only: a race gives mixed bytes and nothing worse.

use std::ptr;

use crate::memory::span::{Axis, Plan, Span};

/// Copies bytes `first..first + len`, counted in row-major order.
///
/// # Safety
/// The spans have one shape and are valid at those positions.
pub(crate) unsafe fn copy(dst: &Span, src: &Span, first: u64, len: u64) {
    walk(dst, src, first, len, |dst, src, bytes| {
        let (dst, src) = (dst as *mut u8, src as *const u8);
        // SAFETY: `walk` yields only pieces of the spans. The constant sizes become single moves.
        unsafe {
            match bytes {
                1 => ptr::copy(src, dst, 1),
                2 => ptr::copy(src, dst, 2),
                4 => ptr::copy(src, dst, 4),
                _ => ptr::copy(src, dst, bytes as usize),
            }
        }
    });
}

/// Sets every element to `element`.
///
/// # Safety
/// The span is valid.
pub(crate) unsafe fn fill(dst: &Span, element: &[u8]) {
    let uniform = element.iter().all(|&byte| byte == element[0]);
    let pattern = if uniform { Vec::new() } else { element.repeat(4096 / element.len()) };
    walk(dst, dst, 0, dst.bytes, |dst, _, bytes| {
        let (dst, bytes) = (dst as *mut u8, bytes as usize);
        if uniform {
            // SAFETY: `walk` yields only pieces of the span.
            return unsafe { dst.write_bytes(element[0], bytes) };
        }
        for done in (0..bytes).step_by(pattern.len()) {
            // SAFETY: as above, and no more than the pattern's length is read.
            unsafe { ptr::copy(pattern.as_ptr(), dst.add(done), pattern.len().min(bytes - done)) };
        }
    });
}

/// Calls `piece(dst, src, bytes)` for each contiguous piece of a range.
fn walk(dst: &Span, src: &Span, first: u64, len: u64, mut piece: impl FnMut(u64, u64, u64)) {
    if len == 0 {
        return;
    }
    let plan = Plan::new(dst, src);
    let inner = plan.axes.first().copied().unwrap_or(Axis { size: 1, dst: 0, src: 0 });
    let (mut index, mut skip, mut left) = (first / plan.run, first % plan.run, len);
    while left > 0 {
        let (mut dst, mut src) = plan.locate(index);
        let runs = inner.size - index % inner.size;
        for _ in 0..runs {
            let bytes = (plan.run - skip).min(left);
            piece(dst.wrapping_add(skip), src.wrapping_add(skip), bytes);
            left -= bytes;
            if left == 0 {
                return;
            }
            (dst, src, skip) = (dst.wrapping_add(inner.dst), src.wrapping_add(inner.src), 0);
        }
        index += runs;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{DType, Layout};

    #[test]
    fn elements_of_sixteen_bytes_are_filled() {
        let (element, mut memory) = ((1..=16).collect::<Vec<u8>>(), vec![0u8; 16 * 300]);
        let (address, bytes) = (memory.as_mut_ptr() as u64, memory.len() as u64);
        let span = Span { address, element: 16, shape: vec![300], strides: vec![16], bytes };
        // SAFETY: `memory` covers the span.
        unsafe { fill(&span, &element) };
        assert_eq!(memory, element.repeat(300));
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn any_range_of_any_layout_matches_indexing_by_hand(
            axes in prop::collection::vec((1..5u64, 0..24u64), 0..5),
            cuts in (any::<u64>(), any::<u64>()),
        ) {
            let (shape, strides) = axes.iter().copied().unzip();
            let layout = Layout::new(DType::U16, shape, strides, 3).unwrap();
            let memory: Vec<u8> = (0..layout.extent().end).map(|i| (i * 7 % 251) as u8).collect();
            let starts = axes.iter().fold(vec![3], |starts, &(size, stride)| {
                starts.iter().flat_map(|at| (0..size).map(move |i| at + i * stride)).collect()
            });
            let expected: Vec<u8> =
                starts.iter().flat_map(|&at| &memory[at as usize..][..2]).copied().collect();

            let first = cuts.0 % layout.bytes();
            let len = cuts.1 % (layout.bytes() - first + 1);
            let mut got = vec![0u8; len as usize];
            let src = Span::new(memory.as_ptr() as u64, &layout);
            // SAFETY: `memory` covers the layout and `got` the range.
            unsafe { copy(&src.dense_window(got.as_mut_ptr() as u64, first), &src, first, len) };
            prop_assert_eq!(&got[..], &expected[first as usize..][..len as usize]);
        }
    }
}

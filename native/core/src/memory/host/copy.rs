//! Strided copies and fills on the CPU.
//!
//! Other processes may write this memory at any time, so it is touched through raw pointers
//! only: a race gives mixed bytes and nothing worse.

use std::ptr;

use super::rectangle;
use crate::in_pieces;
use crate::memory::span::{Axis, Plan, Span};

/// The bytes in a piece, or else the runs, and the pieces that are worth another thread.
const PIECE: u64 = 128 << 10;
const RUNS: u64 = 32 << 10;
const PER_THREAD: u64 = 4;
/// A thread takes this many rows of a transposition if it can, so that it reads whole cache lines.
const ROWS: u64 = 64;
const ONCE: Axis = Axis { size: 1, dst: 0, src: 0 };

/// Copies every element.
///
/// # Safety
/// The spans are valid host memory, have one shape and do not overlap.
pub unsafe fn copy_all(dst: &Span, src: &Span) {
    // SAFETY: the caller's promise.
    unsafe { copy_range(dst, src, 0, src.bytes) }
}

/// Copies bytes `first..first + len`, counted in row-major order.
///
/// # Safety
/// The spans have one shape, do not overlap and are valid host memory at those positions.
pub unsafe fn copy_range(dst: &Span, src: &Span, first: u64, len: u64) {
    if len == 0 {
        return;
    }
    let mut plan = Plan::new(dst, src);
    // A whole copy may go in any order. Its second loop is best the one with the source's neighbours.
    let nearest = (1..plan.axes.len()).min_by_key(|&index| plan.axes[index].reach());
    if let Some(nearest) = nearest.filter(|_| len == src.bytes) {
        plan.axes[1..=nearest].rotate_right(1);
    }
    let (size, per_thread) = match plan.axes[..] {
        [across, down, ..] if down.size >= ROWS && down.reach() < across.reach() => {
            ((PER_THREAD * PIECE).max(ROWS * across.size * plan.run), 1)
        }
        _ => (PIECE.min(plan.run.saturating_mul(RUNS)), PER_THREAD),
    };
    in_pieces(len, size, per_thread, |piece| {
        // SAFETY: `walk` yields only parts of the spans.
        walk(
            &plan,
            first + piece.start,
            piece.end - piece.start,
            |dst, src, run, across, down| unsafe {
                rectangle::copy(dst, src, run, across, down);
            },
        );
    });
}

/// Makes `count` pixels of as many bytes as `src` has dense planes.
///
/// # Safety
/// Both addresses have `planes * count` bytes of host memory, which do not overlap.
pub unsafe fn interleave(dst: u64, src: u64, planes: u64, count: u64) {
    let (across, down) =
        (Axis { size: planes, dst: 1, src: count }, Axis { size: count, dst: planes, src: 1 });
    // SAFETY: the caller's promise.
    unsafe {
        match planes {
            1 => ptr::copy(src as *const u8, dst as *mut u8, count as usize),
            _ => rectangle::copy(dst, src, 1, across, down),
        }
    }
}

/// Sets every element to `element`.
///
/// # Safety
/// The span is valid.
pub(crate) unsafe fn fill(dst: &Span, element: &[u8]) {
    const PATTERN: usize = 4096;
    if dst.bytes == 0 {
        return;
    }
    let (plan, uniform) = (Plan::new(dst, dst), element.iter().all(|&byte| byte == element[0]));
    let pattern = element.repeat(PATTERN.min(plan.run as usize) / element.len());
    let from = pattern.as_ptr() as u64;
    let set = |dst: u64, _, run: u64, across: Axis, down: Axis| {
        let (across, down) = (Axis { src: 0, ..across }, Axis { src: 0, ..down });
        // SAFETY: `walk` yields only parts of the span, and no more than the pattern's length is read.
        unsafe {
            if uniform && across.size * down.size == 1 {
                return (dst as *mut u8).write_bytes(element[0], run as usize);
            }
            for done in (0..run).step_by(PATTERN) {
                rectangle::copy(dst + done, from, (run - done).min(PATTERN as u64), across, down);
            }
        }
    };
    in_pieces(dst.bytes, 2 * PIECE.min(plan.run.saturating_mul(RUNS)), PER_THREAD, |piece| {
        walk(&plan, piece.start, piece.end - piece.start, set)
    });
}

/// Calls `part(dst, src, run, across, down)` for each rectangle of runs in a range.
fn walk(plan: &Plan, mut first: u64, mut len: u64, part: impl Fn(u64, u64, u64, Axis, Axis)) {
    let [across, down] = [0, 1].map(|index| plan.axes.get(index).copied().unwrap_or(ONCE));
    while len > 0 {
        let (index, skip) = (first / plan.run, first % plan.run);
        let ((dst, src), runs, column) = (plan.locate(index), len / plan.run, index % across.size);
        let (run, columns, rows) = if skip > 0 || runs == 0 {
            (len.min(plan.run - skip), 1, 1)
        } else if column > 0 || runs < across.size {
            (plan.run, runs.min(across.size - column), 1)
        } else {
            (
                plan.run,
                across.size,
                (runs / across.size).min(down.size - index / across.size % down.size),
            )
        };
        let (dst, src) = (dst.wrapping_add(skip), src.wrapping_add(skip));
        part(dst, src, run, Axis { size: columns, ..across }, Axis { size: rows, ..down });
        (first, len) = (first + run * columns * rows, len - run * columns * rows);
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
            whole in any::<bool>(),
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

            let first = if whole { 0 } else { cuts.0 % layout.bytes() };
            let len = if whole { layout.bytes() } else { cuts.1 % (layout.bytes() - first + 1) };
            let mut got = vec![0u8; len as usize];
            let src = Span::new(memory.as_ptr() as u64, &layout);
            // SAFETY: `memory` covers the layout and `got` the range.
            unsafe { copy_range(&src.dense_window(got.as_mut_ptr() as u64, first), &src, first, len) };
            prop_assert_eq!(&got[..], &expected[first as usize..][..len as usize]);
        }
    }
}

//! Converts on the CPU. Each thread takes a piece of the elements, makes it dense if it is not, and
//! converts it a block at a time.

use gpu_mat_core::{DType, Kind, Span, copy_range, in_parallel};

use crate::ops::element::{Wide, clamp, is_integer, load, narrow, store, widen};

const PIECE: u64 = 1 << 16;
/// A block of doubles stays in the nearest cache.
const BLOCK: usize = 1024;

/// Elements of one type.
pub type Typed<'a> = (&'a Span, DType);

/// # Safety
/// The spans are valid and aligned, have one shape, and are apart or the very same elements.
pub unsafe fn run((src, from): Typed, (dst, to): Typed, factors: Option<(f64, f64)>) {
    in_parallel(dst.bytes / to.size(), PIECE, |piece| {
        let count = piece.end - piece.start;
        let mut rooms: [Vec<u128>; 2] = Default::default();
        // For each side: the address of the piece, and a dense stand-in for the span if it needs one.
        let [(input, gathered), (output, scattered)] = [(0, src), (1, dst)].map(|(side, span)| {
            let first = piece.start * span.element;
            if span.is_dense() {
                return (span.address + first, None);
            }
            rooms[side].reserve_exact((count * span.element).div_ceil(16) as usize);
            let room = rooms[side].as_mut_ptr() as u64;
            (room, Some(span.dense_window(room, first)))
        });
        // SAFETY: the piece is within both spans, and each room is as large as its part of one.
        unsafe {
            if let Some(dense) = &gathered {
                copy_range(dense, src, piece.start * from.size(), count * from.size());
            }
            convert((input, from), (output, to), count as usize, factors);
            if let Some(dense) = &scattered {
                copy_range(dst, dense, piece.start * to.size(), count * to.size());
            }
        }
    });
}

/// # Safety
/// Both addresses have `count` dense, aligned elements of their type.
unsafe fn convert(
    (src, from): (u64, DType),
    (dst, to): (u64, DType),
    count: usize,
    factors: Option<(f64, f64)>,
) {
    let each = (0..count as u64).map(|index| (src + index * from.size(), dst + index * to.size()));
    let scaled = |value: f64| factors.map_or(value, |(scale, shift)| value * scale + shift);
    // Every value of these types is a float too, so floats give the same result as doubles.
    let fits_floats = factors.is_none() && (from.size() <= 2 || from == DType::F32);
    // SAFETY: each way touches just those elements.
    unsafe {
        if to.kind() == Kind::Complex {
            for (src, dst) in each {
                let imaginary = match from.kind() {
                    Kind::Complex => {
                        load((src + from.size() / 2) as _, from) * factors.map_or(1.0, |it| it.0)
                    }
                    _ => 0.0,
                };
                store(dst as _, to, scaled(load(src as _, from)));
                store((dst + to.size() / 2) as _, to, imaginary);
            }
        } else if factors.is_none() && is_integer(from) && is_integer(to) {
            clamp((src, from), (dst, to), count);
        } else if factors.is_none() && to == DType::F32 {
            widen(src, from, dst as *mut f32, count);
        } else if fits_floats && from == DType::F32 {
            narrow(src as *const f32, dst, to, count);
        } else if fits_floats {
            in_blocks::<f32>((src, from), (dst, to), count, |_| {});
        } else {
            in_blocks((src, from), (dst, to), count, |block| {
                if let Some((scale, shift)) = factors {
                    affine(block, scale, shift);
                }
            });
        }
    }
}

/// # Safety
/// As for `convert`.
unsafe fn in_blocks<W: Wide>(
    (src, from): (u64, DType),
    (dst, to): (u64, DType),
    count: usize,
    change: impl Fn(&mut [W]),
) {
    let mut block = [W::default(); BLOCK];
    for first in (0..count).step_by(BLOCK) {
        let block = &mut block[..BLOCK.min(count - first)];
        // SAFETY: the block has room for these elements, which are among the caller's.
        unsafe {
            widen(src + first as u64 * from.size(), from, block.as_mut_ptr(), block.len());
            change(block);
            narrow(block.as_ptr(), dst + first as u64 * to.size(), to, block.len());
        }
    }
}

gpu_mat_core::vectorised! {
    fn affine(values: &mut [f64], scale: f64, shift: f64) {
        for value in values {
            *value = *value * scale + shift;
        }
    }
}

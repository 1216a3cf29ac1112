//! Copies rows of short runs, as a permuted or strided array has them.

use std::ptr;

use crate::memory::span::Axis;

/// A transposition reads and writes squares of this side, which stay in the nearest cache.
const TILE: usize = 32;

/// Copies `down.size` rows of `across.size` runs.
///
/// # Safety
/// All those runs are valid on both sides.
pub(super) unsafe fn copy(dst: u64, src: u64, run: u64, across: Axis, down: Axis) {
    // SAFETY: the caller's promise, and each type has the size of a run.
    unsafe {
        match run {
            1 => of::<u8>(dst, src, across, down),
            2 => of::<u16>(dst, src, across, down),
            3 => of::<[u8; 3]>(dst, src, across, down),
            4 => of::<u32>(dst, src, across, down),
            8 => of::<u64>(dst, src, across, down),
            12 => of::<[u32; 3]>(dst, src, across, down),
            16 => of::<u128>(dst, src, across, down),
            _ => tiled(dst, src, across, down, |dst, src| ptr::copy(src, dst, run as usize)),
        }
    }
}

/// # Safety
/// As for `copy`, with runs of one `T`.
unsafe fn of<T: Copy>(dst: u64, src: u64, across: Axis, down: Axis) {
    let size = size_of::<T>() as u64;
    let (to, from) = (dst as *mut T, src as *const T);
    // SAFETY: each function touches the same runs as the two axes do.
    unsafe {
        if across.dst == size && (down.src, down.dst) == (size, size * across.size) {
            match across.size {
                2 => return interleave::<T, 2>(to, from, across.src, down.size),
                3 => return interleave::<T, 3>(to, from, across.src, down.size),
                4 => return interleave::<T, 4>(to, from, across.src, down.size),
                _ => {}
            }
        }
        let pick = match (across.dst == size && across.src.is_multiple_of(size), across.src / size)
        {
            (true, 2) => every::<T, 2>,
            (true, 3) => every::<T, 3>,
            (true, 4) => every::<T, 4>,
            _ => {
                let one = |to: *mut u8, from: *const u8| {
                    to.cast::<T>().write_unaligned(from.cast::<T>().read_unaligned());
                };
                return tiled(dst, src, across, down, one);
            }
        };
        for row in 0..down.size {
            let [dst, src] = [down.dst, down.src].map(|it| it.wrapping_mul(row) as usize);
            pick(to.wrapping_byte_add(dst), from.wrapping_byte_add(src), across.size);
        }
    }
}

/// # Safety
/// As for `copy`, and `one` copies one run.
#[inline(always)]
unsafe fn tiled(dst: u64, src: u64, across: Axis, down: Axis, one: impl Fn(*mut u8, *const u8)) {
    let at = |axis: Axis, index: u64, (dst, src): (u64, u64)| {
        (
            dst.wrapping_add(index.wrapping_mul(axis.dst)),
            src.wrapping_add(index.wrapping_mul(axis.src)),
        )
    };
    let width = if down.reach() < across.reach() || down.dst < across.dst {
        TILE as u64
    } else {
        across.size
    };
    for top in (0..down.size).step_by(TILE) {
        for left in (0..across.size).step_by(width as usize) {
            for row in top..down.size.min(top + TILE as u64) {
                let start = at(down, row, (dst, src));
                for column in left..across.size.min(left + width) {
                    let (dst, src) = at(across, column, start);
                    one(dst as *mut u8, src as *const u8);
                }
            }
        }
    }
}

crate::vectorised! {
    /// # Safety
    /// `dst` has `count` items, and `src` an item at each of `count` steps.
    unsafe fn every<T: Copy, const STEP: usize>(dst: *mut T, src: *const T, count: u64) {
        for index in 0..count as usize {
            // SAFETY: the caller's promise.
            unsafe { dst.add(index).write_unaligned(src.add(index.wrapping_mul(STEP)).read_unaligned()) };
        }
    }

    /// # Safety
    /// `src` has `N` planes of `count` items, `plane` bytes apart, and `dst` has room for them all.
    unsafe fn interleave<T: Copy, const N: usize>(dst: *mut T, src: *const T, plane: u64, count: u64) {
        let planes: [_; N] = std::array::from_fn(|c| src.wrapping_byte_add(c.wrapping_mul(plane as usize)));
        for index in 0..count as usize {
            for (c, plane) in planes.into_iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe { dst.add(index.wrapping_mul(N)).add(c).write_unaligned(plane.add(index).read_unaligned()) };
            }
        }
    }
}

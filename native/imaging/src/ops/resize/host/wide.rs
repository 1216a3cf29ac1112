//! Resizes a picture of u16 or f32, in floats. A tap without weight is left out, so that a NaN there
//! does not spread.

use std::ops::Range;

use gpu_mat_core::{DType, Result, vectorised};

use super::super::plan::{Image, Plan};
use super::super::taps::Taps;
use super::prefetch;
use super::rows::Rows;
use crate::ops::element::{narrow, store};
use crate::scratch;

/// Where a source pixel is in its row, and its weight.
type Tap = (u64, f32);

/// # Safety
/// As for `super::resize`. The source's elements are aligned.
pub unsafe fn resize(
    plan: &Plan,
    (_, taps): (&Image, &[Taps; 2]),
    src: u64,
    dst: u64,
    band: Range<usize>,
) -> Result<()> {
    let run = match (plan.dtype, plan.shape[1]) {
        (DType::U16, 1) => typed::<u16, 1>,
        (DType::U16, 2) => typed::<u16, 2>,
        (DType::U16, 3) => typed::<u16, 3>,
        (DType::U16, _) => typed::<u16, 4>,
        (_, 1) => typed::<f32, 1>,
        (_, 2) => typed::<f32, 2>,
        (_, 3) => typed::<f32, 3>,
        (_, _) => typed::<f32, 4>,
    };
    // SAFETY: the caller's promise, and those are the plan's type and channels.
    unsafe { run(plan, taps, src, dst, band) }
}

/// # Safety
/// As for `resize`.
unsafe fn typed<T: Copy + Into<f32>, const C: usize>(
    plan: &Plan,
    [y, x]: &[Taps; 2],
    src: u64,
    dst: u64,
    band: Range<usize>,
) -> Result<()> {
    let (picture, recipe) = (&plan.pictures[0], &plan.recipe);
    let channels: [_; C] = std::array::from_fn(|c| recipe.channels[c] * picture.channel);
    let most = x.most().max(2);
    scratch::check((most * x.visible.len() * size_of::<Tap>()) as u64)?;
    let tap = |index: usize, tap: usize| {
        let sources = x.sources(index);
        let at = (sources.start + tap).min(sources.end - 1) as u64 * picture.column;
        (at, if tap < sources.len() { float(x.weights(tap)[index]) } else { 0.0 })
    };
    let taps: Vec<Tap> = (0..most * x.visible.len()).map(|it| tap(it / most, it % most)).collect();
    // Pillow keeps whole numbers between its two passes, and OpenCV does not.
    let is_whole = plan.dtype == DType::U16 && !recipe.filter.has_two_taps();
    let across = |row: usize, step: usize, out: &mut [[f32; C]]| {
        let (start, ahead) =
            (src + row as u64 * picture.row, (step as u64).wrapping_mul(picture.row));
        // SAFETY: the taps name only pixels of the picture, and the channels are its own.
        unsafe { mix::<T, C>([start, ahead], channels, (&taps, most), out) };
        if is_whole {
            out.as_flattened_mut()
                .iter_mut()
                .for_each(|it| *it = it.round_ties_even().clamp(0.0, 65_535.0));
        }
    };
    let (mut rows, size) = (Rows::new(y.most(), x.visible.len())?, plan.dtype.size());
    let mut pixels: Vec<[f32; C]> = scratch::zeroed(plan.shape[3] as usize)?;
    for row in band {
        if x.visible.len() < pixels.len() || !y.visible.contains(&row) {
            pixels.fill(std::array::from_fn(|c| recipe.pad[c]));
        }
        if y.visible.contains(&row) {
            let (j, sums) = (row - y.visible.start, pixels[x.visible.clone()].as_flattened_mut());
            sums.fill(-0.0);
            for (tap, source) in y.sources(j).enumerate() {
                let weight = float(y.weights(tap)[j]);
                if weight != 0.0 {
                    let source =
                        rows.get(source, |out| across(source, y.step_after(j), out)).as_flattened();
                    add(source, weight, sums);
                }
            }
        }
        let (start, [_, plane, _, step]) = (dst + row as u64 * plan.strides[2], plan.strides);
        // SAFETY: the channels, the row and the columns are within the output.
        unsafe {
            if step == C as u64 * size && (C == 1 || plane == size) {
                narrow(pixels.as_flattened().as_ptr(), start, plan.dtype, C * pixels.len());
                continue;
            }
            for (column, pixel) in (0..).zip(&pixels) {
                (0..).zip(pixel).for_each(|(c, &it)| {
                    store((start + c * plane + column * step) as _, plan.dtype, it)
                });
            }
        }
    }
    Ok(())
}

/// # Safety
/// Each tap and channel is an element's distance from `row`.
#[inline(always)]
unsafe fn mix_pixel<T: Copy + Into<f32>, const C: usize>(
    [row, ahead]: [u64; 2],
    channels: [u64; C],
    taps: &[Tap],
) -> [f32; C] {
    prefetch(row.wrapping_add(ahead).wrapping_add(taps[0].0) as _);
    let mut sums = [-0.0; C];
    for &(at, weight) in taps.iter().filter(|&&(_, weight)| weight != 0.0) {
        for (sum, channel) in sums.iter_mut().zip(channels) {
            // SAFETY: the caller's promise.
            *sum += unsafe { (row.wrapping_add(at).wrapping_add(channel) as *const T).read() }
                .into()
                * weight;
        }
    }
    sums
}

vectorised! {
    /// # Safety
    /// As for `mix_pixel`. Each pixel has `most` taps.
    unsafe fn mix<T: Copy + Into<f32>, const C: usize>(rows: [u64; 2], channels: [u64; C], taps: (&[Tap], usize), out: &mut [[f32; C]]) {
        let ((taps, most), packed) = (taps, std::array::from_fn(|c| (c * size_of::<T>()) as u64));
        // SAFETY: the caller's promise. The usual case has constants, which unroll its loops.
        unsafe {
            if most == 2 && channels == packed {
                for (pixel, taps) in out.iter_mut().zip(taps.as_chunks::<2>().0) {
                    *pixel = mix_pixel::<T, C>(rows, packed, taps);
                }
            } else {
                for (pixel, taps) in out.iter_mut().zip(taps.chunks_exact(most)) {
                    *pixel = mix_pixel::<T, C>(rows, channels, taps);
                }
            }
        }
    }

    fn add(row: &[f32], weight: f32, sums: &mut [f32]) {
        for (sum, value) in sums.iter_mut().zip(row) {
            *sum += value * weight;
        }
    }
}

fn float(weight: i32) -> f32 {
    f32::from_bits(weight.cast_unsigned())
}

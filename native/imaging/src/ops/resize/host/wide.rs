//! Resizes a picture of u16 or f32, in floats. A tap without weight is left out, so that a NaN there
//! does not spread.

use std::ops::Range;

use gpu_mat_core::{DType, Result};

use super::super::plan::{Image, Plan};
use super::super::taps::Taps;
use super::rows::Rows;
use crate::ops::element::{narrow, store};
use crate::scratch;

/// # Safety
/// As for `super::resize`. The source's elements are aligned.
pub unsafe fn resize(
    plan: &Plan,
    image: &Image,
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
    unsafe { run(plan, image, src, dst, band) }
}

/// # Safety
/// As for `resize`.
unsafe fn typed<T: Copy + Into<f32>, const C: usize>(
    plan: &Plan,
    image: &Image,
    src: u64,
    dst: u64,
    band: Range<usize>,
) -> Result<()> {
    let (picture, recipe) = (&plan.pictures[0], &plan.recipe);
    let [y, x] = image.fits.map(|fit| Taps::new(fit, recipe.filter, true));
    let (y, x) = (y?, x?);
    let channels: [_; C] = std::array::from_fn(|c| recipe.channels[c] * picture.channel);
    // For each output pixel: where each of its source pixels is in a row, and its weight.
    let mut taps: Vec<(u64, f32)> = Vec::new();
    let mut counts = scratch::zeroed(x.visible.len())?;
    scratch::check((x.most() * counts.len() * size_of::<(u64, f32)>()) as u64)?;
    for (index, count) in counts.iter_mut().enumerate() {
        let all = x
            .sources(index)
            .enumerate()
            .map(|(tap, at)| (at as u64 * picture.column, float(x.weights(tap)[index])));
        let before = taps.len();
        taps.extend(all.filter(|&(_, weight)| weight != 0.0));
        *count = taps.len() - before;
    }
    // Pillow keeps whole numbers between its two passes, and OpenCV does not.
    let is_whole = plan.dtype == DType::U16 && !recipe.filter.has_two_taps();
    let across = |row: usize, out: &mut [[f32; C]]| {
        let (starts, mut taps) =
            (channels.map(|it| src + it + row as u64 * picture.row), taps.iter());
        for (pixel, &count) in out.iter_mut().zip(&counts) {
            *pixel = taps.by_ref().take(count).fold([-0.0; C], |sums, &(at, weight)| {
                // SAFETY: the taps name only pixels of the picture, and the channels are its own.
                let value =
                    |c: usize| unsafe { (starts[c].wrapping_add(at) as *const T).read() }.into();
                std::array::from_fn(|c| sums[c] + value(c) * weight)
            });
        }
        if is_whole {
            out.as_flattened_mut()
                .iter_mut()
                .for_each(|it| *it = it.round_ties_even().clamp(0.0, 65_535.0));
        }
    };
    let (mut rows, size) = (Rows::new(y.most(), x.visible.len())?, plan.dtype.size());
    let mut pixels: Vec<[f32; C]> = scratch::zeroed(plan.shape[3] as usize)?;
    for row in band {
        pixels.fill(std::array::from_fn(|c| recipe.pad[c]));
        if y.visible.contains(&row) {
            let (j, sums) = (row - y.visible.start, pixels[x.visible.clone()].as_flattened_mut());
            sums.fill(-0.0);
            for (tap, source) in y.sources(j).enumerate() {
                let weight = float(y.weights(tap)[j]);
                if weight != 0.0 {
                    let source = rows.get(source, |out| across(source, out)).as_flattened();
                    sums.iter_mut().zip(source).for_each(|(sum, value)| *sum += value * weight);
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

fn float(weight: i32) -> f32 {
    f32::from_bits(weight.cast_unsigned())
}

//! Runs a plan on the CPU, one image per thread, with the same arithmetic as the kernels.

use std::borrow::Cow;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use gpu_mat_core::{DType, Result};

use super::plan::{Image, Plan};
use super::taps::Taps;
use super::yuv::Yuv;
use crate::cores::cores;
use crate::ops::element::{load, store};
use crate::scratch;

/// For the source rows of one output row. OpenCV's filters always need less.
const MOST_KEPT_BYTES: u64 = 8 << 20;

/// # Safety
/// The addresses are those of the mats that the plan was made from.
pub unsafe fn run(plan: &Plan, pictures: &[u64], dst: u64) -> Result<()> {
    if plan.wide {
        // SAFETY: the caller's promise.
        return unsafe { resize_wide(plan, pictures[0], dst) };
    }
    let next = AtomicUsize::new(0);
    let work = || loop {
        let index = next.fetch_add(1, Relaxed);
        let Some(image) = plan.images.get(index) else { return Ok(()) };
        let run = [resize::<1>, resize::<2>, resize::<3>, resize::<4>][plan.shape[1] as usize - 1];
        // SAFETY: each thread writes its own images' places in the batch.
        unsafe { run(plan, image, pictures[image.picture], dst + index as u64 * plan.strides[0])? };
    };
    thread::scope(|scope| {
        let helpers = (1..cores().min(plan.images.len()))
            .filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok());
        let helpers: Vec<_> = helpers.collect();
        work().and(
            helpers.into_iter().try_for_each(|helper| helper.join().expect("a resize panicked")),
        )
    })
}

/// # Safety
/// As for `run`, with `dst` at this image's place in the batch.
unsafe fn resize<const C: usize>(plan: &Plan, image: &Image, src: u64, dst: u64) -> Result<()> {
    if let Some(yuv) = plan.recipe.yuv.filter(|_| only_converts(plan, image)) {
        // SAFETY: the caller's promise.
        unsafe { convert::<C>(plan, image, yuv, src, dst) };
        return Ok(());
    }
    let ([y, x], recipe) = (&taps(plan, image)?, &plan.recipe);
    let picture = &plan.pictures[image.picture];
    let channels = recipe.channels.map(|channel| channel * picture.channel);
    let (two_taps, width) = (recipe.filter.has_two_taps(), x.visible.len());
    // Each source row, resized horizontally when it is first needed and dropped after its last use.
    let mut rows = std::collections::BTreeMap::<usize, Vec<[i32; C]>>::new();
    let resized = |row: usize| -> Vec<[i32; C]> {
        if let Some(yuv) = &recipe.yuv {
            let line = yuv.line(picture, row as u64);
            return across(x, two_taps, |column| {
                // SAFETY: the taps name only pixels of the frame.
                let rgb = unsafe { yuv.read((src, picture), line, column as u64) };
                std::array::from_fn(|c| rgb[recipe.channels[c] as usize])
            });
        }
        across(x, two_taps, |column| {
            let at = src + row as u64 * picture.row + column as u64 * picture.column;
            // SAFETY: the taps name only pixels of the picture, and the channels are its own.
            std::array::from_fn(|c| i32::from(unsafe { ((at + channels[c]) as *const u8).read() }))
        })
    };
    // A tall source and a wide output would make those far larger than either. Then none is kept, and
    // each is resized again for the few output rows that need it.
    let row_bytes = (width * size_of::<[i32; C]>()) as u64;
    let all_rows = u64::from(image.fits[0].most_sources(recipe.filter, 1)) * row_bytes;
    let keeps_rows = all_rows <= MOST_KEPT_BYTES;
    scratch::check(2 * row_bytes + if keeps_rows { all_rows } else { 0 })?;
    let mut levels = vec![[0; C]; width];
    for row in 0..plan.shape[2] as usize {
        let inside = y.visible.contains(&row);
        if inside {
            let j = row - y.visible.start;
            let sources = y.sources(j);
            rows = rows.split_off(&sources.start);
            for row in sources.clone().filter(|_| keeps_rows) {
                rows.entry(row).or_insert_with(|| resized(row));
            }
            if two_taps {
                let (pairs, weights) = (
                    rows[&sources.start].iter().zip(&rows[&(sources.end - 1)]),
                    [0, 1].map(|tap| y.weight(j, tap)),
                );
                for (level, (a, b)) in levels.iter_mut().zip(pairs) {
                    *level = std::array::from_fn(|c| {
                        (((a[c] * weights[0]) >> 16) + ((b[c] * weights[1]) >> 16) + 2) >> 2
                    });
                }
            } else {
                levels.fill([HALF; C]);
                for (tap, source) in sources.enumerate() {
                    let weight = y.weight(j, tap);
                    let row = rows.get(&source).map_or_else(|| resized(source).into(), Cow::from);
                    levels
                        .iter_mut()
                        .zip(&*row)
                        .for_each(|(sum, &pixel)| *sum = add(*sum, pixel, weight));
                }
                levels.iter_mut().for_each(|sum| *sum = sum.map(clip));
            }
        }
        for (c, &pad) in recipe.pad.iter().enumerate().take(C) {
            let start = dst + c as u64 * plan.strides[1] + row as u64 * plan.strides[2];
            for column in 0..plan.shape[3] as usize {
                let level = if inside && x.visible.contains(&column) {
                    levels[column - x.visible.start][c] as f32
                } else {
                    pad
                };
                // Exact in double precision, so this rounds as the kernel's fused operation does.
                let value = (f64::from(level) * f64::from(recipe.scale[c])
                    + f64::from(recipe.shift[c])) as f32;
                // SAFETY: the channel, row and column are within this image's place in the batch.
                unsafe { store(start + column as u64 * plan.strides[3], plan.dtype, value.into()) };
            }
        }
    }
    Ok(())
}

/// One source row, resized horizontally.
fn across<const C: usize>(
    x: &Taps,
    two_taps: bool,
    pixel: impl Fn(usize) -> [i32; C],
) -> Vec<[i32; C]> {
    let mix = |i| {
        let columns = x.sources(i);
        if two_taps {
            let a = pixel(columns.start);
            let b = if columns.len() == 1 { a } else { pixel(columns.end - 1) };
            return std::array::from_fn(|c| (a[c] * x.weight(i, 0) + b[c] * x.weight(i, 1)) >> 4);
        }
        columns
            .enumerate()
            .fold([HALF; C], |sum, (tap, column)| add(sum, pixel(column), x.weight(i, tap)))
            .map(clip)
    };
    (0..x.visible.len()).map(mix).collect()
}

/// Whether each output pixel is one pixel of the picture, with its levels unchanged.
fn only_converts(plan: &Plan, image: &Image) -> bool {
    let channels = plan.shape[1] as usize;
    plan.dtype == DType::U8
        && (0..channels).all(|c| (plan.recipe.scale[c], plan.recipe.shift[c]) == (1.0, 0.0))
        && image.fits.iter().all(|fit| (fit.from, fit.to, fit.corner) == (fit.frame, fit.frame, 0))
}

/// Turns a YUV frame into bytes several times as fast as `resize` would.
///
/// # Safety
/// As for `resize`, and `only_converts` holds.
unsafe fn convert<const C: usize>(plan: &Plan, image: &Image, yuv: Yuv, src: u64, dst: u64) {
    let (frame, [_, plane, down, across]) = (plan.pictures[image.picture], plan.strides);
    let ([top, left], channels) = (image.fits.map(|fit| fit.origin as u64), plan.recipe.channels);
    for row in 0..plan.shape[2] {
        let line = yuv.line(&frame, top + row);
        for column in 0..plan.shape[3] {
            // SAFETY: the pixel is in the frame's window.
            let rgb = unsafe { yuv.read((src, &frame), line, left + column) };
            for (c, &channel) in (0..).zip(&channels[..C]) {
                let at = dst + c * plane + row * down + column * across;
                // SAFETY: the channel, row and column are within this image's place in the batch.
                unsafe { (at as *mut u8).write(rgb[channel as usize] as u8) };
            }
        }
    }
}

/// # Safety
/// As for `run`. The source's elements are aligned.
unsafe fn resize_wide(plan: &Plan, src: u64, dst: u64) -> Result<()> {
    let (image, recipe) = (&plan.pictures[0], &plan.recipe);
    let [y, x] = &taps(plan, &plan.images[0])?;
    // Pillow keeps whole numbers between its two passes, and OpenCV does not.
    let whole = plan.dtype == DType::U16 && !recipe.filter.has_two_taps();
    let [_, channels, height, width] = plan.shape.map(|size| size as usize);
    for (c, row) in (0..channels).flat_map(|c| (0..height).map(move |row| (c, row))) {
        let plane = src + recipe.channels[c] * image.channel;
        let across = |row: u64, column: usize| {
            // SAFETY: the taps name only pixels of the image, and the channel is its own.
            let sum = mix(x, column, |at| unsafe {
                load(plane + row * image.row + at * image.column, plan.dtype) as f32
            });
            if whole { sum.round_ties_even().clamp(0.0, 65_535.0) } else { sum }
        };
        let start = dst + c as u64 * plan.strides[1] + row as u64 * plan.strides[2];
        for column in 0..width {
            let inside = y.visible.contains(&row) && x.visible.contains(&column);
            let value = if inside { mix(y, row, |at| across(at, column)) } else { recipe.pad[c] };
            // SAFETY: the channel, row and column are within the output.
            unsafe { store(start + column as u64 * plan.strides[3], plan.dtype, value.into()) };
        }
    }
    Ok(())
}

/// The value at a visible position of a wide image. A tap without weight is left out, so that a NaN
/// there does not spread.
fn mix(taps: &Taps, position: usize, value: impl Fn(u64) -> f32) -> f32 {
    let index = position - taps.visible.start;
    taps.sources(index).enumerate().fold(-0.0, |sum, (tap, at)| {
        let weight = f32::from_bits(taps.weight(index, tap).cast_unsigned());
        if weight == 0.0 { sum } else { sum + value(at as u64) * weight }
    })
}

fn taps(plan: &Plan, image: &Image) -> Result<[Taps; 2]> {
    let [y, x] = image.fits.map(|fit| Taps::new(fit, plan.recipe.filter, plan.wide));
    Ok([y?, x?])
}

const HALF: i32 = 1 << 21;

fn add<const C: usize>(sum: [i32; C], pixel: [i32; C], weight: i32) -> [i32; C] {
    std::array::from_fn(|c| sum[c].wrapping_add(pixel[c].wrapping_mul(weight)))
}

fn clip(sum: i32) -> i32 {
    (sum >> 22).clamp(0, 255)
}

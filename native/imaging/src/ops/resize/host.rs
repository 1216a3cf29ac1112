//! Runs a plan on the CPU, with the same arithmetic as the kernels. Each thread takes a band of an
//! image's rows. In between its steps, a row is one plane for each channel, so that loops vectorise.

mod output;
mod rows;
mod source;
mod wide;

use std::ops::Range;

use gpu_mat_core::{Result, cores, in_parallel, vectorised};
use parking_lot::Mutex;

use self::output::Output;
use self::rows::Rows;
use self::source::Source;
use super::plan::{Image, Plan};
use super::taps::{Filter, Taps};
use crate::scratch;

/// The pixels, read and written, that are worth another thread.
const GRAIN: u64 = 100_000;
const HALF: i32 = 1 << 21;

/// # Safety
/// The addresses are those of the mats that the plan was made from.
pub unsafe fn run(plan: &Plan, pictures: &[u64], dst: u64) -> Result<()> {
    let [count, _, height, width] = plan.shape;
    let read = plan.images.iter().map(|it| (it.fits[0].from * it.fits[1].from) as u64);
    let pixels = read.sum::<u64>() / count / 4 + height * width;
    // Neighbouring bands both resize the rows between them, so there are no more than the cores need.
    let bands = (cores() as u64).div_ceil(count).min(pixels / GRAIN).clamp(1, height);
    let failure = Mutex::new(Ok(()));
    in_parallel(count * bands, GRAIN * bands / pixels, |tasks| {
        for (index, band) in tasks.map(|task| (task / bands, task % bands)) {
            let image = &plan.images[index as usize];
            let rows = (band * height / bands) as usize..((band + 1) * height / bands) as usize;
            let resize = if plan.wide { wide::resize } else { resize };
            let (src, dst) = (pictures[image.picture], dst + index * plan.strides[0]);
            // SAFETY: each task writes its own rows of its own image's place in the batch.
            if let Err(error) = unsafe { resize(plan, image, src, dst, rows) } {
                *failure.lock() = Err(error);
            }
        }
    });
    failure.into_inner()
}

/// # Safety
/// As for `run`, with `dst` at this image's place in the batch.
unsafe fn resize(plan: &Plan, image: &Image, src: u64, dst: u64, band: Range<usize>) -> Result<()> {
    let keeps_size = image.fits.iter().all(|fit| fit.from == fit.to);
    let filter = if keeps_size { Filter::Nearest } else { plan.recipe.filter };
    let [y, x] = image.fits.map(|fit| Taps::new(fit, filter, false));
    let (y, x) = (y?, x?);
    // SAFETY: the caller's promise.
    let mut output = unsafe { Output::new(plan, dst, x.visible.clone())? };
    if x.visible.is_empty() {
        band.for_each(|row| output.write(row, None));
        return Ok(());
    }
    // SAFETY: the caller's promise, and the taps name only pixels of the picture.
    let mut source = unsafe { Source::new(plan, &plan.pictures[image.picture], src, &x)? };
    let len = plan.shape[1] as usize * x.visible.len();
    let mut rows = Rows::new(y.most(), len)?;
    let (mut levels, mut sums) = (scratch::zeroed(len)?, scratch::zeroed(len)?);
    for row in band {
        if !y.visible.contains(&row) {
            output.write(row, None);
            continue;
        }
        let j = row - y.visible.start;
        let sources = y.sources(j);
        if filter == Filter::Nearest {
            source.pick(sources.start, keeps_size, &mut levels);
        } else if filter == Filter::Linear {
            let ends = [sources.start, sources.end - 1];
            ends.iter().for_each(|&it| _ = rows.get(it, |out| source.mix_two(it, out)));
            mix_two(
                ends.map(|it| rows.kept(it)),
                [0, 1].map(|tap| y.weights(tap)[j] as u16),
                &mut levels,
            );
        } else {
            sums.fill(HALF);
            for (tap, it) in sources.enumerate() {
                add(rows.get(it, |out| source.mix_many(it, out)), y.weights(tap)[j], &mut sums);
            }
            finish(&sums, &mut levels);
        }
        output.write(row, Some(&levels));
    }
    Ok(())
}

vectorised! {
    fn mix_two(rows: [&[u16]; 2], weights: [u16; 2], levels: &mut [u8]) {
        let part = |value: u16, weight: u16| (u32::from(value).wrapping_mul(weight.into()) >> 16) as u16;
        for (level, (&a, &b)) in levels.iter_mut().zip(rows[0].iter().zip(rows[1])) {
            *level = (part(a, weights[0]).wrapping_add(part(b, weights[1])).wrapping_add(2) >> 2) as u8;
        }
    }

    fn add(row: &[u16], weight: i32, sums: &mut [i32]) {
        for (sum, &level) in sums.iter_mut().zip(row) {
            *sum = sum.wrapping_add(weight.wrapping_mul(level.into()));
        }
    }

    fn finish<T: From<u8>>(sums: &[i32], levels: &mut [T]) {
        for (level, sum) in levels.iter_mut().zip(sums) {
            *level = T::from((sum >> 22).clamp(0, 255) as u8);
        }
    }
}

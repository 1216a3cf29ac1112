//! Runs a plan on the CPU, with the same arithmetic as the kernels. Each thread takes a band of an
//! image's rows. In between its steps, a row is one plane for each channel, so that loops vectorise.

mod output;
mod rows;
mod source;
mod two_taps;
mod wide;

use std::ops::Range;

use gpu_mat_core::{Result, cores, in_pieces, vectorised};
use parking_lot::Mutex;

use self::output::Output;
use self::rows::Rows;
use self::source::Source;
use super::plan::{Image, Plan};
use super::taps::{Filter, Taps};
use super::yuv::{Columns, Pixels, Yuv};
use crate::scratch;

/// The pixels, read and written, that are worth another thread. A wide one counts as three.
const GRAIN: u64 = 100_000;
const HALF: i32 = 1 << 21;

/// # Safety
/// The addresses are those of the mats that the plan was made from.
pub unsafe fn run(plan: &Plan, pictures: &[u64], dst: u64) -> Result<()> {
    let [count, _, height, width] = plan.shape;
    let read = plan.images.iter().map(|it| pixels_read(plan, it));
    let pixels = (read.sum::<u64>() / count / 4 + height * width) * if plan.wide { 3 } else { 1 };
    let threads = (cores() as u64).div_ceil(count).min(pixels / GRAIN).clamp(1, height);
    // Neighbouring bands both resize the rows between them, which are few only with two taps.
    let per_thread = if threads > 1 && plan.recipe.filter.has_two_taps() { 4 } else { 1 };
    let per_thread = per_thread.min(height / threads);
    let bands = threads * per_thread;
    // Images of one size, and the bands of one image, share their taps.
    let is_uniform = plan.images.iter().all(|it| it.fits == plan.images[0].fits);
    let shared = is_uniform.then(|| taps(plan, &plan.images[0])).transpose()?;
    let band = |index: u64, band: u64| {
        let image = &plan.images[index as usize];
        let own = shared.is_none().then(|| taps(plan, image)).transpose()?;
        let taps = own.as_ref().or(shared.as_ref()).expect("one of the two");
        let rows = (band * height / bands) as usize..((band + 1) * height / bands) as usize;
        let resize = if plan.wide { wide::resize } else { resize };
        let (src, dst) = (pictures[image.picture], dst + index * plan.strides[0]);
        // SAFETY: each task writes its own rows of its own image's place in the batch.
        unsafe { resize(plan, (image, taps), src, dst, rows) }
    };
    let failure = Mutex::new(Ok(()));
    in_pieces(count * bands, GRAIN * threads / pixels, per_thread, |tasks| {
        if let Err(error) = tasks.into_iter().try_for_each(|task| band(task / bands, task % bands))
        {
            *failure.lock() = Err(error);
        }
    });
    failure.into_inner()
}

/// Two taps skip most of a picture that shrinks much, but load whole cache lines. YUV is read in whole rows.
fn pixels_read(plan: &Plan, Image { fits: [y, x], .. }: &Image) -> u64 {
    (match (plan.recipe.filter.has_two_taps(), plan.recipe.yuv) {
        (true, None) => y.from.min(2 * y.to) * x.from.min(16 * x.to),
        _ => y.from * x.from,
    }) as u64
}

fn keeps_size(image: &Image) -> bool {
    image.fits.iter().all(|fit| fit.from == fit.to)
}

fn filter(plan: &Plan, image: &Image) -> Filter {
    if keeps_size(image) { Filter::Nearest } else { plan.recipe.filter }
}

/// For y and x.
fn taps(plan: &Plan, image: &Image) -> Result<[Taps; 2]> {
    let [y, x] = image.fits.map(|fit| Taps::new(fit, filter(plan, image), plan.wide));
    Ok([y?, x?])
}

/// What a YUV frame needs if it is only turned into packed pixels, which takes one pass.
fn only_colours(plan: &Plan, image: &Image, [y, x]: [&Taps; 2]) -> Option<(Yuv, Columns, bool)> {
    let is_unpadded = [y, x].map(|it| it.visible.len() as u64) == plan.shape[2..];
    let yuv = plan.recipe.yuv.filter(|_| is_unpadded && keeps_size(image))?;
    let wanted = x.sources(0).start..x.sources(x.visible.len() - 1).end;
    let columns = yuv.columns(&plan.pictures[image.picture], wanted.clone());
    let is_bgr = output::packed_colours(plan).filter(|_| columns.are_pairs_of(wanted))?;
    Some((yuv, columns, is_bgr))
}

/// Starts to load memory that is needed soon. The CPU's own guesses end at each page.
#[inline(always)]
fn prefetch(_at: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch of any address has no effect but on speed.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_at.cast());
    }
}

/// # Safety
/// As for `run`, with `dst` at this image's place in the batch.
unsafe fn resize(
    plan: &Plan,
    (image, [y, x]): (&Image, &[Taps; 2]),
    src: u64,
    dst: u64,
    band: Range<usize>,
) -> Result<()> {
    let (keeps_size, filter) = (keeps_size(image), filter(plan, image));
    let picture = &plan.pictures[image.picture];
    if let Some((yuv, columns, is_bgr)) = only_colours(plan, image, [y, x]) {
        for row in band {
            let out = Pixels::Packed((dst + row as u64 * plan.strides[2]) as _, is_bgr);
            // SAFETY: the caller's promise, and the output's row is those columns, packed.
            unsafe { yuv.read((src, picture), y.sources(row).start as u64, &columns, out) };
        }
        return Ok(());
    }
    // SAFETY: the caller's promise.
    let mut output = unsafe { Output::new(plan, dst, x.visible.clone())? };
    if x.visible.is_empty() {
        band.for_each(|row| output.write(row, None));
        return Ok(());
    }
    // SAFETY: the caller's promise, and the taps name only pixels of the picture.
    let mut source = unsafe { Source::new(plan, picture, src, x)? };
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
        source.expect_step(y.step_after(j));
        if filter == Filter::Nearest {
            source.pick(sources.start, keeps_size, &mut levels);
        } else if filter == Filter::Linear {
            let (above, below) = (sources.start, sources.end - 1);
            rows.get(above, |out| source.mix_two(above, out));
            rows.get(below, |out| source.mix_two(below, out));
            let weights = [y.weights(0)[j] as u16, y.weights(1)[j] as u16];
            mix_two([rows.kept(above), rows.kept(below)], weights, &mut levels);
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

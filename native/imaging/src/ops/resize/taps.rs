//! Which source pixels make each output pixel along one axis, and with what weights. The
//! arithmetic is OpenCV's or Pillow's own, so that the results are too. A GPU works out its own,
//! in `direct.cuh` or in `describe` of `kernels.cu`.

use std::ops::Range;

use gpu_mat_core::Result;

use crate::scratch;

/// How pixels are mixed. `common.cuh` has these in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Filter {
    /// OpenCV's `INTER_NEAREST`.
    Nearest,
    /// OpenCV's `INTER_LINEAR`.
    Linear,
    /// Pillow's `BILINEAR`, which widens to antialias.
    PillowBilinear,
    /// Pillow's `BICUBIC`, which does too.
    PillowBicubic,
}

impl Filter {
    /// Whether each output pixel mixes two source pixels, with 11-bit weights. Otherwise it mixes
    /// any number of them, with 22-bit weights.
    pub(super) fn has_two_taps(self) -> bool {
        matches!(self, Self::Nearest | Self::Linear)
    }
}

/// One axis of one image: the `from` pixels at `origin` become `to`, the first of which is at
/// `corner` in a frame of `frame` pixels.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Fit {
    pub origin: i64,
    pub from: i64,
    pub to: i64,
    pub corner: i64,
    pub frame: i64,
}

impl Fit {
    /// The part of the frame that the image covers. The rest is padding.
    pub fn visible(self) -> Range<usize> {
        let [start, end] =
            [self.corner, self.corner + self.to].map(|edge| edge.clamp(0, self.frame) as usize);
        start..end
    }

    /// At least as many source pixels as any `outputs` neighbouring output pixels are made from.
    pub fn most_sources(self, filter: Filter, outputs: u32) -> u32 {
        let scale = self.from as f64 / self.to as f64;
        let span = match filter {
            Filter::Nearest | Filter::Linear => 1.0,
            Filter::PillowBilinear => 2.0 * scale.max(1.0),
            Filter::PillowBicubic => 4.0 * scale.max(1.0),
        };
        (f64::from(outputs - 1) * scale + span).ceil() as u32 + 1
    }
}

/// A tap is one source pixel that contributes to an output pixel. `table` has a column for each
/// visible output pixel. Its rows are the first tap's position, the number of taps, and then the
/// weight of each tap: in fixed point for `u8` images, and the bits of an `f32` for wide ones.
pub(super) struct Taps {
    pub visible: Range<usize>,
    table: Vec<i32>,
    most: usize,
}

impl Taps {
    pub fn new(fit: Fit, filter: Filter, wide: bool) -> Result<Self> {
        let (visible, mut weights) = (fit.visible(), Vec::new());
        let len = visible.len();
        let mut table = Vec::new();
        scratch::grow(&mut table, (2 + fit.most_sources(filter, 1) as usize) * len)?;
        let entry = |&weight: &f64| match (wide, filter.has_two_taps()) {
            (true, _) => (weight as f32).to_bits().cast_signed(),
            (false, true) => (weight * 2048.0).round_ties_even() as i32,
            (false, false) => (weight * f64::from(1 << 22)).round() as i32,
        };
        for (index, at) in visible.clone().enumerate() {
            weights.clear();
            let (first, count) = if filter.has_two_taps() {
                opencv(fit, filter, wide, at as i64 - fit.corner, &mut weights)
            } else {
                pillow(fit, filter, at as i64 - fit.corner, &mut weights)
            };
            (table[index], table[len + index]) = ((fit.origin + first) as i32, count as i32);
            for (tap, weight) in weights.iter().enumerate() {
                table[(2 + tap) * len + index] = entry(weight);
            }
        }
        let most = table[len..2 * len].iter().max().map_or(0, |&count| count as usize);
        Ok(Self { visible, table, most })
    }

    /// The source pixels that make an output pixel. `index` counts from the first visible one.
    pub fn sources(&self, index: usize) -> Range<usize> {
        let first = self.table[index] as usize;
        first..first + self.table[self.visible.len() + index] as usize
    }

    /// How far the next output pixel's sources are from this one's, and at least its two taps.
    pub fn step_after(&self, index: usize) -> usize {
        let next = (index + 1).min(self.visible.len() - 1);
        (self.sources(next).start - self.sources(index).start).max(2)
    }

    /// The most taps that a pixel has.
    pub fn most(&self) -> usize {
        self.most
    }

    /// The weight of one tap for each output pixel. It is 0 for a pixel with fewer taps.
    pub fn weights(&self, tap: usize) -> &[i32] {
        &self.table[(2 + tap) * self.visible.len()..][..self.visible.len()]
    }
}

/// At an edge the count is 1, and both weights apply to that pixel. A wide image takes it whole.
fn opencv(
    fit: Fit,
    filter: Filter,
    wide: bool,
    position: i64,
    weights: &mut Vec<f64>,
) -> (i64, i64) {
    let scale = 1.0 / (fit.to as f64 / fit.from as f64);
    let (left, fraction) = if filter == Filter::Nearest {
        ((position as f64 * scale) as i64, 0.0)
    } else {
        let centre = ((position as f64 + 0.5) * scale - 0.5) as f32;
        (centre.floor() as i64, centre - centre.floor())
    };
    let inside = |pixel: i64| pixel.clamp(0, fit.from - 1);
    let (first, last) = (inside(left), inside(left + i64::from(fraction > 0.0)));
    let fraction = if wide && first == last { 0.0 } else { fraction };
    weights.extend([f64::from(1.0 - fraction), fraction.into()]);
    (first, last - first + 1)
}

fn pillow(fit: Fit, filter: Filter, position: i64, weights: &mut Vec<f64>) -> (i64, i64) {
    let scale = fit.from as f64 / fit.to as f64;
    let (width, cubic) = (scale.max(1.0), filter == Filter::PillowBicubic);
    let (centre, reach) =
        ((position as f64 + 0.5) * scale, if cubic { 2.0 * width } else { width });
    let [first, end] =
        [centre - reach, centre + reach].map(|edge| ((edge + 0.5) as i64).clamp(0, fit.from));
    weights.extend((first..end).map(|pixel| {
        match ((pixel as f64 - centre + 0.5) * (1.0 / width)).abs() {
            x if x < 1.0 && cubic => (1.5 * x - 2.5) * x * x + 1.0,
            x if x < 2.0 && cubic => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
            x if x < 1.0 => 1.0 - x,
            _ => 0.0,
        }
    }));
    let sum: f64 = weights.iter().sum();
    weights.iter_mut().for_each(|weight| *weight /= sum);
    (first, end - first)
}

//! Which source pixels make each output pixel along one axis, and with what weights. The
//! arithmetic is OpenCV's or Pillow's own, so that the results are too.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

/// How many tables are kept, and the most entries in one that is: 16 MiB in all.
const KEPT: usize = 64;
const KEPT_ENTRIES: usize = 1 << 16;

/// How pixels are mixed.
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

/// One axis of one image: `from` pixels become `to`, the first of which is at `corner` in a frame
/// of `frame` pixels.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Fit {
    pub from: i64,
    pub to: i64,
    pub corner: i64,
    pub frame: i64,
}

/// A tap is one source pixel that contributes to an output pixel. `table` has a column for each
/// visible output pixel. Its rows are the first tap's position, the number of taps, and then the
/// weight of each tap.
pub(super) struct Taps {
    /// The part of the frame that the image covers. The rest is padding.
    pub visible: Range<usize>,
    pub table: Vec<i32>,
}

impl Taps {
    /// Reuses a recent table if it can. Making one takes as long as the rest of a call, and the
    /// frames of a video all need the same one.
    pub fn get(fit: Fit, filter: Filter) -> Arc<Self> {
        static RECENT: Mutex<BTreeMap<(Fit, Filter), Arc<Taps>>> = Mutex::new(BTreeMap::new());
        if let Some(known) = RECENT.lock().get(&(fit, filter)) {
            return known.clone();
        }
        let (taps, mut recent) = (Arc::new(Self::new(fit, filter)), RECENT.lock());
        if recent.len() == KEPT {
            recent.clear();
        }
        if taps.table.len() <= KEPT_ENTRIES {
            recent.insert((fit, filter), taps.clone());
        }
        taps
    }

    fn new(fit: Fit, filter: Filter) -> Self {
        let [start, end] = [fit.corner, fit.corner + fit.to].map(|edge| edge.clamp(0, fit.frame));
        let (len, mut table, mut weights) = ((end - start) as usize, Vec::new(), Vec::new());
        for (index, position) in (start - fit.corner..end - fit.corner).enumerate() {
            weights.clear();
            let (first, count) = if filter.has_two_taps() {
                opencv(fit, filter, position, &mut weights)
            } else {
                pillow(fit, filter, position, &mut weights)
            };
            table.resize(table.len().max((2 + weights.len()) * len), 0);
            let column = [first as i32, count as i32]
                .into_iter()
                .chain(weights.iter().map(|&weight| weight as i32));
            column.enumerate().for_each(|(row, value)| table[row * len + index] = value);
        }
        Self { visible: start as usize..end as usize, table }
    }

    /// The source pixels that make an output pixel. `index` counts from the first visible one.
    pub fn sources(&self, index: usize) -> Range<usize> {
        let first = self.table[index] as usize;
        first..first + self.table[self.visible.len() + index] as usize
    }

    pub fn weight(&self, index: usize, tap: usize) -> i32 {
        self.table[(2 + tap) * self.visible.len() + index]
    }
}

/// At an edge the count is 1, and both weights apply to that pixel.
fn opencv(fit: Fit, filter: Filter, position: i64, weights: &mut Vec<f64>) -> (i64, i64) {
    let scale = 1.0 / (fit.to as f64 / fit.from as f64);
    let (left, fraction) = if filter == Filter::Nearest {
        ((position as f64 * scale) as i64, 0.0)
    } else {
        let centre = ((position as f64 + 0.5) * scale - 0.5) as f32;
        (centre.floor() as i64, centre - centre.floor())
    };
    weights.extend(
        [1.0 - fraction, fraction].map(|weight| f64::from((weight * 2048.0).round_ties_even())),
    );
    let [first, last] =
        [left, left + i64::from(fraction > 0.0)].map(|pixel| pixel.clamp(0, fit.from - 1));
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
    weights.iter_mut().for_each(|weight| *weight = (*weight / sum * f64::from(1 << 22)).round());
    (first, end - first)
}

//! Pads, normalises and stores an image's rows.

use std::ops::Range;

use gpu_mat_core::{DType, Result, interleave, vectorised};

use super::super::plan::Plan;
use crate::ops::element::{narrow, store};
use crate::scratch;

/// A row is stored as one run of interleaved channels, or as a run for each channel. The vectors
/// have an item for each element of a row, run after run.
pub struct Output<'a> {
    plan: &'a Plan,
    dst: u64,
    /// The channels in a run, and the bytes from one of its elements to the next.
    together: usize,
    step: u64,
    /// The elements of a run that are not padding.
    visible: Range<usize>,
    /// Whether the levels are stored as they are.
    is_plain: bool,
    scales: Vec<f32>,
    shifts: Vec<f32>,
    padding: Vec<f32>,
    values: Vec<f32>,
    interleaved: Vec<u8>,
}

impl<'a> Output<'a> {
    /// # Safety
    /// `dst` is an image's place in the plan's batch, and nothing else writes the rows that this does.
    pub unsafe fn new(plan: &'a Plan, dst: u64, visible: Range<usize>) -> Result<Self> {
        let ([_, channels, _, width], recipe) = (plan.shape.map(|it| it as usize), &plan.recipe);
        let size = plan.dtype.size();
        let is_interleaved = (plan.strides[1], plan.strides[3]) == (size, channels as u64 * size);
        let (together, step) = if is_interleaved { (channels, size) } else { (1, plan.strides[3]) };
        let each = |values: [f32; 4]| -> Vec<f32> {
            let runs = values[..channels].chunks(together).map(|it| it.repeat(width));
            runs.collect::<Vec<_>>().concat()
        };
        let is_plain = keeps_levels(plan) && step == 1;
        let factors = |values| if is_plain { Vec::new() } else { each(values) };
        Ok(Self {
            plan,
            dst,
            together,
            step,
            visible: visible.start * together..visible.end * together,
            is_plain,
            scales: factors(recipe.scale),
            shifts: factors(recipe.shift),
            padding: each(
                [0, 1, 2, 3].map(|c| recipe.pad[c].mul_add(recipe.scale[c], recipe.shift[c])),
            ),
            values: scratch::zeroed(visible.len() * together)?,
            interleaved: scratch::zeroed(visible.len() * together)?,
        })
    }

    /// `levels` has a plane for each channel. Without it, the whole row is padding.
    pub fn write(&mut self, row: usize, levels: Option<&[u8]>) {
        let (channels, width) = (self.plan.shape[1] as usize, self.plan.shape[3] as usize);
        let (len, visible) = (width * self.together, levels.map_or(0..0, |_| self.visible.clone()));
        for run in 0..channels / self.together {
            let start =
                self.dst + run as u64 * self.plan.strides[1] + row as u64 * self.plan.strides[2];
            let (at, padding) = (
                |index: usize| start + index as u64 * self.step,
                &self.padding[run * len..][..len],
            );
            self.put(start, &padding[..visible.start]);
            self.put(at(visible.end), &padding[visible.end..]);
            let Some(levels) = levels else { continue };
            let (to, levels) = (at(visible.start), &levels[run * visible.len()..][..visible.len()]);
            let pixels = (visible.len() / self.together) as u64;
            let mixed = if self.is_plain { to } else { self.interleaved.as_mut_ptr() as u64 };
            if self.is_plain || self.together > 1 {
                // SAFETY: the levels are that many planes, and either place has room for a run.
                unsafe { interleave(mixed, levels.as_ptr() as u64, self.together as u64, pixels) };
            }
            if self.is_plain {
                continue;
            }
            let levels = if self.together > 1 { &self.interleaved } else { levels };
            let part = run * len + visible.start..run * len + visible.end;
            let factors = [&self.scales[part.clone()], &self.shifts[part]];
            let is_direct = (self.plan.dtype, self.step) == (DType::F32, 4);
            // SAFETY: either place has room for a run of floats, and is aligned.
            unsafe {
                normalise(
                    levels,
                    factors,
                    if is_direct { to as _ } else { self.values.as_mut_ptr() },
                )
            };
            if !is_direct {
                self.put(to, &self.values);
            }
        }
    }

    fn put(&self, at: u64, values: &[f32]) {
        let dtype = self.plan.dtype;
        if values.is_empty() {
            return;
        }
        // SAFETY: `write` passes only parts of a run, and the promise to `new` covers those.
        unsafe {
            if self.step == dtype.size() {
                return narrow(values.as_ptr(), at, dtype, values.len());
            }
            (0..)
                .zip(values)
                .for_each(|(index, &value)| store((at + index * self.step) as _, dtype, value));
        }
    }
}

fn keeps_levels(Plan { recipe, shape, dtype, .. }: &Plan) -> bool {
    let is_unscaled = |c: usize| (recipe.scale[c], recipe.shift[c]) == (1.0, 0.0);
    *dtype == DType::U8 && (0..shape[1] as usize).all(is_unscaled)
}

/// If the output's rows are the bytes of RGB or of BGR pixels as they are, whether it is BGR.
pub fn packed_colours(plan: &Plan) -> Option<bool> {
    let is_packed =
        keeps_levels(plan) && (plan.shape[1], plan.strides[1], plan.strides[3]) == (3, 1, 3);
    match plan.recipe.channels {
        [first @ (0 | 2), 1, last, _] if is_packed && first + last == 2 => Some(first == 2),
        _ => None,
    }
}

vectorised! {
    /// # Safety
    /// `out` has room for as many values as there are levels.
    unsafe fn normalise(levels: &[u8], factors: [&[f32]; 2], out: *mut f32) {
        let (scales, shifts) = (&factors[0][..levels.len()], &factors[1][..levels.len()]);
        for index in 0..levels.len() {
            // SAFETY: the caller's promise.
            unsafe { out.add(index).write(f32::from(levels[index]).mul_add(scales[index], shifts[index])) };
        }
    }
}

//! Keeps the source rows that have been resized across, for the next output rows that need them.

use bytemuck::Zeroable;
use gpu_mat_core::Result;

use crate::scratch;

/// A tall source and a wide output would make the rows far larger than either. Past this size, a row
/// is resized again for each of the few output rows that need it.
const MOST_BYTES: usize = 8 << 20;

pub struct Rows<T> {
    /// The row that each slot has.
    numbers: Vec<Option<usize>>,
    values: Vec<T>,
    len: usize,
}

impl<T: Zeroable> Rows<T> {
    /// It has room for two neighbours at least.
    pub fn new(wanted: usize, len: usize) -> Result<Self> {
        let slots = wanted.min(MOST_BYTES / size_of::<T>() / len.max(1)).max(2);
        Ok(Self { numbers: vec![None; slots], values: scratch::zeroed(slots * len)?, len })
    }

    pub fn get(&mut self, row: usize, make: impl FnOnce(&mut [T])) -> &[T] {
        let slot = row % self.numbers.len();
        if self.numbers[slot].replace(row) != Some(row) {
            make(&mut self.values[slot * self.len..][..self.len]);
        }
        self.kept(row)
    }

    /// A row that `get` has just given, or its neighbour before that.
    pub fn kept(&self, row: usize) -> &[T] {
        &self.values[row % self.numbers.len() * self.len..][..self.len]
    }
}

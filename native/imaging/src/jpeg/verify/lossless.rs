//! A lossless scan. Each of its codes is one sample, so following them decodes it too.

use std::ops::Range;

use super::huffman::{Bits, Table};

/// How a scan's samples are coded.
pub struct Coding<'a> {
    /// For each component of the scan, its place in a pixel and its codes.
    pub members: Vec<(usize, &'a Table)>,
    pub channels: usize,
    pub width: usize,
    /// From 1 to 7.
    pub predictor: u8,
    /// How many low bits each sample lacks.
    pub shift: u8,
}

impl Coding<'_> {
    /// Decodes the pixels of one restart interval, which begins a row.
    pub fn read<'a>(
        &self,
        mut bits: Bits<'a>,
        range: Range<usize>,
        out: &mut [u8],
    ) -> Option<Bits<'a>> {
        let (pixel, row) = (self.channels, self.channels * self.width);
        for index in range.clone() {
            for &(channel, table) in &self.members {
                let at = index * pixel + channel;
                let before = |distance: usize| i32::from(out[at - distance] >> self.shift);
                let expected = match (index - range.start < self.width, index % self.width == 0) {
                    (true, true) => 128 >> self.shift,
                    (true, false) => before(pixel),
                    (false, true) => before(row),
                    (false, false) => self.predict(before(pixel), before(row), before(row + pixel)),
                };
                out[at] = ((expected + difference(&mut bits, table)?) << self.shift) as u8;
            }
        }
        (bits.left() >= 0).then_some(bits)
    }

    fn predict(&self, left: i32, above: i32, corner: i32) -> i32 {
        match self.predictor {
            1 => left,
            2 => above,
            3 => corner,
            4 => left + above - corner,
            5 => left + ((above - corner) >> 1),
            6 => above + ((left - corner) >> 1),
            _ => (left + above) >> 1,
        }
    }
}

fn difference(bits: &mut Bits, table: &Table) -> Option<i32> {
    let (len, size) = table.peek(bits).filter(|&(_, size)| size < 16)?;
    bits.skip(len);
    let value = bits.take(size) as i32;
    // A leading zero marks a negative number.
    Some(if value < (1 << size) >> 1 { value + 1 - (1 << size) } else { value })
}

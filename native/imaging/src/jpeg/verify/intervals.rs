//! A scan's coded data, which restart markers divide.

use std::cell::Cell;
use std::ops::Range;

use gpu_mat_core::Result;

use super::huffman::Bits;
use super::machine::Machine;
use super::quick::{self, Span};
use crate::jpeg::header::invalid;

/// A thread keeps a buffer up to this size, since fresh pages cost as much as reading them.
const KEPT_BYTES: usize = 8 << 20;

thread_local!(static BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });

pub struct Intervals {
    /// Without markers and stuffed bytes, and then padded.
    data: Vec<u8>,
    spans: Vec<Span>,
    /// Where the marker after the scan is.
    pub end: usize,
    /// Whether its restart markers count up, and nothing but coded data lies between them.
    pub regular: bool,
}

impl Intervals {
    /// Of the scan whose data starts at `start`, and which restarts after each `interval` units.
    pub fn new(bytes: &[u8], start: usize, units: usize, interval: usize) -> Result<Self> {
        let mut it = Self { data: BUFFER.take(), spans: Vec::new(), end: start, regular: true };
        it.data.clear();
        it.data.reserve(bytes.len() - start + quick::PADDING);
        for (index, first) in (0..units).step_by(interval).enumerate() {
            let (from, last) = (it.data.len(), first + interval >= units);
            let fill = unstuff(bytes, &mut it.end, &mut it.regular, |run| it.data.extend(run));
            it.spans.push(Span { bytes: from..it.data.len(), units: interval.min(units - first) });
            if !last {
                let Some(&marker @ 0xd0..=0xd7) = bytes.get(it.end + 1) else {
                    return Err(invalid("it is truncated or damaged: a restart marker is missing"));
                };
                it.end += 2;
                it.regular &= fill == 0 && usize::from(marker & 7) == index % 8;
            }
        }
        it.data.resize(it.data.len() + quick::PADDING, 0);
        Ok(it)
    }

    /// The bytes of coded data.
    pub fn len(&self) -> usize {
        self.data.len() - quick::PADDING
    }

    /// The first interval's data.
    pub fn first(&self) -> Bits<'_> {
        Bits::new(&self.data[self.spans[0].bytes.clone()])
    }

    /// See [`quick::proves`].
    pub fn is_proved_by(&self, machine: &Machine) -> bool {
        quick::proves(machine, &self.data, &self.spans)
    }

    /// `step` reads these units from one interval's bits, and gives back the rest.
    pub fn each(
        &mut self,
        mut step: impl FnMut(Bits<'_>, Range<usize>) -> Option<Bits<'_>>,
    ) -> Result<()> {
        let mut first = 0;
        for (index, span) in self.spans.iter().enumerate() {
            let rest = step(Bits::new(&self.data[span.bytes.clone()]), first..first + span.units)
                .ok_or_else(|| invalid("its data is truncated or damaged"))?;
            self.regular &= rest.left() < 8 || index + 1 == self.spans.len();
            first += span.units;
        }
        Ok(())
    }
}

impl Drop for Intervals {
    fn drop(&mut self) {
        if self.data.capacity() <= KEPT_BYTES {
            BUFFER.set(std::mem::take(&mut self.data));
        }
    }
}

/// Gives `copy` the data from `at` up to the next marker, without its stuffed bytes, and moves `at` to
/// that marker. Returns the fill bytes before it. Fill bytes within the data clear `regular`.
#[inline]
pub fn unstuff(
    bytes: &[u8],
    at: &mut usize,
    regular: &mut bool,
    mut copy: impl FnMut(&[u8]),
) -> usize {
    loop {
        let rest = &bytes[*at..];
        let plain = memchr::memchr(0xff, rest).unwrap_or(rest.len());
        let fill = rest[plain..].iter().skip(1).take_while(|&&byte| byte == 0xff).count();
        if rest.get(plain + fill + 1) != Some(&0) {
            copy(&rest[..plain]);
            *at += plain + fill;
            return fill;
        }
        copy(&rest[..=plain]);
        *at += plain + fill + 2;
        *regular &= fill == 0;
    }
}

//! BMP: plain, with bit fields, or in runs.

use gpu_mat_core::Result;

use super::reader::{Reader, Rgb, invalid, number, packed, palette, truncated};
use crate::scratch;

const FILE_HEADER: usize = 14;
const OS2_HEADER: usize = 12;

pub struct Bmp<'a> {
    size: [u64; 2],
    is_top_down: bool,
    bits: usize,
    coding: Coding,
    colours: [Rgb; 256],
    data: &'a [u8],
}

#[derive(Clone, Copy, PartialEq)]
enum Coding {
    Indices,
    Runs,
    /// The bits of red, green and blue in each pixel.
    Masks([u64; 3]),
}

const BGR: Coding = Coding::Masks([0xff_0000, 0xff00, 0xff]);

impl<'a> Bmp<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self> {
        let field = |at, len| number(bytes, at, len);
        let header = field(FILE_HEADER, 4)? as usize;
        let (width, height, bits, compression, count, entry) = match header {
            OS2_HEADER => (field(18, 2)?, field(20, 2)?, field(24, 2)?, 0, 0, 3),
            40..=124 => {
                (field(18, 4)?, field(22, 4)?, field(28, 2)?, field(30, 4)?, field(46, 4)?, 4)
            }
            _ => return Err(invalid(format!("no version has a header of {header} bytes"))),
        };
        let (height, bits, mut end) = (height as i32, bits as usize, FILE_HEADER + header);
        let coding = match (compression, bits) {
            (0, 1 | 2 | 4 | 8) => Coding::Indices,
            (1, 8) | (2, 4) => Coding::Runs,
            (0, 16) => Coding::Masks([0x7c00, 0x3e0, 0x1f]),
            (0, 24 | 32) => BGR,
            (3 | 6, 16 | 24 | 32) => {
                end = end.max(66);
                let masks = [field(54, 4)?, field(58, 4)?, field(62, 4)?];
                if masks == [0; 3] { BGR } else { Coding::Masks(masks) }
            }
            _ => return Err(invalid(format!("it has compression {compression} and {bits} bits"))),
        };
        let count = if bits > 8 {
            0
        } else if count == 0 {
            1 << bits
        } else {
            count as usize
        };
        let entries = bytes.get(end..).unwrap_or_default().chunks_exact(entry).take(count);
        // Some writers leave the offset out, or do not count the palette in it.
        let start =
            Some(field(10, 4)? as usize).filter(|&it| it > end).unwrap_or(end + count * entry);
        Ok(Self {
            size: [height.unsigned_abs().into(), width],
            is_top_down: height < 0,
            bits,
            coding,
            colours: palette(entries.map(|bgr| [bgr[2], bgr[1], bgr[0]])),
            data: bytes.get(start..).ok_or_else(truncated)?,
        })
    }

    /// An index for each pixel. Those that the runs skip have the first colour.
    fn expand_runs(&self, height: usize, width: usize) -> Result<Vec<u8>> {
        let (mut indices, mut data) = (scratch::zeroed(height * width)?, self.data);
        let mut take = |len: usize| data.split_off(..len).ok_or_else(truncated);
        let (mut y, mut x, in_a_byte) = (0, 0, 8 / self.bits);
        while y < height - 1 || y < height && x < width {
            let (count, values, period) = match *take(2)? {
                [0, 1] => break,
                [0, code @ (0 | 2)] => {
                    let step = if code == 2 { take(2)? } else { &[0, 1] };
                    (y, x) = (
                        y + usize::from(step[1]),
                        if code == 2 { x + usize::from(step[0]) } else { 0 },
                    );
                    continue;
                }
                [0, count] => {
                    let len = usize::from(count).div_ceil(in_a_byte);
                    let values = take(len)?;
                    let _padding = take(len % 2);
                    (count, values, usize::MAX)
                }
                [count, ref value @ ..] => (count, value, in_a_byte),
                [] => unreachable!(),
            };
            let run = indices[y * width..][..width].iter_mut().skip(x).take(count.into());
            run.enumerate().for_each(|(at, index)| *index = packed(values, at % period, self.bits));
            x += usize::from(count);
        }
        Ok(indices)
    }
}

impl Reader for Bmp<'_> {
    fn size(&self) -> [u64; 2] {
        self.size
    }

    fn working_bytes(&self) -> u64 {
        if self.coding == Coding::Runs { self.size.iter().product() } else { 0 }
    }

    fn read(&mut self, pixels: &mut [Rgb]) -> Result<()> {
        let [height, width] = self.size.map(|side| side as usize);
        let runs =
            (self.coding == Coding::Runs).then(|| self.expand_runs(height, width)).transpose()?;
        let (data, bits, stride) = match &runs {
            Some(indices) => (&indices[..], 8, width),
            None => (self.data, self.bits, (width * self.bits).div_ceil(32) * 4),
        };
        // The last row needs no padding.
        if data.len() < (height - 1) * stride + (width * bits).div_ceil(8) {
            return Err(truncated());
        }
        for (y, stored) in data.chunks(stride).take(height).enumerate() {
            let y = if self.is_top_down { y } else { height - 1 - y };
            let row = pixels[y * width..][..width].iter_mut();
            let values = || stored.chunks_exact(bits / 8);
            match self.coding {
                BGR if bits == 24 => reversed(stored.as_chunks().0, row.into_slice()),
                BGR if bits > 16 => {
                    row.zip(values()).for_each(|(it, bgr)| *it = [bgr[2], bgr[1], bgr[0]])
                }
                Coding::Masks(masks) => row.zip(values()).try_for_each(|(pixel, value)| {
                    number(value, 0, value.len())
                        .map(|value| *pixel = masks.map(|it| level(value, it)))
                })?,
                _ => row.enumerate().for_each(|(x, pixel)| {
                    *pixel = self.colours[usize::from(packed(stored, x, bits))];
                }),
            }
        }
        Ok(())
    }
}

gpu_mat_core::vectorised! {
    fn reversed(stored: &[[u8; 3]], row: &mut [Rgb]) {
        for (pixel, bgr) in row.iter_mut().zip(stored) {
            *pixel = [bgr[2], bgr[1], bgr[0]];
        }
    }
}

/// Scaled to 8 bits, and rounded down as Pillow does it.
fn level(value: u64, mask: u64) -> u8 {
    ((value & mask) * 255).checked_div(mask).unwrap_or(0) as u8
}

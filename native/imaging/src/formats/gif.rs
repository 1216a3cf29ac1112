//! The first frame of a GIF.

use gpu_mat_core::Result;
use weezl::{BitOrder, LzwStatus, decode::Decoder};

use super::reader::{Reader, Rgb, invalid, number, palette, truncated};
use crate::scratch;

const GRAPHIC_CONTROL: u64 = 0xf9;
/// For the tables of codes.
const DECODER_BYTES: u64 = 64 << 10;

pub struct Gif<'a> {
    /// Each of these is down and then across. A frame may reach past the screen, and so widen it.
    screen: [u64; 2],
    corner: [u64; 2],
    frame: [u64; 2],
    colours: Option<&'a [Rgb]>,
    /// The index around the frame.
    background: u8,
    is_interlaced: bool,
    /// From the size of the first codes on.
    data: &'a [u8],
}

impl<'a> Gif<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self> {
        let pair = |at| Result::<_>::Ok([number(bytes, at + 2, 2)?, number(bytes, at, 2)?]);
        let colours = |flags: u64, at: &mut usize| {
            let len = if flags & 0x80 == 0 { 0 } else { 6 << (flags & 7) };
            let colours = bytes.get(*at..*at + len).ok_or_else(truncated)?.as_chunks().0;
            *at += len;
            Result::<_>::Ok(Some(colours).filter(|it| !it.is_empty()))
        };
        let (mut at, mut background) = (13, 0);
        let global = colours(number(bytes, 10, 1)?, &mut at)?;
        loop {
            at += 1;
            match number(bytes, at - 1, 1)? as u8 {
                b',' => break,
                b';' => return Err(invalid("it has no frame")),
                b'!' => {
                    let label = number(bytes, at, 1)?;
                    if let (GRAPHIC_CONTROL, Some(&[flags, _, _, clear, ..])) =
                        (label, blocks(&bytes[at + 1..]).next())
                        && flags & 1 != 0
                    {
                        background = clear;
                    }
                    at += 2 + blocks(&bytes[at + 1..]).map(|it| 1 + it.len()).sum::<usize>();
                }
                _spare => {}
            }
        }
        let (corner, frame, flags) = (pair(at)?, pair(at + 4)?, number(bytes, at + 8, 1)?);
        at += 9;
        let (colours, is_interlaced) = (colours(flags, &mut at)?.or(global), flags & 0x40 != 0);
        let (screen, data) = (pair(6)?, &bytes[at..]);
        Ok(Self { screen, corner, frame, colours, background, is_interlaced, data })
    }

    fn indices(&self) -> Result<Vec<u8>> {
        let (&bits, data) = self.data.split_first().ok_or_else(truncated)?;
        if bits > 11 || self.frame.contains(&0) {
            return Err(invalid("its frame is malformed"));
        }
        let mut indices = scratch::zeroed(self.frame.iter().product::<u64>() as usize)?;
        let (mut decoder, mut filled) = (Decoder::new(BitOrder::Lsb, bits), 0);
        for mut block in blocks(data) {
            loop {
                let step = decoder.decode_bytes(block, &mut indices[filled..]);
                (block, filled) = (&block[step.consumed_in..], filled + step.consumed_out);
                match step.status {
                    _ if filled == indices.len() => return Ok(indices),
                    Ok(LzwStatus::Done) => return Err(truncated()),
                    Ok(_) if step.consumed_in + step.consumed_out == 0 => break,
                    Ok(_) => {}
                    Err(error) => return Err(invalid(error)),
                }
            }
        }
        Err(truncated())
    }
}

impl Reader for Gif<'_> {
    fn size(&self) -> [u64; 2] {
        [0, 1].map(|axis| self.screen[axis].max(self.corner[axis] + self.frame[axis]))
    }

    fn working_bytes(&self) -> u64 {
        self.frame.iter().product::<u64>() + DECODER_BYTES
    }

    fn read(&mut self, pixels: &mut [Rgb]) -> Result<()> {
        let indices = self.indices()?;
        let colours = match self.colours {
            Some(colours) => palette(colours.iter().copied()),
            None => palette((0..=255).map(|level| [level; 3])),
        };
        if self.frame != self.size() {
            pixels.fill(colours[usize::from(self.background)]);
        }
        let [[top, left], [height, width], [_, stride]] =
            [self.corner, self.frame, self.size()].map(|pair| pair.map(|it| it as usize));
        let passes: &[_] =
            if self.is_interlaced { &[(0, 8), (4, 8), (2, 4), (1, 2)] } else { &[(0, 1)] };
        let rows = passes.iter().flat_map(|&(first, step)| (first..height).step_by(step));
        for (y, indices) in rows.zip(indices.chunks_exact(width)) {
            let row = pixels[(top + y) * stride + left..].iter_mut();
            row.zip(indices).for_each(|(pixel, &index)| *pixel = colours[usize::from(index)]);
        }
        Ok(())
    }
}

/// Each has its length before it, and an empty one ends them. The last may be cut short.
fn blocks(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (&len, rest) = bytes.split_first().filter(|(len, _)| **len > 0)?;
        let block;
        (block, bytes) = rest.split_at(rest.len().min(len.into()));
        Some(block)
    })
}

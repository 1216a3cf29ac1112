//! The first picture of a TIFF. The `tiff` crate gives the samples, and this module their colours.
//! JPEG strips and tiles go to our own decoder, which finds damage and gives libjpeg's pixels.

use std::borrow::Cow;
use std::io::Cursor;

use gpu_mat_core::{Error, Reason, Result};
use tiff::TiffError;
use tiff::decoder::{ChunkType, Decoder};
use tiff::tags::Tag;

use super::reader::{Reader, Rgb, invalid, packed, palette, truncated};
use crate::exif::{self, Directory};
use crate::picture::without_ink;
use crate::{jpeg, scratch};

// Values of the tag PhotometricInterpretation. 0 and 1 are grey.
const RGB: u64 = 2;
const PALETTE: u64 = 3;
const CMYK: u64 = 5;
const YCBCR: u64 = 6;
/// A value of the tag Compression.
const JPEG: u64 = 7;
/// The crate's form of one of a tag's values.
const BYTES_PER_VALUE: u64 = 40;
/// The most pixels that tiles may have beyond those of a small picture.
const SPARE_PIXELS: u64 = 1 << 24;

type Tags<'a> = Decoder<Cursor<Cow<'a, [u8]>>>;

pub struct Tiff<'a> {
    bytes: &'a [u8],
    tags: Tags<'a>,
    size: [u64; 2],
    photometric: u64,
    is_jpeg: bool,
    orientation: u8,
    working_bytes: u64,
}

impl<'a> Tiff<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self> {
        let directory = Directory::of(bytes).ok_or_else(truncated)?;
        let entry = |tag: Tag| directory.entries().find(|it| it.tag == tag.to_u16().into());
        let value = |tag| entry(tag).and_then(|it| directory.value(&it));
        // The crate allocates for as many numbers as a tag claims.
        let counts = directory.entries().filter(|it| it.tag < 0x200 && it.kind != 2);
        match counts.map(|it| it.count).max() {
            Some(most) if most <= bytes.len() as u64 => scratch::check(4 * most * BYTES_PER_VALUE)?,
            _ => return Err(truncated()),
        }
        let photometric = value(Tag::PhotometricInterpretation).unwrap_or(0);
        let is_reversed = value(Tag::FillOrder) == Some(2);
        let mut copy = Cow::Borrowed(bytes);
        if photometric == PALETTE || is_reversed {
            scratch::check(bytes.len() as u64)?;
        }
        // The crate has no palettes, so it is told that the indices are grey levels.
        if let Some(it) = entry(Tag::PhotometricInterpretation).filter(|_| photometric == PALETTE) {
            let value = &mut copy.to_mut()[it.at..][..it.width().unwrap_or(0)];
            value.iter_mut().for_each(|byte| *byte &= 1);
        }
        let mut tags = Decoder::new(Cursor::new(copy)).map_err(failure)?;
        let is_jpeg = value(Tag::Compression) == Some(JPEG);
        if is_reversed && !is_jpeg {
            let mut done = 0;
            for part in parts(&mut tags, bytes.len())? {
                let copy = tags.inner().get_mut().to_mut();
                let bytes = copy.get_mut(part.start.max(done)..part.end).unwrap_or_default();
                bytes.iter_mut().for_each(|byte| *byte = byte.reverse_bits());
                done = done.max(part.end);
            }
        }
        let (width, height) = tags.dimensions().map_err(failure)?;
        let (across, down) = tags.chunk_dimensions();
        let size = [height, width].map(u64::from);
        let part = match tags.get_chunk_type() {
            ChunkType::Strip => u64::from(down.min(height)) * size[1],
            ChunkType::Tile => u64::from(down) * u64::from(across),
        };
        if part > SPARE_PIXELS.max((size[0] * size[1]).saturating_mul(4)) {
            return Err(Reason::Limit.because("its tiles are far larger than the picture"));
        }
        let working_bytes = match is_jpeg {
            true => jpeg::working_bytes(part.min(1 << 32), true) + 2 * bytes.len() as u64,
            false => tags.image_buffer_layout().map_err(failure)?.complete_len as u64,
        };
        let xmp = entry(Tag::Unknown(700)).and_then(|it| directory.data(&it));
        let orientation = exif::orientation(Some(bytes), xmp);
        Ok(Self { bytes, tags, size, photometric, is_jpeg, orientation, working_bytes })
    }

    fn numbers(&mut self, tag: Tag) -> Result<Vec<u16>> {
        Ok(self.tags.find_tag_unsigned_vec(tag).map_err(failure)?.unwrap_or_default())
    }

    fn read_samples(&mut self, pixels: &mut [Rgb]) -> Result<()> {
        let layout = self.tags.image_buffer_layout().map_err(failure)?;
        let colour = self.tags.colortype().map_err(failure)?;
        let (bits, count) = (usize::from(colour.bit_depth()), usize::from(colour.num_samples()));
        let is_whole = self.numbers(Tag::SampleFormat)?.iter().all(|&format| format == 1);
        if !is_whole || ![1, 2, 4, 8, 16].contains(&bits) || self.photometric > CMYK || count > 8 {
            return Err(invalid(format!(
                "its samples are {colour:?}, and not levels of up to 16 bits"
            )));
        }
        let is_premultiplied = self.numbers(Tag::ExtraSamples)?.first() == Some(&1) && count > 3;
        let colours = match (self.photometric, self.numbers(Tag::ColorMap)?) {
            (PALETTE, map) if bits <= 8 && map.len() >= 3 => {
                let each = map.len() / 3;
                palette((0..each).map(|at| [0, 1, 2].map(|c| (map[c * each + at] >> 8) as u8)))
            }
            (PALETTE, _) => return Err(invalid("it has no palette of up to 256 colours")),
            _ => palette((0..=255).step_by(255 / ((1 << bits.min(8)) - 1)).map(|it| [it; 3])),
        };
        if (self.photometric, bits, count, layout.planes) == (RGB, 8, 3, 1) {
            return self.tags.read_image_bytes(pixels.as_flattened_mut()).map_err(failure);
        }
        let mut samples = scratch::zeroed(layout.complete_len)?;
        self.tags.read_image_bytes(&mut samples).map_err(failure)?;
        let [row_bytes, plane_bytes] =
            [layout.row_stride, layout.plane_stride].map(|it| it.map_or(0, usize::from));
        let (plane_bytes, step) = if layout.planes > 1 { (plane_bytes, 0) } else { (0, 1) };
        for (y, row) in pixels.chunks_exact_mut(self.size[1] as usize).enumerate() {
            for (x, pixel) in row.iter_mut().enumerate() {
                let sample = |c: usize| {
                    let row = &samples[c * plane_bytes + y * row_bytes..];
                    match x + step * (x * (count - 1) + c) {
                        at if bits == 16 => (u16::from_ne_bytes(row.as_chunks().0[at]) >> 8) as u8,
                        at => packed(row, at, bits),
                    }
                };
                let level = |c| colours[usize::from(sample(c))][0];
                *pixel = match self.photometric {
                    RGB if is_premultiplied => [0, 1, 2].map(|c| divided(level(c), level(3))),
                    RGB => [0, 1, 2].map(level),
                    CMYK => without_ink([0, 1, 2, 3].map(level)),
                    _ => colours[usize::from(sample(0))],
                };
            }
        }
        Ok(())
    }

    fn read_jpegs(&mut self, pixels: &mut [Rgb]) -> Result<()> {
        let is_planar = self.numbers(Tag::PlanarConfiguration)? == [2] && self.photometric != 1;
        if ![1, RGB, YCBCR].contains(&self.photometric) || is_planar {
            return Err(invalid("its JPEG data is not interleaved grey, RGB or YCbCr"));
        }
        let tables = self.tags.get_tag_u8_vec(Tag::JPEGTables).unwrap_or_default();
        let tables = tables.get(2..tables.len().saturating_sub(2)).unwrap_or_default();
        // Adobe's segment, which says whether the components are YCbCr.
        let adobe = [
            b"\xff\xd8\xff\xee\0\x0eAdobe\0\x64\0\0\0\0",
            &[(self.photometric == YCBCR).into()][..],
        ];
        let ((across, down), [height, width]) =
            (self.tags.chunk_dimensions(), self.size.map(|it| it as usize));
        let [down, across] = [down, across].map(|it| it as usize);
        let tallest = if across == width && self.tags.get_chunk_type() == ChunkType::Strip {
            down.min(height + 16)
        } else {
            down
        };
        let mut parts = parts(&mut self.tags, self.bytes.len())?.into_iter();
        for top in (0..height).step_by(down) {
            for left in (0..width).step_by(across) {
                let data =
                    parts.next().and_then(|it| self.bytes[it].get(2..)).ok_or_else(truncated)?;
                let file = [adobe[0], adobe[1], tables, data].concat();
                let part = jpeg::decode_part(file, [tallest, across].map(|it| it as u64))?;
                let (mut rows, shown) =
                    (part.as_chunks().0.chunks_exact(across), across.min(width - left));
                for y in top..height.min(top + down) {
                    let row: &[Rgb] = rows.next().ok_or_else(truncated)?;
                    pixels[y * width + left..][..shown].copy_from_slice(&row[..shown]);
                }
            }
        }
        Ok(())
    }
}

impl Reader for Tiff<'_> {
    fn size(&self) -> [u64; 2] {
        self.size
    }

    fn orientation(&self) -> u8 {
        self.orientation
    }

    fn working_bytes(&self) -> u64 {
        self.working_bytes
    }

    fn read(&mut self, pixels: &mut [Rgb]) -> Result<()> {
        if self.is_jpeg { self.read_jpegs(pixels) } else { self.read_samples(pixels) }
    }
}

/// Where the data of each strip or tile is, as far as the file has it.
fn parts(tags: &mut Tags, len: usize) -> Result<Vec<std::ops::Range<usize>>> {
    let [starts, lengths] = match tags.get_chunk_type() {
        ChunkType::Strip => [Tag::StripOffsets, Tag::StripByteCounts],
        ChunkType::Tile => [Tag::TileOffsets, Tag::TileByteCounts],
    }
    .map(|tag| tags.get_tag_u64_vec(tag).map_err(failure));
    let part = |(start, length): (u64, u64)| {
        len.min(start as usize)..len.min(start.saturating_add(length) as usize)
    };
    Ok(starts?.into_iter().zip(lengths?).map(part).collect())
}

/// A level without the alpha that it was multiplied by.
fn divided(level: u8, alpha: u8) -> u8 {
    (u32::from(level) * 255).checked_div(alpha.into()).map_or(0, |it| it.min(255) as u8)
}

fn failure(error: TiffError) -> Error {
    match error {
        TiffError::IoError(_) => invalid("it is truncated or damaged"),
        error => invalid(error),
    }
}

//! Tells a file's format by its content, checks its size, and reads its pixels.

use gpu_mat_core::{Error, Reason, Result};

use super::reader::{Reader, Rgb, invalid};
use super::{bmp::Bmp, gif::Gif, png::Png, tiff::Tiff, webp::WebP};
use crate::exif::Directory;
use crate::picture::Mode;
use crate::scratch;

const MAX_SIDE: u64 = 65_535;

/// A file whose header has been read, and that has no memory for its pixels yet.
pub struct File<'a> {
    format: &'static str,
    reader: Box<dyn Reader + 'a>,
    orientation: u8,
}

impl<'a> File<'a> {
    pub fn open(bytes: &'a [u8], max_pixels: u64, orient: bool) -> Result<Self> {
        let has = |at: usize, magic: &[u8]| bytes.get(at..).is_some_and(|it| it.starts_with(magic));
        let (format, reader) = match () {
            () if has(0, b"\x89PNG") => ("PNG", Png::open(bytes).map(boxed)),
            () if has(0, b"RIFF") && has(8, b"WEBP") => ("WebP", WebP::open(bytes).map(boxed)),
            () if has(0, b"GIF8") => ("GIF", Gif::open(bytes).map(boxed)),
            () if has(0, b"BM") => ("BMP", Bmp::open(bytes).map(boxed)),
            () if Directory::of(bytes).is_some() => ("TIFF", Tiff::open(bytes).map(boxed)),
            () => {
                let what = match OTHERS.iter().find(|(at, magic, _)| has(*at, magic)) {
                    Some((_, _, name)) => format!("this is {name} file,"),
                    None => format!("these {} bytes are", bytes.len()),
                };
                return Err(invalid(format!("{what} not a JPEG, PNG, WebP, GIF, BMP or TIFF")));
            }
        };
        let reader = reader.map_err(|error| named(format, error))?;
        let [height, width] = reader.size();
        if width.max(height) > MAX_SIDE || width * height > max_pixels {
            return Err(Reason::Limit.because(format!(
                "the {format} claims {width} x {height} pixels; :max_pixels is {max_pixels}, and the \
                 longest side {MAX_SIDE}"
            )));
        }
        if width * height == 0 {
            return Err(named(format, invalid("it has no pixels")));
        }
        Ok(Self { format, orientation: if orient { reader.orientation() } else { 1 }, reader })
    }

    /// The height and width of the upright picture.
    pub fn size(&self) -> [u64; 2] {
        let [height, width] = self.reader.size();
        if self.orientation > 4 { [width, height] } else { [height, width] }
    }

    /// The most memory that `read` needs.
    pub fn working_bytes(&self) -> u64 {
        let copies = if self.orientation == 1 { 1 } else { 2 };
        self.reader.working_bytes() + copies * 3 * self.size().iter().product::<u64>()
    }

    /// Dense rows of the upright picture.
    pub fn read(mut self, mode: Mode) -> Result<Vec<u8>> {
        let [height, width] = self.size().map(|side| side as usize);
        let mut stored = scratch::zeroed(height * width * 3)?;
        self.reader.read(stored.as_chunks_mut().0).map_err(|error| named(self.format, error))?;
        if self.orientation == 1 {
            return Ok(mode.convert(stored));
        }
        let mut upright = scratch::zeroed(stored.len())?;
        turn(stored.as_chunks().0, upright.as_chunks_mut().0, [height, width], self.orientation);
        Ok(mode.convert(upright))
    }
}

fn boxed<'a>(reader: impl Reader + 'a) -> Box<dyn Reader + 'a> {
    Box::new(reader)
}

fn named(format: &str, error: Error) -> Error {
    let message = format!("the {format} cannot be decoded: {}", error.message);
    Error { message: message.into(), ..error }
}

/// The size is that of `upright`.
fn turn(stored: &[Rgb], upright: &mut [Rgb], [height, width]: [usize; 2], orientation: u8) {
    let [down, across] = if orientation > 4 { [1, height] } else { [width, 1] };
    for (y, row) in upright.chunks_exact_mut(width).enumerate() {
        let y = if matches!(orientation, 3 | 4 | 7 | 8) { height - 1 - y } else { y };
        for (x, pixel) in row.iter_mut().enumerate() {
            let x = if matches!(orientation, 2 | 3 | 6 | 7) { width - 1 - x } else { x };
            *pixel = stored[y * down + x * across];
        }
    }
}

/// Formats that are refused by name: where their signature is, and what it is.
const OTHERS: [(usize, &[u8], &str); 12] = [
    (4, b"ftypavi", "an AVIF"),
    (4, b"ftyphei", "a HEIF"),
    (4, b"ftyp", "a HEIF, AVIF or MP4"),
    (4, b"jP  ", "a JPEG 2000"),
    (0, b"\xff\x4f\xff\x51", "a JPEG 2000"),
    (0, b"\xff\x0a", "a JPEG XL"),
    (4, b"JXL ", "a JPEG XL"),
    (0, b"\0\0\x01\0", "an ICO"),
    (0, b"8BPS", "a Photoshop"),
    (0, b"%PDF", "a PDF"),
    (0, b"<svg", "an SVG"),
    (0, b"<?xml", "an SVG or other XML"),
];

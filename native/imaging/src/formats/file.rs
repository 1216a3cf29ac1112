//! Opens a file with its format's reader, and reads its pixels.

use std::panic::{AssertUnwindSafe, catch_unwind};

use gpu_mat_core::{Error, Result};

use super::format::Format;
use super::reader::{Reader, invalid};
use super::{bmp::Bmp, gif::Gif, png::Png, tiff::Tiff, webp::WebP};
use crate::picture::Mode;
use crate::scratch;

/// A file whose header has been read, and that has no memory for its pixels yet.
pub struct File<'a> {
    format: Format,
    reader: Box<dyn Reader + 'a>,
    /// From 1 to 8, as in EXIF.
    pub orientation: u8,
}

impl<'a> File<'a> {
    /// The format must not be JPEG.
    pub fn open(format: Format, bytes: &'a [u8]) -> Result<Self> {
        guarded(format, || {
            let reader: Box<dyn Reader> = match format {
                Format::Png => Box::new(Png::open(bytes)?),
                Format::WebP => Box::new(WebP::open(bytes)?),
                Format::Gif => Box::new(Gif::open(bytes)?),
                Format::Bmp => Box::new(Bmp::open(bytes)?),
                Format::Tiff => Box::new(Tiff::open(bytes)?),
                Format::Jpeg => unreachable!("JPEG has decoders of its own"),
            };
            if reader.size().contains(&0) {
                return Err(invalid("it has no pixels"));
            }
            Ok(Self { format, orientation: reader.orientation(), reader })
        })
    }

    /// The height and the width, as stored.
    pub fn size(&self) -> [u64; 2] {
        self.reader.size()
    }

    /// The most memory that `read` needs.
    pub fn working_bytes(&self) -> u64 {
        self.reader.working_bytes() + 3 * self.size().iter().product::<u64>()
    }

    /// Dense rows of the picture as it is stored.
    pub fn read(mut self, mode: Mode) -> Result<Vec<u8>> {
        let mut pixels = scratch::zeroed(3 * self.size().iter().product::<u64>() as usize)?;
        self.read_into(&mut pixels).map(|()| mode.convert(pixels))
    }

    /// The same in RGB, into zeroes of the right length.
    pub fn read_into(&mut self, pixels: &mut [u8]) -> Result<()> {
        guarded(self.format, || self.reader.read(pixels.as_chunks_mut().0))
    }
}

/// Adds the format to a reader's error. A reader that panics has met a file that it does not
/// understand, so that gives an error too.
fn guarded<T>(format: Format, read: impl FnOnce() -> Result<T>) -> Result<T> {
    let result = catch_unwind(AssertUnwindSafe(read));
    result.unwrap_or_else(|_| Err(invalid("its data is damaged"))).map_err(|error| {
        let message = format!("the {} cannot be decoded: {}", format.name(), error.message);
        Error { message: message.into(), ..error }
    })
}

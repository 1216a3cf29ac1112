//! Decodes on the CPU: for host mats, and whenever a GPU cannot do it.

use gpu_mat_core::Result;

use super::file::File;
use super::header::{Colour, Header, invalid};
use super::libjpeg;
use super::verify::lossless_pixels;
use crate::picture::{Mode, to_rgb};

/// The RGB pixels of a JPEG that is a part of another file, if it has this width and at most this
/// height. The caller has a share of the working memory.
pub fn decode_part(bytes: Vec<u8>, [height, width]: [u64; 2]) -> Result<Vec<u8>> {
    let header = Header::parse(&bytes)?;
    if header.height > height || header.width != width {
        return Err(invalid("it does not fit its place in the picture"));
    }
    decode(&*File::new(Box::new(bytes), header)?, Mode::Rgb)
}

/// For the pixels as stored and as RGB, and for all the coefficients of a progressive file.
pub fn working_bytes(pixels: u64, is_progressive: bool) -> u64 {
    pixels * if is_progressive { 15 } else { 7 }
}

/// Dense rows of the picture as it is stored. The caller has a share of the working memory.
pub fn decode(file: &File, mode: Mode) -> Result<Vec<u8>> {
    let (bytes, header) = (file.bytes(), &file.header);
    let pixels = verified(file, || {
        if header.is_lossless() {
            lossless_pixels(bytes, header)
        } else {
            libjpeg::decode(bytes, header)
        }
    })?;
    match (header.colour, mode) {
        (Colour::Gray, Mode::Gray) => Ok(pixels),
        (Colour::Gray, _) => to_rgb(&pixels, |[level]| [level; 3]),
        _ => Ok(mode.convert(pixels)),
    }
}

/// Whether `decode_into` takes this file.
pub fn needs_no_conversion(file: &File, mode: Mode) -> bool {
    mode != Mode::Gray && file.header.sampling.len() <= 3 && !file.header.is_lossless()
}

/// Like `decode`, without a copy.
pub fn decode_into(file: &File, mode: Mode, pixels: &mut [u8]) -> Result<()> {
    verified(file, || libjpeg::decode_into(file.bytes(), &file.header, mode, pixels))
}

/// Another thread may be verifying the file. Only a plain one is sure to be decoded quickly meanwhile.
fn verified<T>(file: &File, decode: impl FnOnce() -> Result<T>) -> Result<T> {
    if file.header.is_progressive() || file.header.oddity().is_some() || file.is_short() {
        file.verdict()?;
    }
    let decoded = decode();
    file.verdict().and(decoded)
}

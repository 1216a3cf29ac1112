//! Decodes and encodes on the CPU: for host mats, and whenever nvJPEG cannot do it.

use std::panic::catch_unwind;

use gpu_mat_core::{Reason, Result};
use jpeg_encoder::{ColorType, Encoder, SamplingFactor};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::file::File;
use super::header::{Colour, Header, invalid};
use super::libjpeg;
use super::verify::{Form, lossless_pixels};
use crate::picture::{Encoding, Mode, to_rgb};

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
    let pixels = match (with_zune(bytes, header), file.verdict()?) {
        (Some(pixels), Form::Baseline | Form::Standard) => pixels,
        _ if header.is_lossless() => lossless_pixels(bytes, header)?,
        (unused, _) => {
            drop(unused);
            libjpeg::decode(bytes, header)?
        }
    };
    match (header.colour, mode) {
        (Colour::Gray, Mode::Gray) => Ok(pixels),
        (Colour::Gray, _) => to_rgb(&pixels, |[level]| [level; 3]),
        _ => Ok(mode.convert(pixels)),
    }
}

/// zune-jpeg is the faster, because libjpeg's vector code needs an assembler to build. It gets only
/// the common kinds of file, for which it gives libjpeg's pixels.
fn with_zune(bytes: &[u8], header: &Header) -> Option<Vec<u8>> {
    let common = matches!(*header.sampling, [_] | [(1 | 2, 1 | 2), (1, 1), (1, 1)]);
    if !common || header.oddity().is_some() {
        return None;
    }
    // It cannot take the luma alone from every sampling.
    let luma = header.colour == Colour::Gray;
    let options = DecoderOptions::default()
        .set_strict_mode(true)
        .set_max_height(header.height as usize)
        .set_max_width(header.width as usize)
        .jpeg_set_out_colorspace(if luma { ColorSpace::Luma } else { ColorSpace::RGB });
    let decode = || JpegDecoder::new_with_options(ZCursor::new(bytes), options).decode();
    let len = header.height * header.width * if luma { 1 } else { 3 };
    catch_unwind(decode).ok()?.ok().filter(|pixels| pixels.len() as u64 == len)
}

pub fn encode(pixels: &[u8], [height, width]: [u16; 2], encoding: Encoding) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut encoder = Encoder::new(&mut bytes, encoding.quality);
    encoder.set_sampling_factor(if encoding.subsample {
        SamplingFactor::F_2_2
    } else {
        SamplingFactor::F_1_1
    });
    let colour = match encoding.mode {
        Mode::Rgb => ColorType::Rgb,
        Mode::Bgr => ColorType::Bgr,
        Mode::Gray => ColorType::Luma,
    };
    encoder
        .encode(pixels, width, height, colour)
        .map_err(|error| Reason::Argument.because(error.to_string()))?;
    Ok(bytes)
}

//! Decodes and encodes on the CPU: for host mats, and whenever nvJPEG cannot do it.

use std::panic::catch_unwind;

use gpu_mat_core::{Reason, Result, check_host_room};
use jpeg_encoder::{ColorType, Encoder, SamplingFactor};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::file::File;
use super::header::{Colour, Header};
use super::libjpeg;
use super::verify::{Form, lossless_pixels};
use crate::picture::{Encoding, Mode};

/// Gives dense rows of pixels, without applying the EXIF orientation.
pub fn decode(file: &File, mode: Mode) -> Result<Vec<u8>> {
    let (bytes, header) = (file.bytes(), &file.header);
    // The pixels, and for a progressive file all of its coefficients.
    check_host_room(file.pixels() * if header.is_progressive() { 12 } else { 4 })?;
    let luma = header.colour == Colour::Gray;
    let mut pixels = match (with_zune(bytes, header), file.verdict()?) {
        (Some(pixels), Form::Baseline | Form::Standard) => pixels,
        _ if header.is_lossless() => lossless_pixels(bytes, header)?,
        (unused, _) => {
            drop(unused);
            libjpeg::decode(bytes, header)?
        }
    };
    match (luma, mode) {
        (true, Mode::Gray) | (false, Mode::Rgb) => {}
        (true, _) => pixels = pixels.iter().flat_map(|&level| [level; 3]).collect(),
        (false, Mode::Bgr) => pixels.chunks_exact_mut(3).for_each(<[u8]>::reverse),
        (false, Mode::Gray) => pixels = pixels.chunks_exact(3).map(rec_601).collect(),
    }
    Ok(pixels)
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

fn rec_601(rgb: &[u8]) -> u8 {
    let sum: u32 = rgb
        .iter()
        .zip([19_595, 38_470, 7_471])
        .map(|(&level, weight)| u32::from(level) * weight)
        .sum();
    ((sum + 0x8000) >> 16) as u8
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

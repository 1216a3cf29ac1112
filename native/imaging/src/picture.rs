//! The settings and colour conversions that the codecs have in common.

use gpu_mat_core::Result;

use crate::scratch;

/// A file's bytes, wherever they are kept.
pub type Bytes = Box<dyn AsRef<[u8]> + Send + Sync>;

/// A part of a picture: its left, top, right and bottom edge.
pub type Window = [u32; 4];

/// The channels of a picture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Mode {
    Rgb,
    Bgr,
    Gray,
}

impl Mode {
    pub(crate) fn channels(self) -> u64 {
        if self == Self::Gray { 1 } else { 3 }
    }

    /// Turns RGB pixels into this mode's, in place.
    pub(crate) fn convert(self, mut pixels: Vec<u8>) -> Vec<u8> {
        match self {
            Self::Rgb => {}
            Self::Bgr => pixels.chunks_exact_mut(3).for_each(<[u8]>::reverse),
            Self::Gray => {
                let count = pixels.len() / 3;
                (0..count).for_each(|at| pixels[at] = luma(&pixels[3 * at..][..3]));
                pixels.truncate(count);
            }
        }
        pixels
    }
}

/// Rec. 601, rounded as Pillow rounds it.
fn luma(rgb: &[u8]) -> u8 {
    let [red, green, blue] = [0, 1, 2].map(|c| u32::from(rgb[c]));
    ((red * 19_595 + green * 38_470 + blue * 7_471 + 0x8000) >> 16) as u8
}

/// Pillow's conversion of CMYK.
pub(crate) fn without_ink(cmyk: [u8; 4]) -> [u8; 3] {
    let white = u32::from(255 - cmyk[3]);
    [0, 1, 2].map(|ink| (white - (u32::from(cmyk[ink]) * white + 127) / 255) as u8)
}

/// The RGB pixels that `colour` makes of each `N` bytes.
pub(crate) fn to_rgb<const N: usize>(
    pixels: &[u8],
    colour: impl Fn([u8; N]) -> [u8; 3],
) -> Result<Vec<u8>> {
    let mut rgb = scratch::zeroed(pixels.len() / N * 3)?;
    let pairs = rgb.as_chunks_mut().0.iter_mut().zip(pixels.as_chunks().0);
    pairs.for_each(|(rgb, &pixel)| *rgb = colour(pixel));
    Ok(rgb)
}

/// How to encode.
#[derive(Clone, Copy)]
pub struct Encoding {
    /// What the mat's channels are.
    pub mode: Mode,
    /// From 1 to 100.
    pub quality: u8,
    /// Whether to store colour at half the resolution (4:2:0) rather than in full (4:4:4).
    pub subsample: bool,
}

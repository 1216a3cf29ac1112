//! Tells a file's format by its content, checks its size, and reads its pixels.

use std::io::Cursor;

use gpu_mat_core::{Error, Reason, Result};
use image::codecs::{bmp::BmpDecoder, gif::GifDecoder, png::PngDecoder, webp::WebPDecoder};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageResult, Limits, RgbImage};

use super::chunks;
use crate::picture::Mode;

const MAX_SIDE: u32 = 65_535;
/// What a decoder may allocate beside the pixels, as for a PNG's compressed text and colour profile.
const SPARE_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Png,
    WebP,
    Gif,
    Bmp,
}

/// A file whose header has been read, and that has no memory for its pixels yet.
pub struct File<'a> {
    format: Format,
    decoder: Box<dyn ImageDecoder + 'a>,
    orientation: Orientation,
}

impl<'a> File<'a> {
    pub fn open(bytes: &'a [u8], max_pixels: u64, orient: bool) -> Result<Self> {
        let format = Format::of(bytes)?;
        let mut decoder = format.decoder(bytes).map_err(|error| format.failure(error))?;
        let (width, height) = decoder.dimensions();
        let pixels = u64::from(width) * u64::from(height);
        if pixels > max_pixels || width.max(height) > MAX_SIDE {
            return Err(Reason::Limit.because(format!(
                "the {} claims {width} x {height} pixels; :max_pixels is {max_pixels}, and the \
                 longest side {MAX_SIDE}",
                format.name()
            )));
        }
        if pixels == 0 {
            return Err(format.invalid("it has no pixels"));
        }
        if format == Format::WebP && chunks::webp_frame_pixels(bytes) > pixels {
            return Err(format.invalid("a frame is larger than the picture"));
        }
        decoder.set_limits(limits(decoder.total_bytes())).map_err(|error| format.failure(error))?;
        let exif = match format {
            Format::Png if orient => chunks::png_exif(bytes),
            Format::WebP if orient => chunks::webp_exif(bytes),
            _ => None,
        };
        // Some writers keep the prefix that EXIF data has in a JPEG.
        let orientation = exif
            .map(|exif| exif.strip_prefix(b"Exif\0\0").unwrap_or(exif))
            .and_then(Orientation::from_exif_chunk)
            .unwrap_or(Orientation::NoTransforms);
        Ok(Self { format, decoder, orientation })
    }

    /// The height and width of the upright picture.
    pub fn size(&self) -> [u64; 2] {
        let (width, height) = self.decoder.dimensions();
        if self.orientation.to_exif() > 4 { [width, height] } else { [height, width] }
            .map(u64::from)
    }

    /// The most memory that `read` needs: the stored pixels, the decoder's copy of them, and ours.
    pub fn working_bytes(&self) -> u64 {
        2 * self.decoder.total_bytes() + 6 * self.size().iter().product::<u64>()
    }

    /// Dense rows of the upright picture. As in Pillow, alpha is dropped, and of 16 bits the upper 8 are kept.
    pub fn read(self, mode: Mode) -> Result<Vec<u8>> {
        let stored =
            DynamicImage::from_decoder(self.decoder).map_err(|it| self.format.failure(it))?;
        let (width, height) = (stored.width(), stored.height());
        let channels = usize::from(stored.color().channel_count());
        let rgb = match stored {
            DynamicImage::ImageRgb8(pixels) => pixels.into_raw(),
            DynamicImage::ImageLuma16(pixels) => rgb(&pixels, channels, upper),
            DynamicImage::ImageLumaA16(pixels) => rgb(&pixels, channels, upper),
            DynamicImage::ImageRgb16(pixels) => rgb(&pixels, channels, upper),
            DynamicImage::ImageRgba16(pixels) => rgb(&pixels, channels, upper),
            bytes => rgb(bytes.as_bytes(), channels, |level| level),
        };
        let rgb = RgbImage::from_raw(width, height, rgb).expect("three bytes for each pixel");
        let mut picture = DynamicImage::ImageRgb8(rgb);
        picture.apply_orientation(self.orientation);
        let mut pixels = picture.into_bytes();
        match mode {
            Mode::Rgb => {}
            Mode::Bgr => pixels.chunks_exact_mut(3).for_each(<[u8]>::reverse),
            Mode::Gray => pixels = pixels.chunks_exact(3).map(luma).collect(),
        }
        Ok(pixels)
    }
}

fn rgb<T: Copy>(levels: &[T], channels: usize, byte: impl Fn(T) -> u8) -> Vec<u8> {
    let picks = if channels < 3 { [0; 3] } else { [0, 1, 2] };
    let pixels = levels.chunks_exact(channels).map(|pixel| picks.map(|c| byte(pixel[c])));
    pixels.collect::<Vec<_>>().into_flattened()
}

fn upper(level: u16) -> u8 {
    (level >> 8) as u8
}

/// Rec. 601, rounded as Pillow rounds it.
fn luma(rgb: &[u8]) -> u8 {
    let [red, green, blue] = [0, 1, 2].map(|c| u32::from(rgb[c]));
    ((red * 19_595 + green * 38_470 + blue * 7_471 + 0x8000) >> 16) as u8
}

fn limits(pixel_bytes: u64) -> Limits {
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(pixel_bytes + SPARE_BYTES);
    limits
}

impl Format {
    fn of(bytes: &[u8]) -> Result<Self> {
        let has = |at: usize, magic: &[u8]| bytes.get(at..).is_some_and(|it| it.starts_with(magic));
        let what = match () {
            () if has(0, b"\x89PNG") => return Ok(Self::Png),
            () if has(0, b"RIFF") && has(8, b"WEBP") => return Ok(Self::WebP),
            () if has(0, b"GIF8") => return Ok(Self::Gif),
            () if has(0, b"BM") => return Ok(Self::Bmp),
            () => match OTHERS.iter().find(|(at, magic, _)| has(*at, magic)) {
                Some((_, _, name)) => format!("this is {name} file,"),
                None => format!("these {} bytes are", bytes.len()),
            },
        };
        Err(Reason::InvalidImage.because(format!("{what} not a JPEG, PNG, WebP, GIF or BMP")))
    }

    fn decoder<'a>(self, bytes: &'a [u8]) -> ImageResult<Box<dyn ImageDecoder + 'a>> {
        let bytes = Cursor::new(bytes);
        Ok(match self {
            Self::Png => Box::new(PngDecoder::with_limits(bytes, limits(0))?),
            Self::WebP => Box::new(WebPDecoder::new(bytes)?),
            Self::Gif => Box::new(GifDecoder::new(bytes)?),
            Self::Bmp => Box::new(BmpDecoder::new(bytes)?),
        })
    }

    fn name(self) -> &'static str {
        ["PNG", "WebP", "GIF", "BMP"][self as usize]
    }

    fn invalid(self, why: &str) -> Error {
        Reason::InvalidImage.because(format!("the {} cannot be decoded: {why}", self.name()))
    }

    fn failure(self, error: ImageError) -> Error {
        match error {
            ImageError::Limits(_) => Reason::Limit.because(format!(
                "the {} needs over {} MiB beside its pixels",
                self.name(),
                SPARE_BYTES >> 20
            )),
            ImageError::IoError(_) => self.invalid("it is truncated"),
            error => self.invalid(&error.to_string()),
        }
    }
}

/// Formats that are refused by name: where their signature is, and what it is.
const OTHERS: [(usize, &[u8], &str); 14] = [
    (0, b"II*\0", "a TIFF"),
    (0, b"MM\0*", "a TIFF"),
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

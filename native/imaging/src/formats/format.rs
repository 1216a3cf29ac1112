//! Tells a file's format by its content.

use gpu_mat_core::Result;

use super::reader::invalid;
use crate::exif::Directory;

/// A format that can be decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Format {
    Jpeg,
    Png,
    WebP,
    Gif,
    Bmp,
    Tiff,
}

impl Format {
    /// Fails for any other format, which it names if it can.
    pub fn of(bytes: &[u8], only_jpeg: bool) -> Result<Self> {
        let has = |at: usize, magic: &[u8]| bytes.get(at..).is_some_and(|it| it.starts_with(magic));
        let format = match () {
            () if has(0, b"\xff\xd8") => Some(Self::Jpeg),
            () if has(0, b"\x89PNG") => Some(Self::Png),
            () if has(0, b"RIFF") && has(8, b"WEBP") => Some(Self::WebP),
            () if has(0, b"GIF8") => Some(Self::Gif),
            () if has(0, b"BM") => Some(Self::Bmp),
            () => Directory::of(bytes).map(|_| Self::Tiff),
        };
        let what = match (format, OTHERS.iter().find(|(at, magic, _)| has(*at, magic))) {
            (Some(format), _) if format == Self::Jpeg || !only_jpeg => return Ok(format),
            (Some(format), _) => format!("this is a {} file,", format.name()),
            (None, Some((_, _, name))) => format!("this is {name} file,"),
            (None, None) => format!("these {} bytes are", bytes.len()),
        };
        let wanted = if only_jpeg { "JPEG" } else { "JPEG, PNG, WebP, GIF, BMP or TIFF" };
        Err(invalid(format!("{what} not a {wanted}")))
    }

    /// As people write it.
    pub fn name(self) -> &'static str {
        ["JPEG", "PNG", "WebP", "GIF", "BMP", "TIFF"][self as usize]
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

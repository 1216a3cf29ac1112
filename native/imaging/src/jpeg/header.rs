//! Reads a JPEG's size, colours and tables from the segments before its first scan, so that a
//! file can be refused before anything is allocated for it.

use std::ops::Range;

use gpu_mat_core::{Error, Reason, Result};

pub(super) const END: [u8; 2] = [0xff, 0xd9];
const LOSSLESS: u8 = 0xc3;
/// A quantisation step for the mean of a block that only qualities under 8 exceed.
const COARSEST_STEP: u8 = 110;

/// How many pixels share a sample of colour, across and down. Zeros for a grey picture.
pub(crate) type Subsampling = (u8, u8);

/// What the components are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Colour {
    Gray,
    YCbCr,
    Rgb,
    Cmyk,
    Ycck,
}

/// A JPEG's description.
#[derive(Clone, Debug)]
pub struct Header {
    /// As stored.
    pub height: u64,
    /// As stored.
    pub width: u64,
    /// EXIF's or XMP's, from 1 to 8.
    pub orientation: u8,
    /// As libjpeg would take it.
    pub colour: Colour,
    /// Each component's horizontal and vertical factor.
    pub sampling: Vec<(u8, u8)>,
    /// The marker of the frame, which names the coding.
    pub(super) frame: u8,
    precision: u8,
    /// Whether it has every table that it names. nvJPEG would take another picture's instead.
    has_its_tables: bool,
    /// Whether a quantisation table has steps so large that decoders overflow in different ways.
    is_coarse: bool,
    /// The Huffman tables that it leaves out and gets from the standard, by their first bytes.
    pub(super) standard_codes: Vec<u8>,
    /// Those before the first scan, with their markers.
    pub(super) segments: Vec<Range<usize>>,
    /// Where the first scan's marker is.
    pub(super) scan: usize,
}

impl Header {
    /// Fails for anything but a JPEG.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        if !bytes.starts_with(&[0xff, 0xd8]) {
            return Err(invalid("it has no start marker"));
        }
        let (mut at, mut frame, mut segments) = (2, None, Vec::new());
        let (mut exif, mut xmp, mut jfif, mut adobe) = (None, None, false, None);
        let (mut quantisers, mut codes, mut is_coarse) = (Vec::new(), Vec::new(), false);
        let scan = loop {
            at = next_marker(bytes, at).ok_or_else(truncated)?;
            let (body, end) = segment(bytes, at)?;
            match bytes[at + 1] {
                0xda => break body,
                0xd9 => return Err(invalid("it ends before any picture")),
                0xdb => list_tables(body, &mut quantisers, |it| {
                    let steps = it.get(1..if it[0] < 16 { 65 } else { 129 })?;
                    let wide = steps.len() > 64;
                    is_coarse |= steps[usize::from(wide)] > COARSEST_STEP
                        || wide && steps.iter().step_by(2).any(|&high| high > 0);
                    Some(1 + steps.len())
                }),
                0xc4 => list_tables(body, &mut codes, |it| {
                    Some(17 + it.get(1..17)?.iter().map(|&n| usize::from(n)).sum::<usize>())
                }),
                0xc8 | 0xcc => {}
                // Another decoder might go by the second.
                0xc0..=0xcf if frame.is_some() => return Err(invalid("it has two frame headers")),
                marker @ 0xc0..=0xcf => frame = Some((marker, body)),
                0xe0 => jfif |= body.starts_with(b"JFIF\0") && body.len() >= 14,
                0xe1 => {
                    exif = exif.or(body.strip_prefix(b"Exif\0\0"));
                    xmp = body.strip_prefix(b"http://ns.adobe.com/xap/1.0/\0").or(xmp);
                }
                0xee if body.starts_with(b"Adobe") => adobe = body.get(11).copied().or(adobe),
                _ => {}
            }
            segments.push(at..end);
            at = end;
        };
        let Some((frame, &[precision, h1, h0, w1, w0, count, ref components @ ..])) = frame else {
            return Err(invalid("it has no frame header"));
        };
        let components: Vec<_> = components.chunks_exact(3).collect();
        let named_rgb = components.iter().map(|it| it[0]).eq(*b"RGB");
        let colour = match (count, adobe) {
            _ if components.len() != usize::from(count) => {
                return Err(invalid("its frame header is malformed"));
            }
            (1, _) => Colour::Gray,
            (3, Some(0)) if !jfif => Colour::Rgb,
            (3, None) if !jfif && (named_rgb || frame == LOSSLESS) => Colour::Rgb,
            (3, _) => Colour::YCbCr,
            (4, Some(1..)) => Colour::Ycck,
            (4, _) => Colour::Cmyk,
            _ => return Err(invalid(&format!("it has {count} components"))),
        };
        let [height, width] = [[h1, h0], [w1, w0]].map(|side| u64::from(u16::from_be_bytes(side)));
        if height == 0 || width == 0 {
            return Err(invalid("its header gives no size"));
        }
        let scanned = scan
            .get(1..)
            .unwrap_or_default()
            .chunks_exact(2)
            .take(scan.first().map_or(0, |&count| count.into()));
        // A progressive file defines its codes as it goes.
        let lacking: Vec<_> = scanned
            .flat_map(|it| [it[1] >> 4, 16 | it[1] & 15])
            .filter(|id| frame & 3 != 2 && frame < 0xc8 && !codes.contains(id))
            .collect();
        let has_its_tables = lacking.iter().all(|id| id & 15 < 2)
            && components.iter().all(|it| quantisers.iter().any(|id| id & 15 == it[2]));
        let wants_codes = !lacking.is_empty() || codes.is_empty() && frame < 0xc8;
        let standard_codes =
            [0, 1, 16, 17].into_iter().filter(|id| wants_codes && !codes.contains(id)).collect();
        let sampling = components.iter().map(|it| (it[1] >> 4, it[1] & 15)).collect();
        Ok(Self {
            height,
            width,
            orientation: crate::exif::orientation(exif, xmp),
            colour,
            sampling,
            frame,
            precision,
            has_its_tables,
            is_coarse,
            standard_codes,
            segments,
            scan: at,
        })
    }

    /// Whether it has several scans that refine each other.
    pub fn is_progressive(&self) -> bool {
        self.frame & 3 == 2
    }

    /// Whether it is baseline or extended, with Huffman codes.
    pub(crate) fn is_sequential(&self) -> bool {
        matches!(self.frame, 0xc0 | 0xc1)
    }

    /// The largest factors, across and down.
    pub(super) fn most_sampling(&self) -> [u32; 2] {
        let larger = |[a, b]: [u32; 2], &(across, down): &(u8, u8)| {
            [a.max(across.into()), b.max(down.into())]
        };
        self.sampling.iter().fold([1, 1], larger)
    }

    pub(super) fn is_lossless(&self) -> bool {
        self.frame == LOSSLESS
    }

    pub(super) fn is_arithmetic(&self) -> bool {
        self.frame > 0xc8
    }

    /// `None` for factors that cameras and editors do not use.
    pub(crate) fn subsampling(&self) -> Option<Subsampling> {
        match *self.sampling {
            [_] => Some((0, 0)),
            [luma, blue, red] if blue == red => [(1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (4, 2)]
                .into_iter()
                .find(|(across, down)| luma == (across * blue.0, down * blue.1)),
            _ => None,
        }
    }

    /// How many samples its components have together.
    pub(crate) fn samples(&self) -> u64 {
        let each = self.sampling.iter().map(|&(across, down)| u64::from(across * down));
        self.height * self.width * each.clone().sum::<u64>() / each.max().unwrap_or(1).max(1)
    }

    /// Names this kind of file, if only libjpeg is sure to give libjpeg's picture for it.
    pub(crate) fn oddity(&self) -> Option<&'static str> {
        match (self.colour, self.subsampling()) {
            _ if self.is_arithmetic() => Some("arithmetic coding"),
            _ if self.is_lossless() => Some("lossless JPEGs"),
            _ if !self.has_its_tables => Some("JPEGs whose tables do not come first"),
            (Colour::Rgb | Colour::Cmyk | Colour::Ycck, _) => Some("JPEGs in RGB, CMYK or YCCK"),
            (_, None) => Some("unusual sampling factors"),
            // libjpeg does not interpolate so few samples of colour.
            (_, Some((2.., _))) if self.width <= 4 => Some("subsampled JPEGs under 5 pixels wide"),
            _ if self.is_coarse => Some("JPEGs of the lowest qualities"),
            _ => None,
        }
    }

    /// Whether an end marker follows the first scan's header. Coded data cannot contain one.
    pub(super) fn has_end(&self, bytes: &[u8]) -> bool {
        // Backwards, since nearly every file ends with it.
        memchr::memmem::rfind(&bytes[self.scan..], &END).is_some()
    }

    /// Refuses what no decoder here reads.
    pub(super) fn check(&self, bytes: &[u8]) -> Result<()> {
        if !matches!(self.frame, 0xc0..=0xc3 | 0xc9 | 0xca) {
            return Err(invalid("it is hierarchical, or lossless with arithmetic coding"));
        }
        let plain = matches!(
            (self.colour, &*self.sampling),
            (Colour::Gray, _) | (Colour::Rgb, [(1, 1), (1, 1), (1, 1)])
        );
        if self.is_lossless() && !plain {
            return Err(invalid("it is lossless, and neither grey nor RGB at full resolution"));
        }
        if self.precision != 8 {
            return Err(invalid(&format!(
                "it has {} bits a sample, and only 8 are supported",
                self.precision
            )));
        }
        // Its blocks cannot be counted, so only the end marker shows that it is whole.
        if self.is_arithmetic() && !self.has_end(bytes) {
            return Err(truncated());
        }
        Ok(())
    }
}

/// Where the next segment or the end marker is. Like libjpeg, this skips stray bytes.
pub(super) fn next_marker(bytes: &[u8], from: usize) -> Option<usize> {
    let is_marker = |pair: &[u8]| pair[0] == 0xff && !matches!(pair[1], 0 | 1 | 0xd0..=0xd8 | 0xff);
    Some(from + bytes[from..].windows(2).position(is_marker)?)
}

/// The body of the segment whose marker is at `at`, and where it ends.
pub(super) fn segment(bytes: &[u8], at: usize) -> Result<(&[u8], usize)> {
    let len = bytes.get(at + 2..at + 4).ok_or_else(truncated)?;
    let end = at + 2 + usize::from(u16::from_be_bytes([len[0], len[1]])).max(2);
    Ok((bytes.get(at + 4..end).ok_or_else(truncated)?, end))
}

/// Adds the first byte of each table in a segment, which identifies it.
fn list_tables(mut body: &[u8], ids: &mut Vec<u8>, mut len: impl FnMut(&[u8]) -> Option<usize>) {
    while let Some(&id) = body.first()
        && let Some(rest) = len(body).and_then(|len| body.get(len..))
    {
        if !ids.contains(&id) {
            ids.push(id);
        }
        body = rest;
    }
}

fn truncated() -> Error {
    invalid("it is truncated")
}

pub(super) fn invalid(why: &str) -> Error {
    Reason::InvalidImage.because(format!("the JPEG cannot be decoded: {why}"))
}

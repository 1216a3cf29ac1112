//! Repairs harmless flaws that libjpeg overlooks, so that our decoders accept the same files.

use once_cell::sync::Lazy;

use super::header::{Colour, END, Header};
use super::libjpeg;
use crate::picture::{Encoding, Mode};

/// Where a frame header has its first component's factors.
const FIRST_SAMPLING: usize = 11;

/// The most zeros at the end of a file without an end marker that are taken for data. An unfinished
/// download may be filled up with zeros, and those are valid codes.
const LAST_ZEROS: usize = 8;

/// The standard's Huffman tables, a segment each. The encoder writes them unless it is asked to optimise.
static TABLES: Lazy<Vec<Vec<u8>>> = Lazy::new(|| {
    let encoding = Encoding { mode: Mode::Rgb, quality: 1, subsample: false };
    let sample = libjpeg::encode(&[0; 3], [1, 1], encoding).expect("one pixel");
    let segments = Header::parse(&sample).expect("our own JPEG").segments;
    segments.into_iter().map(|range| sample[range].to_vec()).filter(|it| it[1] == 0xc4).collect()
});

/// The file without stray bytes between its segments, with the tables that a Motion JPEG frame
/// leaves out, with an end marker, and without a grey picture's sampling factors, which mean nothing
/// but which nvJPEG follows. `None` if it needs none of that.
pub fn mended(bytes: &[u8], header: &Header) -> Option<Vec<u8>> {
    let segments = || header.segments.iter().map(|range| &bytes[range.clone()]);
    let sampled_grey = header.colour == Colour::Gray && header.sampling != [(1, 1)];
    let gapless = 2 + segments().map(<[u8]>::len).sum::<usize>() == header.scan;
    let has_end = header.has_end(bytes);
    if header.standard_codes.is_empty() && has_end && gapless && !sampled_grey {
        return None;
    }
    let mut mended = bytes[..2].to_vec();
    for segment in segments() {
        let start = mended.len();
        mended.extend(segment);
        if sampled_grey && segment[1] == header.frame {
            mended[start + FIRST_SAMPLING] = 0x11;
        }
    }
    mended.extend(TABLES.iter().filter(|it| header.standard_codes.contains(&it[4])).flatten());
    mended.extend(&bytes[header.scan..]);
    if !has_end {
        let zeros = mended.iter().rev().take_while(|&&byte| byte == 0).count();
        mended.truncate(mended.len() - zeros.saturating_sub(LAST_ZEROS));
        mended.extend(END);
    }
    Some(mended)
}

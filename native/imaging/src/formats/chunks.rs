//! Finds chunks in PNG and WebP files, for the two things that their decoders do not tell in time.

use std::iter::successors;

type Chunk<'a> = (&'a [u8], &'a [u8]);

/// A PNG's EXIF data. The decoder would miss any that comes after the pixels.
pub fn png_exif(file: &[u8]) -> Option<&[u8]> {
    let chunk = |at: usize| {
        let (length, rest) = file.get(at..)?.split_first_chunk()?;
        let length = u32::from_be_bytes(*length) as usize;
        Some((rest.get(..4)?, rest.get(4..4 + length)?, at + 12 + length))
    };
    successors(chunk(8), |&(name, _, next)| chunk(next).filter(|_| name != b"IEND"))
        .find_map(|(name, body, _)| (name == b"eXIf").then_some(body))
}

/// A WebP's EXIF data. The decoder would allocate whatever length the chunk claims.
pub fn webp_exif(file: &[u8]) -> Option<&[u8]> {
    riff(file, 12).find_map(|(name, body)| (name == b"EXIF").then_some(body))
}

/// The most pixels that any lossy frame of a WebP claims. The decoder allocates for a frame before
/// it compares the frame with the size that the file declares.
pub fn webp_frame_pixels(file: &[u8]) -> u64 {
    let pixels = |(name, body): Chunk| match (name, body.get(6..10)) {
        (b"VP8 ", Some(&[w0, w1, h0, h1])) => side([w0, w1]) * side([h0, h1]),
        _ => 0,
    };
    // In an animation, the decoder takes whatever follows a frame's alpha for a lossy frame.
    let in_frame = |body| {
        let mut chunks = riff(body, 16);
        match chunks.next() {
            Some((b"ALPH", _)) => chunks.next().map_or(0, |(_, body)| pixels((b"VP8 ", body))),
            first => first.map_or(0, pixels),
        }
    };
    let each = |(name, body)| if name == b"ANMF" { in_frame(body) } else { pixels((name, body)) };
    riff(file, 12).map(each).max().unwrap_or(0)
}

fn side(bytes: [u8; 2]) -> u64 {
    u64::from(u16::from_le_bytes(bytes) & 0x3fff)
}

/// The names and bodies of the chunks from byte `start` on. The last body may be cut short.
fn riff(bytes: &[u8], start: usize) -> impl Iterator<Item = Chunk<'_>> {
    let chunk = move |at: usize| {
        let (name, rest) = bytes.get(at..)?.split_at_checked(4)?;
        let (length, rest) = rest.split_first_chunk()?;
        let length = u32::from_le_bytes(*length) as usize;
        Some((name, &rest[..length.min(rest.len())], at + 8 + length.next_multiple_of(2)))
    };
    successors(chunk(start), move |&(_, _, next)| chunk(next)).map(|(name, body, _)| (name, body))
}

//! What each format provides, and the steps that several have in common.

use gpu_mat_core::{Error, Reason, Result};

pub type Rgb = [u8; 3];

/// A file whose header has been read. Its errors say only what is wrong, and not with which format.
pub trait Reader {
    /// The height and the width, as stored.
    fn size(&self) -> [u64; 2];

    /// From 1 to 8, as in EXIF.
    fn orientation(&self) -> u8 {
        1
    }

    /// The most memory that `read` allocates.
    fn working_bytes(&self) -> u64;

    /// Fills dense rows, which start out black. As in Pillow, alpha is dropped, and of 16 bits the upper
    /// 8 are kept.
    fn read(&mut self, pixels: &mut [Rgb]) -> Result<()>;
}

pub fn invalid(why: impl ToString) -> Error {
    Reason::InvalidImage.because(why.to_string())
}

pub fn truncated() -> Error {
    invalid("it is truncated")
}

/// The little-endian number in `len` bytes at `at`.
pub fn number(bytes: &[u8], at: usize, len: usize) -> Result<u64> {
    let bytes = bytes.get(at..at + len).ok_or_else(truncated)?;
    Ok(bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
}

/// Value number `index` of a row of values of 1, 2, 4 or 8 bits.
pub fn packed(row: &[u8], index: usize, bits: usize) -> u8 {
    row[index * bits / 8] << (index * bits % 8) >> (8 - bits)
}

/// A colour for each index. Those that the file lacks are black.
pub fn palette(colours: impl Iterator<Item = Rgb>) -> [Rgb; 256] {
    let mut all = [[0; 3]; 256];
    all.iter_mut().zip(colours).for_each(|(entry, colour)| *entry = colour);
    all
}

//! What must hold for any bytes at all. The fuzz target calls this.

use super::{File, Format};
use crate::picture::Mode;

const MAX_PIXELS: u64 = 1 << 16;

/// A file that is read fills the size that it declared.
pub fn fuzz(bytes: &[u8]) {
    let format = Format::of(bytes, false).ok().filter(|&format| format != Format::Jpeg);
    let Some(Ok(file)) = format.map(|format| File::open(format, bytes)) else { return };
    let [height, width] = file.size();
    if height.saturating_mul(width) <= MAX_PIXELS
        && let Ok(pixels) = file.read(Mode::Rgb)
    {
        assert_eq!(pixels.len() as u64, height * width * 3);
    }
}

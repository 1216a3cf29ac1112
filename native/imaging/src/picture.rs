//! The settings that the JPEG codecs on the CPU and on the GPU have in common.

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

//! JPEG to mats and back, with nvJPEG where it can and on the CPU where it cannot.

mod admission;
mod cpu;
mod decode;
mod encode;
mod file;
mod header;
mod job;
mod lanes;
mod mend;
mod nvjpeg;
mod verify;

pub use admission::Admission;
pub use decode::decode;
pub use encode::encode;
pub use file::Bytes;
pub use header::{Colour, Header};
pub use job::{Client, Decoded, Decoding, Input, decoded_so_far};

/// The channels of a picture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Mode {
    Rgb,
    Bgr,
    Gray,
}

/// Who decodes, in the order in which they are tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backend {
    /// The GPU's JPEG engines.
    Hardware,
    /// nvJPEG's kernels, after Huffman decoding on the CPU.
    Hybrid,
    /// zune-jpeg.
    Cpu,
}

/// How to encode.
#[derive(Clone, Copy)]
pub struct Encoding {
    /// What the mat's channels are.
    pub mode: Mode,
    /// From 1 to 100.
    pub quality: u8,
    /// 4:2:0 rather than 4:4:4.
    pub subsample: bool,
}

impl Mode {
    fn channels(self) -> u64 {
        if self == Self::Gray { 1 } else { 3 }
    }
}

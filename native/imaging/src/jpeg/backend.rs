//! The decoders that a picture can be given to.

/// A kind of decoder. They are tried in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backend {
    /// The GPU's JPEG engines.
    Hardware,
    /// nvJPEG's kernels, after Huffman decoding on the CPU.
    Hybrid,
    /// zune-jpeg, or libjpeg for an unusual file.
    Cpu,
}

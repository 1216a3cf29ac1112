//! Checks that a JPEG codes every block of its picture, with tables of its own.
//!
//! The GPU's engines report no damage. They skip the blocks that a file lacks, which then show an
//! earlier picture, from memory that nvJPEG neither clears nor takes from a custom allocator. The
//! other decoders make up some missing blocks. So this follows every Huffman code of the file,
//! without computing any pixel.

mod blocks;
mod huffman;
mod intervals;
mod lossless;
mod machine;
mod quick;
mod walk;

pub use huffman::Code;
pub use intervals::unstuff;
#[cfg(feature = "cpu-kernels")]
pub use walk::walk;
pub use walk::{Form, LoneScan, lone_scan, lossless_pixels, verify};

//! Decodes PNG, WebP, GIF, BMP and TIFF files into mats, on the CPU.
//!
//! A call's files wait in the `queue`. When its turn comes, a `file` is opened and its size is
//! checked, and only then does `decode` give it memory. Each format has a `reader`, which gives
//! Pillow's picture for a file that has all its pixels, whatever else is wrong with it.

mod bmp;
mod decode;
mod file;
mod fuzz;
mod gif;
mod png;
mod queue;
mod reader;
mod tiff;
mod webp;

pub use decode::{Decoding, decode};
#[doc(hidden)]
pub use fuzz::fuzz;
pub use queue::{Job, enqueue};

//! Tells formats apart, and reads PNG, WebP, GIF, BMP and TIFF files on the CPU.
//!
//! Each format has a `reader`, which gives Pillow's picture for a file that has all its pixels,
//! whatever else is wrong with it.

mod bmp;
mod file;
mod format;
mod fuzz;
mod gif;
mod png;
mod reader;
mod tiff;
mod webp;

pub(crate) use file::File;
pub use format::Format;
#[doc(hidden)]
pub use fuzz::fuzz;

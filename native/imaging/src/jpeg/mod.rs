//! What is particular to JPEG: a file's `header`, the check that it is complete, decoding on the CPU,
//! and encoding.

pub(crate) mod cpu;
mod encode;
pub(crate) mod file;
mod fuzz;
mod header;
mod libjpeg;
mod mend;
mod verify;

pub(crate) use cpu::{decode_part, working_bytes};
pub use encode::encode;
#[doc(hidden)]
pub use fuzz::fuzz;
pub(crate) use header::Subsampling;
pub use header::{Colour, Header};
pub(crate) use verify::Form;

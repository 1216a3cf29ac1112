//! What is particular to JPEG: a file's `header`, the check that it is complete, decoding on the `cpu`
//! and in a GPU's `kernels`, and encoding.

mod coefficients;
pub(crate) mod cpu;
mod encode;
pub(crate) mod file;
#[cfg(feature = "cpu-kernels")]
mod fuzz;
mod header;
pub(crate) mod kernels;
mod libjpeg;
mod mend;
mod verify;

pub(crate) use cpu::{decode_part, working_bytes};
pub use encode::encode;
#[cfg(feature = "cpu-kernels")]
#[doc(hidden)]
pub use fuzz::fuzz;
pub(crate) use header::Subsampling;
pub use header::{Colour, Header};
pub(crate) use verify::Form;

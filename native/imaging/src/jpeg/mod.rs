//! Decodes JPEGs into mats and encodes mats, with nvJPEG where it can and on the CPU otherwise.
//!
//! `decode` reads each file's `header` and makes a `job` of it. The `scheduler` queues the jobs and
//! gives them to a back end in batches. While a file is decoded, other threads `verify` that it is
//! complete, and its pixels are handed over only if it is.

mod admission;
mod backend;
mod balance;
mod cpu;
mod decode;
mod encode;
mod file;
mod fuzz;
mod header;
mod job;
mod libjpeg;
mod mend;
mod scheduler;
mod verify;

pub use crate::picture::{Encoding, Mode};
pub use admission::Admission;
pub use backend::Backend;
pub(crate) use cpu::{decode_part, working_bytes};
pub use decode::decode;
pub use encode::encode;
pub use file::Bytes;
#[doc(hidden)]
pub use fuzz::fuzz;
pub use header::{Colour, Header};
pub use job::{Client, Decoded, Decoding, Input, decoded_so_far};

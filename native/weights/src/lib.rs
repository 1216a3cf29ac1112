//! Reads safetensors files into GpuMat's buffers, and writes them.
//!
//! The `safetensors` crate parses, checks and writes the headers. It wants a whole file in memory
//! for the data, so that is moved here, a chunk at a time. Files are read and never mapped: a
//! mapped file that shrinks would kill the process.
//!
//! - `types`: the format's element types
//! - `shard`: one file and its header
//! - `checkpoint`: the files and tensors that a path stands for
//! - `plan`: where each tensor goes in a few large buffers, and the reading
//! - `save`: writing a file

mod checkpoint;
mod plan;
mod save;
mod shard;
mod types;

pub use checkpoint::{Checkpoint, Tensor};
pub use plan::{Pack, Plan};
pub use save::save;

//! The three ways in which Python's array libraries hand each other memory. Each has a module that
//! exports a mat to another library, and imports another library's array.

mod array;
pub mod buffer;
pub mod cuda_array;
mod dispatch;
pub mod dlpack;
mod flipped;

pub use array::Array;
pub use dispatch::import;

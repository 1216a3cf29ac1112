//! Operations that read mats and write a mat. Each built-in one has a CUDA kernel (`.cu`, which
//! `bin/kernels` compiles to the `.gpu` file beside it) and a host version that gives the same results.

pub mod cloud;
pub mod convert;
pub mod draw;
pub mod element;
mod float16;
mod float8;
pub mod join;
pub mod kernel;
pub mod resize;

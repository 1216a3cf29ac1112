//! Bindings to NVIDIA's optional libraries. They are loaded at first use, so GpuMat builds and
//! runs without them.

mod loader;
pub mod nvjpeg;
pub mod nvrtc;

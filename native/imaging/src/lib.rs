//! Work on mats: JPEG, resizing, conversion, point clouds and users' own kernels. The core knows
//! nothing of them. Each but the last has a host version that gives the same results.

mod checks;
mod cloud;
mod convert;
pub mod jpeg;
mod kernel;
mod library;
mod nvrtc;
mod resize;

pub use cloud::transform;
pub use convert::convert;
pub use kernel::{Argument, Kernel};
pub use resize::{Filter, Recipe, Source, preprocess};

fn cores() -> usize {
    static CORES: once_cell::sync::Lazy<usize> =
        once_cell::sync::Lazy::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

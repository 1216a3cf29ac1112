//! Work on the contents of mats: decoding, resizing, conversion, point clouds and users' own kernels.
//!
//! The core knows nothing of this crate, which reaches memory through `Node::compute`. Everything
//! except users' kernels also runs on the host. `jpeg` builds on `ops`, and both build on `nvidia`.

mod checks;
mod cores;
mod exif;
pub mod formats;
pub mod jpeg;
mod nvidia;
mod ops;
mod picture;
mod scratch;

pub use ops::cloud::transform;
pub use ops::convert::convert;
pub use ops::draw::draw_boxes;
pub use ops::join::concatenate;
pub use ops::kernel::{Argument, Kernel};
pub use ops::resize::{Filter, Format, Matrix, Place, Recipe, Yuv, preprocess};

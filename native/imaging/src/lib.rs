//! Work on the contents of mats: decoding, resizing, conversion, point clouds and users' own kernels.
//!
//! The core knows nothing of this crate, which reaches memory through `Node::compute`. Everything
//! except users' kernels also runs on the host. `decode` builds on `jpeg`, `formats` and `ops`, and
//! those on `nvidia`.

mod checks;
pub mod decode;
mod exif;
pub mod formats;
pub mod jpeg;
mod nvidia;
mod ops;
mod orientation;
mod picture;
mod png_writer;
mod scratch;

pub use ops::cloud::transform;
pub use ops::convert::convert;
pub use ops::draw::draw_boxes;
pub use ops::element::{load, load_integer};
pub use ops::join::concatenate;
pub use ops::kernel::{Argument, Kernel};
pub use ops::resize::{Filter, Format, Matrix, Place, Recipe, Turn, Yuv, preprocess};
pub use picture::{Encoding, Mode, Window};
pub use png_writer::encode_png;

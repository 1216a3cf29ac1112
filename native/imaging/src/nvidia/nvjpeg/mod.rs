//! nvJPEG's decoder and encoder. Each has an nvJPEG handle and a CUDA stream of its own. They are
//! slow to make, so callers keep them until a failure leaves one in an unknown state.

mod api;
mod decoder;
mod encoder;
mod instance;

pub use api::{Planes, spoils_instance};
pub use decoder::Decoder;
pub use encoder::Encoder;

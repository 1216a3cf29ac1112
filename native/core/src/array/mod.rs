//! What an array looks like, apart from where its memory is: its element type and its layout.

mod dtype;
mod layout;

pub use dtype::{DType, Kind};
pub(crate) use layout::dense_strides;
pub use layout::{Layout, MAX_RANK};

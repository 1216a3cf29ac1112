//! What an array looks like, apart from where its memory is: its element type and its layout.

mod dtype;
mod layout;
mod tuple;

pub use dtype::{DType, Kind};
pub(crate) use layout::dense_strides;
pub use layout::{Layout, MAX_RANK};
pub use tuple::{Tuple, print_python_tuples};

//! The native side of `dumps` and `loads`. A message is one MessagePack value, with a handle in the
//! place of each array. docs/protocol.md has its bytes.

mod dump;
mod format;
mod load;
mod reader;

pub use dump::{Draft, Outline, dump_plain, dumps};
pub use load::loads_with_mats;

//! What Elixir's and Python's messages have in common. A message is one MessagePack value, with a
//! handle in the place of each array. docs/protocol.md has its bytes.

mod format;
mod reader;

pub use format::{BAD_KEY, HANDLE, HANDLE_BYTES, HEADER_BYTES, Limit, TUPLE};
pub use reader::{Reader, Token, duplicate_key, scan, scan_at_most, text};

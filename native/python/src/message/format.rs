//! The numbers that docs/protocol.md gives for messages. Elixir's are in `GpuMat.Message.Format`.

/// The extension type whose payload is a handle.
pub const HANDLE: i8 = 1;
/// The extension type whose payload is an array of the tuple's items.
pub const TUPLE: i8 = 2;

pub const BAD_KEY: &str = "a key is or holds a list, a map or a mat";

#[derive(Clone, Copy)]
pub enum Limit {
    Bytes = 1 << 30,
    Values = 10_000_000,
    Depth = 100,
    Tuple = 65_535,
}

impl Limit {
    /// Fails with the words for an error if `amount` is past the limit.
    pub fn check(self, amount: usize) -> Result<(), String> {
        let most = self as usize;
        Err(match self {
            _ if amount <= most => return Ok(()),
            Self::Bytes => format!("a message has at most {most} bytes: put bulk data in a mat"),
            Self::Values => format!("a message has at most {most} values: put bulk data in a mat"),
            Self::Depth => format!("a message has at most {most} levels of nesting"),
            Self::Tuple => format!("a tuple in a message has at most {most} items: use a list"),
        })
    }
}

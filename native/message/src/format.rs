//! The numbers that docs/protocol.md gives for messages.

/// The extension type whose payload is a handle.
pub const HANDLE: i8 = 1;
/// The extension type whose payload is an array of the tuple's items.
pub const TUPLE: i8 = 2;

/// The most bytes that a value takes beside its contents.
pub const HEADER_BYTES: usize = 9;
/// The most bytes that a handle takes.
pub const HANDLE_BYTES: usize = 2048;

/// What an error says about such a key.
pub const BAD_KEY: &str = "a key is or holds a list, a map or a mat";

/// The most that a message may have.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Limit {
    Bytes = 1 << 30,
    Values = 10_000_000,
    Depth = 100,
    Tuple = 65_535,
}

impl Limit {
    /// Fails with the words for an error if `amount` is past the limit.
    #[inline]
    pub fn check(self, amount: usize) -> Result<(), String> {
        if amount <= self as usize { Ok(()) } else { Err(self.words()) }
    }

    #[cold]
    fn words(self) -> String {
        let most = self as usize;
        match self {
            Self::Bytes => format!("a message has at most {most} bytes: put bulk data in a mat"),
            Self::Values => format!("a message has at most {most} values: put bulk data in a mat"),
            Self::Depth => format!("a message has at most {most} levels of nesting"),
            Self::Tuple => format!("a tuple in a message has at most {most} items: use a list"),
        }
    }
}

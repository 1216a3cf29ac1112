//! The one error type, and the switch that keeps calls from blocking.

use std::borrow::Cow;
use std::cell::Cell;

use rustix::io::Errno;

/// The result of anything that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// Why a call failed.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason { $($(#[$doc])* $variant,)* }

        impl Reason {
            /// The name that the peer protocol and the language bindings use.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// The inverse of [`Self::name`]. A name from a newer peer becomes `System`.
            pub fn from_name(name: &str) -> Self {
                match name { $($name => Self::$variant,)* _ => Self::System }
            }
        }
    };
}

reasons! {
    /// The caller's arguments are malformed.
    Argument = "argument",
    /// The channel has stopped.
    Closed = "closed",
    /// A kernel's source has errors.
    Compile = "compile",
    /// The driver failed.
    Cuda = "cuda",
    /// The process has no file descriptor to spare; freeing buffers may help.
    Descriptors = "descriptors",
    /// The handle was used up, revoked or has timed out.
    Expired = "expired",
    /// The frame is not a loan from this channel.
    ForeignFrame = "foreign_frame",
    /// The file is not a safetensors file that can be loaded.
    InvalidFile = "invalid_file",
    /// The handle is damaged or was never issued.
    InvalidHandle = "invalid_handle",
    /// The bytes are not a picture that can be decoded.
    InvalidImage = "invalid_image",
    /// The bytes are not a message, or are past its limits.
    InvalidMessage = "invalid_message",
    /// The address or IPC handle names no usable memory.
    InvalidPointer = "invalid_pointer",
    /// A stated limit, or one of the operating system's, is reached.
    Limit = "limit",
    /// There is no driver or no such GPU.
    NoCuda = "no_cuda",
    /// The layout is strided where a dense one is needed.
    NotContiguous = "not_contiguous",
    /// The memory cannot leave this process in the form asked for.
    NotExportable = "not_exportable",
    /// There is no such file or tensor.
    NotFound = "not_found",
    /// The layout leaves the buffer.
    OutOfBounds = "out_of_bounds",
    /// Memory is short now; freeing some may help.
    OutOfMemory = "out_of_memory",
    /// The process that allocated the buffer has ended.
    OwnerDown = "owner_down",
    /// The reference does not allow writing.
    ReadOnly = "read_only",
    /// The reference was released.
    Released = "released",
    /// Others hold the buffer in a way that excludes this call.
    Shared = "shared",
    /// The operating system failed in some other way.
    System = "system",
    /// The deadline passed.
    Timeout = "timeout",
    /// The size would not fit even if everything else were freed.
    TooLarge = "too_large",
    /// An optional library or engine is missing, or cannot do this.
    Unavailable = "unavailable",
    /// The owner cannot be reached from here.
    Unreachable = "unreachable",
    /// A peer runs an older GpuMat, which cannot do this.
    Unsupported = "unsupported",
    /// The call was made with [`Wait::No`] and has changed nothing: repeat it with [`Wait::Yes`].
    WouldBlock = "would_block",
    /// The memory or stream is on another device than the call needs.
    WrongDevice = "wrong_device",
    /// The object belongs to another process.
    WrongNode = "wrong_node",
}

/// A reason for programs and a message for people.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// What went wrong.
    pub reason: Reason,
    /// What happened and what to do about it.
    pub message: Cow<'static, str>,
    /// The driver's `CUresult`, if it was the driver that refused.
    pub cuda_code: Option<u32>,
}

impl Reason {
    /// The reason that users see. The others exist so that the bindings know what to do next.
    pub fn public(self) -> Self {
        match self {
            Self::TooLarge => Self::OutOfMemory,
            Self::Descriptors => Self::Limit,
            Self::WouldBlock => Self::System,
            reason => reason,
        }
    }

    /// Whether the call may succeed after `Node::relieve`.
    pub fn is_shortage(self) -> bool {
        matches!(self, Self::OutOfMemory | Self::Descriptors)
    }

    /// An error with this reason.
    pub fn because(self, message: impl Into<Cow<'static, str>>) -> Error {
        Error { reason: self, message: message.into(), cuda_code: None }
    }
}

impl Error {
    /// What a caller gets when the code that should have answered it has panicked.
    pub fn panicked() -> Self {
        Reason::System.because("GpuMat's native code panicked; this is a bug")
    }

    pub(crate) fn os(doing: &str, errno: Errno) -> Self {
        match errno {
            Errno::MFILE | Errno::NFILE => Self::descriptors(doing),
            Errno::NOMEM | Errno::NOSPC => {
                Reason::OutOfMemory.because(format!("out of host memory while {doing}"))
            }
            _ => Reason::System.because(format!("{doing} failed: {errno}")),
        }
    }

    pub(crate) fn descriptors(doing: &str) -> Self {
        Reason::Descriptors.because(format!(
            "out of file descriptors while {doing}: release some buffers or raise `ulimit -n`"
        ))
    }

    pub(crate) fn would_block() -> Self {
        Reason::WouldBlock.because("the call would block")
    }

    /// The same message and code under another reason.
    pub(crate) fn recast(self, reason: Reason) -> Self {
        Self { reason, ..self }
    }
}

/// Whether a call may block. With `No` it makes no driver call and ends within microseconds,
/// so it can run on a scheduler of the BEAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// Fail with [`Reason::WouldBlock`] instead of blocking.
    No,
    /// Take as long as it takes.
    Yes,
}

thread_local!(static MAY_WAIT: Cell<bool> = const { Cell::new(true) });

impl Wait {
    /// The host memory that can be copied or filled without leave to block.
    pub const BRIEF_BYTES: u64 = 256 << 10;

    /// Passes only if blocking is allowed.
    pub fn allowed(self) -> Result<()> {
        if self == Self::Yes && MAY_WAIT.get() { Ok(()) } else { Err(Error::would_block()) }
    }

    /// Runs work on host memory, with `Yes` taken as `No` throughout. After `WouldBlock`, the work
    /// has changed nothing, or can be repeated.
    pub fn never<T>(work: impl FnOnce() -> T) -> T {
        struct Restore(bool);
        impl Drop for Restore {
            fn drop(&mut self) {
                MAY_WAIT.set(self.0);
            }
        }
        let _restore = Restore(MAY_WAIT.replace(false));
        work()
    }
}

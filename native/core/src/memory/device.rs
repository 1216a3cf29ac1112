//! The plain values that describe memory: where it is, how it was made, and what may be done to it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The driver's `CUipcMemHandle`.
pub type IpcHandle = [u8; 64];

/// Where memory is. Two processes may have different ordinals for the same GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Device {
    /// Shared memory.
    Host,
    /// The GPU with this ordinal.
    Cuda(u32),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => write!(f, "the host"),
            Self::Cuda(ordinal) => write!(f, "GPU {ordinal}"),
        }
    }
}

/// What a reference may do. `Write` includes `Read`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Access {
    Read,
    Write,
}

/// How GPU memory is allocated. The host has one kind, which behaves like `Vmm`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Memory {
    /// From `cuMemAlloc`. Other processes map it through an IPC handle, and always writable.
    Default,
    /// From `cuMemCreate`. Other processes map it through a file descriptor, and their mappings
    /// outlive its owner.
    Vmm,
}

/// A device as users see it.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct DeviceInfo {
    pub device: Device,
    pub name: String,
    /// `None` for the host.
    pub uuid: Option<[u8; 16]>,
    pub total_bytes: u64,
    pub free_bytes: u64,
}

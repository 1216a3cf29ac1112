//! The messages between an owner and a holder, one to a packet.
//!
//! The order of variants and of fields is the wire format. Add at the end, under a new `VERSION`.

use bincode::config::{self, Configuration, Fixint, Limit, LittleEndian};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::handle::Ticket;
use super::ledger::{LeaseId, Tag, Terms};
use crate::memory::cache::BlockId;
use crate::{Error, Layout, Reason};

pub(crate) const VERSION: u16 = 1;
pub(crate) const MAX_PACKET: usize = 4096;

const CONFIG: Configuration<LittleEndian, Fixint, Limit<MAX_PACKET>> =
    config::standard().with_fixed_int_encoding().with_limit();

/// Chosen by the holder and never used twice. An `Open`'s is also the id of its lease.
pub(crate) type RequestId = u64;

/// Who a process says it is. For people to read; nothing relies on it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The OS pid, in the process's own namespace.
    pub pid: u32,
    /// For a BEAM, the node name.
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ToOwner {
    /// Comes first, once.
    Hello {
        version: u16,
        identity: Identity,
    },
    /// `mapped` says that the holder has the block already, so the open needs no `Confirm`.
    Open {
        lease: LeaseId,
        ticket: Ticket,
        mapped: bool,
    },
    /// The open has succeeded for good.
    Confirm {
        lease: LeaseId,
    },
    /// Ends a lease and gives its open back to the handle.
    Undo {
        lease: LeaseId,
    },
    Release {
        lease: LeaseId,
    },
    Revoke {
        request: RequestId,
        ticket: Ticket,
    },
    RevokeTag {
        request: RequestId,
        tag: Tag,
    },
    /// Asks for a new handle. A read handle suspends a write lease.
    Forward {
        request: RequestId,
        lease: LeaseId,
        layout: Layout,
        terms: Terms,
    },
    /// Asks to write again under a suspended lease.
    Resume {
        request: RequestId,
        lease: LeaseId,
    },
    /// Answered once everything before it has been acted on.
    Sync {
        request: RequestId,
    },
    Unmapped {
        block: BlockId,
    },
    Collected {
        round: u64,
    },
    /// The ring has entries, and its bell was set.
    Wake,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ToHolder {
    /// The owner will not serve this connection, and closes it.
    Goodbye {
        refusal: Refusal,
    },
    Reply {
        request: RequestId,
        outcome: Result<Answer, Refusal>,
    },
    /// The block is being freed.
    Unmap {
        block: BlockId,
    },
    /// The owner is short of memory: run the garbage collector.
    Collect {
        round: u64,
    },
    /// The packet's descriptor is the owner's board.
    Board,
    /// The packet's descriptor is this holder's ring.
    Ring,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Answer {
    Done,
    /// Unless the holder has the block, it comes as `ipc` or as the packet's descriptor.
    Opened {
        block_len: u64,
        ipc: Vec<u8>,
    },
    Forwarded {
        handle: Vec<u8>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Refusal {
    reason: String,
    message: String,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let message = error.message[..error.message.floor_char_boundary(MAX_PACKET / 2)].into();
        Self { reason: error.reason.name().into(), message }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match Reason::from_name(&refusal.reason) {
            Reason::WouldBlock => Reason::System,
            reason => reason,
        }
        .because(refusal.message)
    }
}

pub(crate) fn encode_into(value: &impl Serialize, bytes: &mut Vec<u8>) {
    bincode::serde::encode_into_std_write(value, bytes, CONFIG).expect("a Vec takes any value");
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(64);
    encode_into(value, &mut bytes);
    bytes
}

/// `None` unless the bytes are exactly one value.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let (value, used) = bincode::serde::decode_from_slice(bytes, CONFIG).ok()?;
    (used == bytes.len()).then_some(value)
}

/// What must hold for any bytes at all. The fuzz targets and the property tests call these.
#[doc(hidden)]
pub mod fuzz {
    use super::*;
    use crate::share::handle::{Handle, frame};

    /// Whatever decodes encodes to the same bytes.
    pub fn message(bytes: &[u8]) {
        if let Some(message) = decode::<ToOwner>(bytes) {
            assert_eq!(encode(&message), bytes);
        }
        if let Some(message) = decode::<ToHolder>(bytes) {
            assert_eq!(encode(&message), bytes);
        }
    }

    /// The same, with and without a valid frame; and a parsed layout's sizes do not overflow.
    pub fn handle(bytes: &[u8]) {
        for bytes in [bytes, &frame(bytes)] {
            if let Ok(handle) = Handle::parse(bytes) {
                let layout = handle.layout();
                assert_eq!(layout.extent().is_empty(), layout.bytes() == 0);
                assert!(!(layout.is_contiguous() && layout.repeats()));
                assert_eq!(Handle::new(handle.body).bytes(), bytes);
            }
        }
    }
}

#[cfg(test)]
mod tests;

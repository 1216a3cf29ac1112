//! What a channel and its ends in other processes say to each other through their pipe.
//!
//! The order of variants and of fields is the wire format.
//! A record of the pipe is one of these messages, and then the bytes of any `meta`.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::ids::{LeaseId, RequestId};
use super::refusal::Refusal;
use crate::Layout;

/// Which frames a subscriber gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// All of them. The writer waits when it falls behind.
    Every,
    /// The newest, whenever it has room.
    Latest,
}

/// How the bytes of a frame's `meta` are encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    /// MessagePack, as `GpuMat.Message` writes it.
    Message,
    /// Erlang's external term format.
    Erlang,
}

/// What a process attaches to a channel as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// It loans and publishes.
    Publisher,
    /// A new subscriber that reads `meta` as a message. In `Latest` mode it asks for each frame.
    #[allow(missing_docs)]
    Subscriber { mode: Mode, max_held: NonZeroU32 },
    /// The subscriber that the channel's own process has reserved under this number.
    Reserved(u64),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ToChannel {
    Loan {
        request: RequestId,
        timeout_ms: Option<u64>,
    },
    /// Nobody waits for this loan any more.
    Cancel {
        request: RequestId,
    },
    /// Suspends the loan's lease. The layout counts from the start of the block.
    Publish {
        slot: u32,
        lease: LeaseId,
        layout: Layout,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum FromChannel {
    Frame {
        #[serde(with = "serde_bytes")]
        handle: Vec<u8>,
        seq: u64,
        skipped: u64,
        format: Format,
    },
    /// The slot, and a write handle to it.
    Loaned { request: RequestId, outcome: Result<(u32, ByteBuf), Refusal> },
    /// No record follows it.
    Ended { why: Refusal },
    /// A loan that nobody has asked for yet. The channel may revoke its handle at any time.
    Spare {
        slot: u32,
        #[serde(with = "serde_bytes")]
        handle: Vec<u8>,
    },
}

//! The messages between an owner and a holder, one to a packet.
//!
//! The order of variants and of fields is the wire format. Add at the end, and say in `version`
//! from which version on the new message may be sent.

use serde::{Deserialize, Serialize};

use super::channel::Role;
use super::ids::{LeaseId, RequestId, Tag, Ticket};
use super::refusal::Refusal;
use super::terms::Terms;
use crate::Layout;
use crate::memory::cache::BlockId;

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
    /// The claim log has new entries, and the owner had asked to be told.
    Wake,
    /// Makes a link to the channel whose address has this ticket. It is answered under the link's
    /// number, with the descriptor of its pipe.
    Attach {
        link: RequestId,
        ticket: Ticket,
        role: Role,
    },
    Detach {
        link: RequestId,
    },
    /// The link's pipe has a record or room, and the owner had asked to be told.
    Bell {
        link: RequestId,
    },
    /// A subscriber that gets frames on request wants one.
    Ask {
        link: RequestId,
    },
    /// Asks why a subscriber gets no frame.
    Explain {
        request: RequestId,
        link: RequestId,
    },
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
    /// The packet's descriptor is the owner's open table.
    OpenTable,
    /// The packet's descriptor is this holder's claim log.
    ClaimLog,
    /// The link's pipe has a record or room, and the holder had asked to be told.
    Bell {
        link: RequestId,
    },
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
    Explained {
        text: String,
    },
}

#[cfg(test)]
mod tests;

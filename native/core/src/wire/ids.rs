//! The numbers by which processes name owners, handles, leases and requests to each other.

use serde::{Deserialize, Serialize};

/// Random, and new for each process.
pub(crate) type OwnerId = u128;
/// Chosen by the owner, and never used twice.
pub(crate) type HandleId = u64;
/// Chosen by the holder, and never used twice.
pub(crate) type RequestId = u64;
/// The id of the request that opened the lease.
pub(crate) type LeaseId = u64;

/// A number under which several handles can be revoked at once. Take it from `unique_id`.
pub type Tag = u64;

/// Marks the tags that stand for a mat. The others stand for a process that is watched.
const REFERENCE_BIT: Tag = 1 << 63;

/// The tag of the handles that are shared from one opened or borrowed mat.
pub(crate) fn reference_tag(grant: u64) -> Tag {
    grant | REFERENCE_BIT
}

pub(crate) fn is_reference_tag(tag: Tag) -> bool {
    tag & REFERENCE_BIT != 0
}

/// What a peer shows the owner to prove that it has a handle, unaltered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ticket {
    pub id: HandleId,
    pub secret: u128,
    pub digest: u64,
}

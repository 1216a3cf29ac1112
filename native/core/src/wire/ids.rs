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

/// What a peer shows the owner to prove that it has a handle, unaltered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ticket {
    pub id: HandleId,
    pub secret: u128,
    pub digest: u64,
}

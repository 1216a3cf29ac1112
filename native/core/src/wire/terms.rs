//! What a handle allows, as the sharer asks for it.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

use super::ids::Tag;
use crate::Access;

/// What a handle allows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// The access of an opened mat.
    pub access: Access,
    /// How often it opens; `None` for no limit.
    pub opens: Option<NonZeroU32>,
    /// How many milliseconds it lasts; `None` for no limit.
    pub ttl_ms: Option<u64>,
    /// Whether the sender gives up its own reference. The buffer must have no other handle or lease.
    pub moved: bool,
    /// The sender's tags for it.
    pub tags: Vec<Tag>,
}

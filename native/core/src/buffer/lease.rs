//! What a grant needs of the lease behind an opened handle.
//!
//! `owner` implements this for a handle that is opened in its own process, and `holder` for one
//! whose owner is another process.

use std::sync::Arc;
use std::time::Instant;

use super::heap::Buffer;
use crate::wire::LeaseId;
use crate::{Handle, Layout, Promise, Result, Tag, Terms, Wait};

/// One opened handle. Dropping it tells the owner.
pub(crate) trait Lease: Send + Sync {
    /// Uses the open up for good. Until then, dropping the lease gives the open back.
    fn confirm(&self);

    /// Gets a new handle to the buffer from its owner.
    fn forward(&self, request: Forward<'_>, wait: Wait) -> Result<Promise<Handle>>;

    /// The owner, unless that is this process.
    fn remote_owner(&self) -> Option<Arc<dyn RemoteOwner>> {
        None
    }

    /// The number by which the owner knows it, unless that is this process.
    fn remote_id(&self) -> Option<LeaseId> {
        None
    }

    /// Whether a write handle has ever been forwarded to a remote owner.
    fn has_forwarded_writing(&self) -> bool {
        false
    }

    /// Whether the mat has been forwarded for reading, and so must be resumed before a write.
    fn is_suspended(&self) -> bool {
        false
    }

    /// Asks the owner for leave to write again.
    fn resume(&self, _buffer: &Buffer, _deadline: Option<Instant>) -> Promise<()> {
        Promise::ready(())
    }

    /// Revokes the handles that were forwarded to a remote owner under a tag.
    fn revoke_forwarded(&self, _tag: Tag, _deadline: Option<Instant>) -> Promise<()> {
        Promise::ready(())
    }
}

/// A request for a new handle to a mat that was itself opened from a handle.
pub(crate) struct Forward<'a> {
    pub buffer: &'a Arc<Buffer>,
    /// Its offset counts from the buffer's start.
    pub layout: Layout,
    pub terms: &'a Terms,
    /// Those of the terms' tags that the caller may later pass to `Node::revoke_tag`.
    pub callers_tags: &'a [Tag],
    pub deadline: Option<Instant>,
}

/// Another process whose buffers we have opened.
pub(crate) trait RemoteOwner: Send + Sync {
    /// Whether the owner is known to have died.
    fn is_down(&self) -> bool;

    /// Resolves when the owner can see all that we have sent, or has been found stalled.
    fn flushed(&self) -> Promise<()>;

    /// Resolves when the owner has acted on all that we have sent, or at the deadline.
    fn synced(&self, deadline: Option<Instant>) -> Promise<()>;

    /// Calls `callback`, on one of the library's threads, when the owner has died.
    fn watch(self: Arc<Self>, callback: Box<dyn FnOnce() + Send>) -> OwnerWatch;
}

/// A callback that waits for an owner's death. Dropping this cancels it.
pub struct OwnerWatch(pub(crate) Option<Box<dyn FnOnce() + Send + Sync>>);

impl Drop for OwnerWatch {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|cancel| cancel());
    }
}

//! What a peer needs of the channels that this process owns. `channel` implements it.

use std::sync::Arc;

use super::peers::Connected;
use crate::Result;
use crate::os::fork::Descriptor;
use crate::wire::{RequestId, Role};

/// A running channel.
pub(crate) trait Service: Send + Sync {
    /// Makes a link, and gives the file of its pipe.
    fn attach(
        self: Arc<Self>,
        peer: Arc<dyn Connected>,
        link: RequestId,
        role: Role,
    ) -> Result<(Arc<dyn Attached>, Descriptor)>;
}

/// One link to a channel. No method blocks.
pub(crate) trait Attached: Send + Sync {
    /// The peer has written to the pipe, or made room in it.
    fn bell(&self);

    /// A subscriber that gets frames on request wants one.
    fn ask(&self);

    /// Who holds the frames, if that is why the subscriber gets none.
    fn explain(&self) -> Option<String>;

    fn detach(&self, died: bool);
}

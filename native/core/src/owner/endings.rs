//! Remembers why recent handles ended, so that an open that comes too late is told the real cause.

use std::collections::BTreeMap;

use crate::wire::HandleId;
use crate::{Error, Reason};

/// How many endings are remembered. Handles that were simply used up take no room.
const REMEMBERED: usize = 1 << 16;

/// Why a handle has no opens left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    UsedUp,
    Revoked,
    TimedOut,
    WatchEnded,
    ForwarderDied,
}

#[derive(Debug, Default)]
pub(super) struct Endings {
    early: BTreeMap<HandleId, Ending>,
    /// The endings of the handles up to this one may have been forgotten.
    forgotten: Option<HandleId>,
}

impl Endings {
    /// For a handle that ends while it still has opens.
    pub fn record(&mut self, id: HandleId, ending: Ending) {
        self.early.insert(id, ending);
        if self.early.len() > REMEMBERED {
            self.forgotten = self.forgotten.max(self.early.pop_first().map(|(id, _)| id));
        }
    }

    /// The refusal for a handle that was issued and is no longer in the ledger.
    pub fn refusal(&self, id: HandleId) -> Error {
        match self.early.get(&id) {
            Some(ending) => ending.refusal(),
            None if Some(id) > self.forgotten => Ending::UsedUp.refusal(),
            None => Reason::Expired.because(
                "the handle has no opens left: it was used, revoked or timed out long ago",
            ),
        }
    }
}

impl Ending {
    pub fn refusal(self) -> Error {
        Reason::Expired.because(match self {
            Self::UsedUp => "the handle has no opens left: they are used up (see `opens:`)",
            Self::Revoked => "the handle has no opens left: it was revoked",
            Self::TimedOut => "the handle has no opens left: it timed out (see `ttl:`)",
            Self::WatchEnded => {
                "the handle has no opens left: the process that it watched has exited. That is the \
                 one given as `watch:`, the sharer if `ttl:` was infinite, or the receiver that the \
                 handle was sent to"
            }
            Self::ForwarderDied => {
                "the handle has no opens left: it had no time limit, and the OS process that \
                 forwarded it has ended"
            }
        })
    }
}

//! Where one subscriber's frames go, and the handles that it has been sent.

use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::sync::Arc;

use super::frame::{Frame, Sink};
use super::ring::{Sent, Slot};
use crate::wire::{Format, HandleId};
use crate::{Access, Receipt, Tag, Terms};

pub(super) struct Outlet {
    pub way: Way,
    /// Those of its handles.
    pub terms: Terms,
    /// Frames that it holds by the ring's count, and that have no handle yet.
    pub unsent: VecDeque<(Sent<Arc<Frame>>, Receipt)>,
    /// The handles of the other frames that it holds, oldest first.
    pub sent: VecDeque<(Slot, HandleId)>,
}

pub(super) enum Way {
    Local(Sink),
    /// The port is `None` until a reserved subscriber has attached.
    Port(Option<u64>, Format),
}

impl Way {
    /// Its index in `Gauges::readers`.
    pub fn reader(&self) -> usize {
        match self {
            Self::Local(_) => 0,
            Self::Port(_, Format::Erlang) => 1,
            Self::Port(_, Format::Message) => 2,
        }
    }
}

impl Outlet {
    pub fn new(way: Way, tag: Option<Tag>) -> Self {
        Self {
            way,
            terms: terms(Access::Read, tag),
            unsent: VecDeque::new(),
            sent: VecDeque::new(),
        }
    }

    pub fn returned(&mut self, slot: Slot) {
        self.sent.iter().position(|it| it.0 == slot).and_then(|index| self.sent.remove(index));
    }
}

/// One open, with no time limit.
pub(super) fn terms(access: Access, tag: Option<Tag>) -> Terms {
    let tags = tag.into_iter().collect();
    Terms { access, opens: NonZeroU32::new(1), ttl_ms: None, moved: false, tags }
}

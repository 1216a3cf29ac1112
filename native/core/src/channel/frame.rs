//! A published frame, and the forms in which its `meta` reaches each kind of subscriber.

use std::sync::Arc;

use crate::wire::Format;
use crate::{Error, Handle, Note};

/// What a publisher sends along with a frame. A `message` alone serves every subscriber.
#[derive(Clone, Default)]
pub struct Meta {
    /// The value itself, for subscribers in the channel's own process.
    pub local: Option<Note>,
    /// In Erlang's external term format, for other nodes.
    pub erlang: Option<Arc<Vec<u8>>>,
    /// As a message, for any language.
    pub message: Option<Arc<Vec<u8>>>,
}

/// Which fields of a [`Meta`] the subscribers read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Forms {
    pub local: bool,
    pub erlang: bool,
    pub message: bool,
}

impl Meta {
    pub(super) fn covers(&self, forms: Forms) -> bool {
        (self.local.is_some() || !forms.local)
            && (self.erlang.is_some() || !forms.erlang)
            && (self.message.is_some() || !forms.message)
    }

    pub(super) fn encoded(&self, preferred: Format) -> (Format, Option<&Arc<Vec<u8>>>) {
        match &self.erlang {
            Some(bytes) if preferred == Format::Erlang => (Format::Erlang, Some(bytes)),
            _ => (Format::Message, self.message.as_ref()),
        }
    }
}

pub(super) struct Frame {
    /// What the handle of each subscriber is made from.
    pub draft: Handle,
    pub meta: Meta,
}

/// One frame for one subscriber.
pub struct Delivery {
    /// The bytes of a read handle with one open.
    pub handle: Vec<u8>,
    /// Counts the published frames from 1.
    pub seq: u64,
    /// How many frames this subscriber missed just before.
    pub skipped: u64,
    /// At least one of its forms is set.
    pub meta: Meta,
}

/// What a subscriber is told.
pub enum Notice {
    /// The next frame.
    Frame(Delivery),
    /// No frame follows, for this reason.
    Ended(Error),
}

/// Takes a subscriber's notices, in order, on one of the library's threads. It must not block.
pub type Sink = Arc<dyn Fn(Notice) + Send + Sync>;

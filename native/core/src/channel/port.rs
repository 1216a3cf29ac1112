//! The channel's side of a link to another process.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::ring::User;
use crate::Result;
use crate::ipc::pipe::{Payload, Pipe};
use crate::owner::Connected;
use crate::wire::{FromChannel, RequestId, ToHolder};

/// The most loans that one publisher waits for, or has left unread.
pub(super) const MAX_REQUESTS: usize = 1 << 14;

/// A port's number is also the tag of its loans' handles.
pub(super) struct Port {
    pub peer: Arc<dyn Connected>,
    /// The number by which the peer knows the link.
    pub link: RequestId,
    pub pipe: Pipe,
    /// `None` for a publisher.
    pub subscriber: Option<User>,
    /// The place in the line of borrowers of each request that waits.
    pub requests: BTreeMap<RequestId, u64>,
    /// When its last frame was read.
    pub published: Option<Instant>,
}

impl Port {
    pub fn send(&mut self, message: &FromChannel, payload: Option<&Payload>) {
        self.pipe.send(message, payload);
        self.ring_if_asked();
    }

    pub fn answer(&mut self, request: RequestId, outcome: Result<(u32, Vec<u8>)>) {
        self.requests.remove(&request);
        let outcome = outcome.map(|(slot, handle)| (slot, handle.into())).map_err(Into::into);
        self.send(&FromChannel::Loaned { request, outcome }, None);
    }

    pub fn ring_if_asked(&mut self) {
        if self.pipe.take_bell() {
            self.peer.send(&ToHolder::Bell { link: self.link });
        }
    }
}

pub(super) fn name(peer: &dyn Connected) -> String {
    let who = peer.identity();
    format!("{} (OS pid {})", who.name, who.pid)
}

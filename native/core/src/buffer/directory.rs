//! Finds the grants behind an address or IPC handle that this node has given out.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::Grant;
use crate::IpcHandle;
use crate::sync::Mutex;

const PAGE: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Key {
    /// The start of a grant's window.
    Address(u64),
    Ipc(IpcHandle),
}

#[derive(Default)]
pub(crate) struct Directory(Mutex<State>);

#[derive(Default)]
struct State {
    grants: BTreeMap<(Key, u64), Weak<Grant>>,
    /// The longest window listed, which bounds how far back an address's grant can start.
    longest: u64,
}

impl Directory {
    pub(super) fn insert(&self, key: Key, grant: &Arc<Grant>) {
        let mut state = self.0.lock();
        state.longest = state.longest.max(grant.window.end - grant.window.start);
        state.grants.insert((key, grant.id), Arc::downgrade(grant));
    }

    pub(super) fn remove(&self, key: Key, grant: u64) {
        let mut state = self.0.lock();
        state.grants.remove(&(key, grant));
        if state.grants.is_empty() {
            state.longest = 0;
        }
    }

    /// The grants that contain an address or go by an IPC handle, widest access first.
    pub fn find(&self, key: Key) -> Vec<Arc<Grant>> {
        let earliest = match key {
            Key::Address(address) => Key::Address(address.saturating_sub(self.0.lock().longest)),
            Key::Ipc(_) => key,
        };
        let (mut found, mut from) = (Vec::new(), Some((earliest, 0)));
        // A page at a time, because opens and releases on a scheduler take this lock too.
        while let Some(first) = from {
            let state = self.0.lock();
            let mut near = state.grants.range(first..=(key, u64::MAX));
            found.extend(near.by_ref().take(PAGE).filter_map(|(_, grant)| grant.upgrade()));
            from = near.next().map(|(&next, _)| next);
        }
        if let Key::Address(address) = key {
            found.retain(|grant| grant.window.contains(&address) || grant.window.start == address);
        }
        found.sort_by_key(|grant| std::cmp::Reverse(grant.access));
        found
    }
}

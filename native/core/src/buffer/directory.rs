//! Finds the grants behind an address or IPC handle that this process has given out, so that a bare
//! pointer that comes back gets the lifetime and bounds of the mat that it came from.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use crate::IpcHandle;
use crate::os::locks::Mutex;

/// How many entries are looked at under one hold of the lock, which schedulers take too.
const PAGE: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Key {
    /// The start of a grant's window.
    Address(u64),
    Ipc(IpcHandle),
}

pub(super) struct Directory<T>(Mutex<State<T>>);

struct State<T> {
    entries: BTreeMap<(Key, u64), Weak<T>>,
    /// The longest window listed, which bounds how far before an address its window can start.
    longest: u64,
}

impl<T> Default for Directory<T> {
    fn default() -> Self {
        Self(Mutex::new(State { entries: BTreeMap::new(), longest: 0 }))
    }
}

impl<T> Directory<T> {
    pub fn insert(&self, key: Key, id: u64, window_len: u64, entry: &Arc<T>) {
        let mut state = self.0.lock();
        state.longest = state.longest.max(window_len);
        state.entries.insert((key, id), Arc::downgrade(entry));
    }

    pub fn remove(&self, key: Key, id: u64) {
        let mut state = self.0.lock();
        state.entries.remove(&(key, id));
        if state.entries.is_empty() {
            state.longest = 0;
        }
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.0.lock().entries.values().filter_map(Weak::upgrade).collect()
    }

    /// The entries under an IPC handle, or all those that start close enough before an address
    /// to contain it.
    pub fn candidates(&self, key: Key) -> Vec<Arc<T>> {
        let earliest = match key {
            Key::Address(address) => Key::Address(address.saturating_sub(self.0.lock().longest)),
            Key::Ipc(_) => key,
        };
        let (mut found, mut from) = (Vec::new(), Some((earliest, 0)));
        while let Some(first) = from {
            let state = self.0.lock();
            let mut near = state.entries.range(first..=(key, u64::MAX));
            found.extend(near.by_ref().take(PAGE).filter_map(|(_, entry)| entry.upgrade()));
            from = near.next().map(|(&next, _)| next);
        }
        found
    }
}

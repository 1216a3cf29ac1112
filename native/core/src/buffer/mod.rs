//! Who keeps memory alive.
//!
//! A [`Reference`] is what a user holds and releases. It points to a `Grant`, which fixes the
//! bounds and access and carries any lease. A grant points to a `Buffer`: the memory and the
//! order of work on it. Each call, and each piece of queued GPU work, holds the grant through a
//! `Use`, so memory goes back exactly when the last of all these is dropped.

mod directory;
mod grant;
mod heap;
mod order;
mod reference;

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::memory::cache::Block;
use crate::memory::{Device, Region};
use crate::sync::Mutex;
use crate::threads::REAPER;
use crate::{IpcHandle, unique_id};
pub(crate) use directory::Key;
pub(crate) use grant::Grant;
pub use grant::Origin;
pub(crate) use heap::{Heap, Totals};
pub(crate) use order::Scope;
pub(crate) use reference::Use;
pub use reference::{Mat, Pin, Reference};

/// Something of the caller's that is kept with a buffer or a pin, and shown by `Node::buffers`.
pub type Note = Arc<dyn Any + Send + Sync>;

pub(crate) type BufferId = u64;

/// Memory, for as long as it means one thing.
pub(crate) struct Buffer {
    pub id: BufferId,
    pub device: Device,
    pub address: u64,
    /// The size asked for; the block may be larger.
    pub len: u64,
    pub source: Source,
    pub note: Option<Note>,
    pub order: order::Order,
    pub pins: Mutex<BTreeMap<u64, Note>>,
    /// References that are not released.
    references: AtomicUsize,
    heap: &'static Heap,
}

pub(crate) enum Source {
    /// This process allocated it.
    Own(Arc<Block>),
    /// A peer's block, which leases protect.
    Mapped(Box<dyn Region>),
    /// Foreign memory, with our mapping of it if it came as an IPC handle or a name.
    Borrowed(Option<Box<dyn Region>>),
}

impl Buffer {
    pub fn new(
        heap: &'static Heap,
        device: Device,
        address: u64,
        len: u64,
        source: Source,
    ) -> Self {
        Self {
            id: unique_id(),
            device,
            address,
            len,
            source,
            note: None,
            order: order::Order::default(),
            pins: Mutex::default(),
            references: AtomicUsize::new(0),
            heap,
        }
    }

    pub fn block(&self) -> Option<&Arc<Block>> {
        match &self.source {
            Source::Own(block) => Some(block),
            _ => None,
        }
    }

    pub fn references(&self) -> usize {
        self.references.load(SeqCst)
    }

    /// The IPC handle through which this memory was opened, if it was.
    pub fn imported_as(&self) -> Option<IpcHandle> {
        match &self.source {
            Source::Mapped(region) | Source::Borrowed(Some(region)) => region.opened_by(),
            _ => None,
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        match std::mem::replace(&mut self.source, Source::Borrowed(None)) {
            Source::Own(block) => self.heap.retire(self.id, self.len, block),
            Source::Mapped(region) => {
                let heap = self.heap;
                REAPER.run(move || heap.unmap(region));
            }
            Source::Borrowed(Some(region)) => REAPER.run(move || drop(region)),
            Source::Borrowed(None) => {}
        }
    }
}

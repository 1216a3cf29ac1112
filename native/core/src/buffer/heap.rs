//! All the memory of one node: its own buffers and its mappings of other nodes'.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::directory::Directory;
use super::{Buffer, BufferId, Note, Source};
use crate::memory::cache::{Block, Cache};
use crate::memory::{Device, Memory, Region};
use crate::sync::Mutex;
use crate::threads::COLLECTOR;
use crate::{Reason, Result, Wait};

pub(crate) struct Heap {
    pub cache: &'static Cache,
    pub directory: Directory,
    state: Mutex<State>,
}

pub(crate) struct Totals {
    pub live_bytes: u64,
    pub live_buffers: u64,
    pub cached_bytes: u64,
    pub freeing_bytes: u64,
    pub mapped_bytes: u64,
}

#[derive(Default)]
struct State {
    live: BTreeMap<BufferId, Weak<Buffer>>,
    live_bytes: u64,
    /// The length of each mapping, by address and then once for each time that it is open.
    mappings: BTreeMap<u64, (u64, usize)>,
    mapped_bytes: u64,
}

impl Heap {
    pub fn start() -> Result<&'static Self> {
        let heap = Self {
            cache: Cache::start()?,
            directory: Directory::default(),
            state: Mutex::default(),
        };
        Ok(Box::leak(Box::new(heap)))
    }

    /// A buffer of `len` bytes, and whether it is known to be all zeroes.
    pub fn allocate(
        &'static self,
        (device, memory): (Device, Memory),
        len: u64,
        note: Option<Note>,
        wait: Wait,
    ) -> Result<(Arc<Buffer>, bool)> {
        let memory = if device == Device::Host { Memory::Default } else { memory };
        let reuse = || self.cache.reuse(device, memory, len).map(|block| (block, false));
        let fresh = || Ok((self.cache.allocate(device, memory, len)?, device == Device::Host));
        let (block, zeroed) =
            match reuse().map_or_else(|| wait.allowed().and_then(|()| fresh()), Ok) {
                Err(error) if matches!(error.reason, Reason::OutOfMemory | Reason::Descriptors) => {
                    COLLECTOR.flush();
                    reuse().map(Ok).unwrap_or_else(|| {
                        self.cache.evict_all();
                        reuse().map_or_else(fresh, Ok)
                    })?
                }
                other => other?,
            };
        let mut buffer = Buffer::new(self, device, block.address, len, Source::Own(block));
        buffer.note = note;
        let buffer = Arc::new(buffer);
        let mut state = self.state.lock();
        state.live.insert(buffer.id, Arc::downgrade(&buffer));
        state.live_bytes += len;
        Ok((buffer, zeroed))
    }

    pub(super) fn retire(&self, id: BufferId, len: u64, block: Arc<Block>) {
        let mut state = self.state.lock();
        self.cache.give_back(block);
        state.live.remove(&id);
        state.live_bytes -= len;
    }

    /// Wraps a mapping of a peer's block.
    pub fn adopt(&'static self, device: Device, region: Box<dyn Region>, len: u64) -> Arc<Buffer> {
        let mut state = self.state.lock();
        state.mappings.entry(region.address()).or_insert((len, 0)).1 += 1;
        state.mapped_bytes += len;
        Arc::new(Buffer::new(self, device, region.address(), len, Source::Mapped(region)))
    }

    pub(super) fn unmap(&self, region: Box<dyn Region>) {
        let mut state = self.state.lock();
        let (len, opens) = state.mappings.get_mut(&region.address()).expect("listed by `adopt`");
        let len = *len;
        *opens -= 1;
        if *opens == 0 {
            state.mappings.remove(&region.address());
        }
        drop(state);
        drop(region);
        self.state.lock().mapped_bytes -= len;
    }

    /// Whether the address is in memory that this node may free or unmap.
    pub fn manages(&self, address: u64) -> bool {
        let state = self.state.lock();
        let before = state.mappings.range(..=address).next_back();
        let mapped = before.is_some_and(|(start, (len, _))| address - start < *len);
        drop(state);
        mapped || self.cache.contains(address)
    }

    /// The counters for memory, in which no block counts twice.
    pub fn totals(&self) -> Totals {
        let state = self.state.lock();
        let (cached_bytes, freeing_bytes) = self.cache.spare_bytes();
        let (live_bytes, live_buffers) = (state.live_bytes, state.live.len() as u64);
        Totals {
            live_bytes,
            live_buffers,
            cached_bytes,
            freeing_bytes,
            mapped_bytes: state.mapped_bytes,
        }
    }

    /// The oldest live buffer after `id`. A walk by this never holds the lock for long.
    pub fn buffer_after(&self, id: BufferId) -> Option<Arc<Buffer>> {
        self.state.lock().live.range(id + 1..).find_map(|(_, buffer)| buffer.upgrade())
    }
}

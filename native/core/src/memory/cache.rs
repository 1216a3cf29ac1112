//! Keeps blocks of memory for reuse. Allocating one costs about 100 µs, and mapping it in another
//! process costs more, so a block that is no longer used waits here for the next allocation.
//!
//! A block is in use, idle in the cache, or being freed. Peers that have mapped it keep it alive
//! through its `Arc`, so it is really freed when the last of them has let go.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use once_cell::sync::OnceCell;

use super::host::system;
use super::{Device, Export, Memory, Region};
use crate::os::locks::Mutex;
use crate::os::promise::Resolver;
use crate::os::threads::{Alarm, REAPER};
use crate::os::timers;
use crate::{Promise, Reason, Result, Wait, unique_id};

/// An idle block is freed after this long.
const IDLE_LIFE: Duration = Duration::from_secs(10);
const MAX_IDLE_BLOCKS: u64 = 256;
/// How long anyone waits for peers to unmap a block. Only a stopped or overloaded one takes so long.
const PEER_PATIENCE: Duration = Duration::from_secs(1);

/// Unique for the life of the process.
pub(crate) type BlockId = u64;

/// One allocation.
pub(crate) struct Block {
    pub id: BlockId,
    pub device: Device,
    pub memory: Memory,
    pub address: u64,
    pub len: u64,
    /// False if the driver lets no other process map it. Its handles then open by copy.
    pub is_mappable: bool,
    region: Option<Box<dyn Region>>,
    export: OnceCell<Export>,
    recyclable: AtomicBool,
    /// Its key in `State::freeing`, once it is being freed.
    freeing_stamp: AtomicU64,
    /// The most idle bytes that the cache keeps when this block joins them.
    idle_allowance: u64,
    cache: &'static Cache,
}

impl Block {
    /// What a peer needs to map the block. The first call may block.
    pub fn export(&self, wait: Wait) -> Result<&Export> {
        if let Some(export) = self.export.get() {
            return Ok(export);
        }
        wait.allowed()?;
        self.export.get_or_try_init(|| self.region().export())
    }

    /// Does the slow part of the first share, so that answering an open never blocks.
    pub fn prepare_export(&self, wait: Wait) -> Result<()> {
        if self.is_mappable { self.export(wait).map(drop) } else { Ok(()) }
    }

    pub fn region(&self) -> &dyn Region {
        self.region.as_deref().expect("set until drop")
    }

    /// Has the block freed after its use, not reused. This is for a block that foreign code may
    /// still reach, and through which it would then see another buffer.
    pub fn never_recycle(&self) {
        self.recyclable.store(false, Relaxed);
    }

    fn key(&self, stamp: u64) -> Key {
        (self.device, self.memory, self.len, stamp)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let (cache, address, len) = (self.cache, self.address, self.len);
        let (owned, stamp) =
            ((self.region.take(), self.export.take()), self.freeing_stamp.load(Relaxed));
        REAPER.run(move || {
            cache.state.lock().addresses.remove(&address);
            drop(owned);
            let mut state = cache.state.lock();
            state.reserved_bytes -= len;
            state.freeing_bytes -= len;
            state.freeing.remove(&stamp);
            drop(state);
            cache.wake_trims();
        });
    }
}

/// An idle block's device, kind, length and stamp. A stamp is a number that grows with time.
type Key = (Device, Memory, u64, u64);

#[derive(Default)]
struct State {
    idle: BTreeMap<Key, Arc<Block>>,
    /// The same blocks by stamp, which is oldest first, and since when they are idle.
    by_age: BTreeMap<u64, (Key, Instant)>,
    /// The length of every block that exists, by address.
    addresses: BTreeMap<u64, u64>,
    /// The GPUs on which VMM memory stands in for the default kind, since they have no CUDA IPC.
    vmm_only: BTreeSet<Device>,
    reserved_bytes: u64,
    idle_bytes: u64,
    freeing_bytes: u64,
    /// Since when each block has been waiting to be freed, oldest first.
    freeing: BTreeMap<u64, Instant>,
    /// The callers of `freed`. Each waits for the blocks in `freeing` with a stamp below its own.
    trims: BTreeMap<u64, Resolver<()>>,
}

pub(crate) struct Cache {
    state: Mutex<State>,
    alarm: Alarm,
    limit: AtomicU64,
    max_idle_blocks: usize,
    /// Asks the peers that have mapped a block to unmap it.
    recall: OnceCell<Box<dyn Fn(BlockId) + Send + Sync>>,
}

impl Cache {
    pub fn start() -> Result<&'static Self> {
        let cache: &'static Self = Box::leak(Box::new(Self {
            state: Mutex::default(),
            alarm: Alarm::default(),
            limit: AtomicU64::new(u64::MAX),
            // An idle block may hold a descriptor.
            max_idle_blocks: MAX_IDLE_BLOCKS.min(system::descriptor_limit() / 8) as usize,
            recall: OnceCell::new(),
        }));
        cache.alarm.start(|| cache.evict_stale())?;
        Ok(cache)
    }

    pub fn on_recall(&self, recall: impl Fn(BlockId) + Send + Sync + 'static) {
        let _ = self.recall.set(Box::new(recall));
    }

    /// Caps the bytes of all blocks together, in whatever state.
    pub fn set_limit(&self, limit: Option<u64>) {
        self.limit.store(limit.unwrap_or(u64::MAX), Relaxed);
    }

    /// The bytes that are idle, and those that are being freed.
    pub fn spare_bytes(&self) -> (u64, u64) {
        let state = self.state.lock();
        (state.idle_bytes, state.freeing_bytes)
    }

    pub fn contains(&self, address: u64) -> bool {
        let state = self.state.lock();
        let before = state.addresses.range(..=address).next_back();
        before.is_some_and(|(start, len)| address - start < *len)
    }

    /// An idle block of this size class, the most recently used first.
    pub fn reuse(&self, device: Device, memory: Memory, size: u64) -> Option<Arc<Block>> {
        let mut state = self.state.lock();
        let memory = if state.vmm_only.contains(&device) { Memory::Vmm } else { memory };
        let largest =
            size_class(size).checked_next_multiple_of(usual_granularity(device, memory))?;
        let candidates = (device, memory, size, 0)..=(device, memory, largest, u64::MAX);
        let (&key, block) = state.idle.range(candidates).next_back()?;
        let in_use = state.reserved_bytes - state.idle_bytes;
        (in_use + block.len <= self.limit.load(Relaxed)).then(|| state.remove_idle(key))
    }

    /// A new block of at least `size` bytes.
    pub fn allocate(
        &'static self,
        device: Device,
        mut memory: Memory,
        size: u64,
    ) -> Result<Arc<Block>> {
        let backend = device.backend()?;
        if size > backend.total_bytes() {
            return Err(Reason::TooLarge.because(format!(
                "cannot allocate {size} bytes on {device}, which has {} in all",
                backend.total_bytes()
            )));
        }
        let mut is_mappable = backend.can_export(memory)?;
        if !is_mappable && backend.can_export(Memory::Vmm)? {
            self.state.lock().vmm_only.insert(device);
            (memory, is_mappable) = (Memory::Vmm, true);
        }
        let len = self.reserve(size, backend.granularity(size, memory)?)?;
        let region = backend.allocate(len, memory).map_err(|mut error| {
            self.state.lock().reserved_bytes -= len;
            if error.cuda_code.is_some() {
                error.message = format!("cannot allocate {size} bytes on {device}: {error}").into();
            }
            error
        })?;
        self.state.lock().addresses.insert(region.address(), len);
        // Export now, so that the first share need not block. VMM memory is exported only when it
        // is shared, because that is slow and takes a file descriptor.
        let export = (memory == Memory::Default).then(|| region.export().ok()).flatten();
        Ok(Arc::new(Block {
            id: unique_id(),
            device,
            memory,
            address: region.address(),
            len,
            is_mappable,
            region: Some(region),
            export: export.map_or_else(OnceCell::new, OnceCell::with_value),
            recyclable: AtomicBool::new(true),
            freeing_stamp: AtomicU64::new(0),
            idle_allowance: backend.total_bytes() / 4,
            cache: self,
        }))
    }

    /// Chooses a new block's length and counts it against the limit. The length is that of the
    /// size class if the limit allows, and otherwise the least that holds `size`.
    fn reserve(&self, size: u64, granularity: u64) -> Result<u64> {
        let limit = self.limit.load(Relaxed);
        let [roomy, tight] =
            [size_class(size), size.max(1)].map(|len| len.next_multiple_of(granularity));
        let mut state = self.state.lock();
        let reserved = state.reserved_bytes;
        let Some(len) = [roomy, tight].into_iter().find(|len| reserved + len <= limit) else {
            let reason = if tight > limit { Reason::TooLarge } else { Reason::OutOfMemory };
            return Err(reason.because(format!(
                "cannot allocate {size} bytes on top of {reserved} under a :memory_limit of {limit}"
            )));
        };
        state.reserved_bytes += len;
        Ok(len)
    }

    /// Takes back a block that nothing uses any more. Never blocks.
    pub fn give_back(&'static self, block: Arc<Block>) {
        let mut state = self.state.lock();
        if !block.recyclable.load(Relaxed) || block.len > block.idle_allowance {
            return self.free(&mut state, block);
        }
        while state.idle.len() >= self.max_idle_blocks.max(1)
            || state.idle_bytes + block.len > block.idle_allowance
        {
            self.evict_oldest(&mut state);
        }
        let (stamp, now) = (unique_id(), Instant::now());
        state.idle_bytes += block.len;
        state.by_age.insert(stamp, (block.key(stamp), now));
        state.idle.insert(block.key(stamp), block);
        self.alarm.set_for(now + IDLE_LIFE);
    }

    /// Frees the idle blocks that no peer has mapped, and asks peers to unmap the others.
    pub fn evict_all(&'static self) {
        let mut state = self.state.lock();
        while !state.idle.is_empty() {
            self.evict_oldest(&mut state);
        }
        drop(state);
        // The first pass asks the peers and queues what none has mapped; the second frees that.
        REAPER.flush_twice();
    }

    /// Resolves when the blocks that are being freed now are gone, or at `deadline`. It does not
    /// wait for a block that a peer has kept for longer than `PEER_PATIENCE`.
    pub fn freed(&'static self, deadline: Option<Instant>) -> Promise<()> {
        let mut state = self.state.lock();
        let newest = state.freeing.last_key_value().map(|(_, &since)| since + PEER_PATIENCE);
        let Some(end) = newest.filter(|&end| end > Instant::now()) else {
            return Promise::ready(());
        };
        let ((resolver, promise), stamp) = (Promise::pending(), unique_id());
        state.trims.insert(stamp, resolver);
        timers::at(deadline.map_or(end, |deadline| end.min(deadline)), move || {
            let resolver = self.state.lock().trims.remove(&stamp);
            resolver.into_iter().for_each(|resolver| resolver.resolve(Ok(())));
        });
        promise
    }

    /// Resolves each promise from `freed` that has nothing more to wait for.
    fn wake_trims(&self) {
        loop {
            let mut state = self.state.lock();
            let Some((&stamp, _)) = state.trims.first_key_value() else { return };
            let newest = state.freeing.range(..stamp).next_back();
            if newest.is_some_and(|(_, since)| since.elapsed() < PEER_PATIENCE) {
                return;
            }
            let resolver = state.trims.remove(&stamp);
            drop(state);
            resolver.into_iter().for_each(|resolver| resolver.resolve(Ok(())));
        }
    }

    /// Frees the blocks that have been idle for `IDLE_LIFE`, and returns when the next will have.
    fn evict_stale(&'static self) -> Option<Instant> {
        let mut state = self.state.lock();
        loop {
            let due = state.by_age.first_key_value()?.1.1 + IDLE_LIFE;
            if due > Instant::now() {
                return Some(due);
            }
            self.evict_oldest(&mut state);
        }
    }

    fn evict_oldest(&'static self, state: &mut State) {
        if let Some((_, &(key, _))) = state.by_age.first_key_value() {
            let block = state.remove_idle(key);
            self.free(state, block);
        }
    }

    /// Starts to free a block. Other references to it are peers' mappings, which are recalled.
    fn free(&'static self, state: &mut State, block: Arc<Block>) {
        let stamp = unique_id();
        state.freeing_bytes += block.len;
        state.freeing.insert(stamp, Instant::now());
        block.freeing_stamp.store(stamp, Relaxed);
        REAPER.run(move || {
            if let Some(recall) = self.recall.get().filter(|_| Arc::strong_count(&block) > 1) {
                recall(block.id);
            }
        });
    }
}

impl State {
    fn remove_idle(&mut self, key: Key) -> Arc<Block> {
        self.by_age.remove(&key.3);
        self.idle_bytes -= key.2;
        self.idle.remove(&key).expect("both maps hold the same blocks")
    }
}

/// Rounds a size up, so that similar sizes can reuse each other's blocks. There are eight classes
/// for each doubling, so at most an eighth is wasted, and never over 32 MiB.
fn size_class(size: u64) -> u64 {
    let step = (1 << size.max(8).ilog2() >> 3).min(32 << 20);
    size.max(1).checked_next_multiple_of(step).unwrap_or(u64::MAX)
}

/// Guesses `Backend::granularity`, which may block. A wrong guess only costs a cache miss.
fn usual_granularity(device: Device, memory: Memory) -> u64 {
    match (device, memory) {
        (Device::Host, _) => rustix::param::page_size() as u64,
        (Device::Cuda(_), Memory::Default) => 512,
        (Device::Cuda(_), Memory::Vmm) => 2 << 20,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_class_wastes_at_most_an_eighth() {
        for size in [1, 4096, 4097, 6_220_800, 64 << 20, (4 << 30) + 1] {
            assert!((size..=size + size / 8).contains(&size_class(size)), "{size}");
        }
        assert_eq!(size_class(64 << 20), 64 << 20);
    }
}

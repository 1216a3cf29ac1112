//! Buffers, and the heap that makes and lists them: a node's own and its mappings of other nodes'.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use super::order::{Order, Scope};
use super::stream::Stream;
use crate::memory::cache::{Block, Cache};
use crate::memory::{Device, Memory, Queue, Region};
use crate::os::locks::Mutex;
use crate::os::threads::{COLLECTOR, REAPER};
use crate::{IpcHandle, Result, Wait, unique_id};

/// Something of the caller's that is kept with a buffer or a pin, and shown by `Node::buffers`.
pub type Note = Arc<dyn Any + Send + Sync>;

pub(crate) type BufferId = u64;

/// One use of some memory. A block that is recycled becomes a new buffer, with a new id.
pub(crate) struct Buffer {
    pub id: BufferId,
    pub device: Device,
    pub address: u64,
    /// The size asked for; the block may be larger.
    pub len: u64,
    pub source: Source,
    pub note: Option<Note>,
    pub order: Order,
    pub pins: Mutex<BTreeMap<u64, Note>>,
    /// References that are not released.
    pub(super) references: AtomicUsize,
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
            order: Order::default(),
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

    /// Where one of our own buffers starts in the memory that peers map. A handle's layout counts
    /// from the start of that memory.
    pub fn export_offset(&self) -> u64 {
        self.block().map_or(0, |block| block.region().export_offset())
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

impl Buffer {
    /// Counts a grant whose address foreign code has seen.
    pub(super) fn expose(&self) {
        self.exposure_counts().for_each(|count| _ = count.fetch_add(1, SeqCst));
    }

    pub(super) fn conceal(&self) {
        self.exposure_counts().for_each(|count| _ = count.fetch_sub(1, SeqCst));
    }

    fn exposure_counts(&self) -> impl Iterator<Item = &AtomicUsize> {
        let region = match &self.source {
            Source::Own(block) => Some(block.region()),
            Source::Mapped(region) | Source::Borrowed(Some(region)) => Some(&**region),
            Source::Borrowed(None) => None,
        };
        region.and_then(|it| it.outside_users()).into_iter().chain([&self.order.exposures])
    }

    /// Waits for what foreign code may have queued on the memory: on the stream that the caller
    /// names or, failing that, anywhere.
    pub fn finish_foreign(&self, stream: Option<&Stream>, wait: Wait) -> Result<()> {
        if !self.device.defers_work() || !self.order.is_exposed() {
            return Ok(());
        }
        wait.allowed()?;
        match Stream::on(stream, self.device) {
            Some(stream) => stream.synchronize(),
            None => self.device.backend()?.synchronize(),
        }
    }

    /// Like `finish_foreign`, for one of many buffers. That wait covers a whole device or stream,
    /// so it is skipped if `waited` lists the device.
    pub fn finish_foreign_once(
        &self,
        stream: Option<&Stream>,
        waited: &mut Vec<Device>,
        wait: Wait,
    ) -> Result<()> {
        if self.device.defers_work() && self.order.is_exposed() && !waited.contains(&self.device) {
            self.finish_foreign(stream, wait)?;
            waited.push(self.device);
        }
        Ok(())
    }

    /// Makes a queue's later work wait for ours.
    pub fn precede(&self, queue: &dyn Queue, scope: Scope) -> Result<()> {
        self.order.pending(scope).iter().try_for_each(|fence| queue.after(fence))
    }

    /// Waits for our work and foreign work.
    pub fn settle(&self, scope: Scope, stream: Option<&Stream>, wait: Wait) -> Result<()> {
        self.finish_foreign(stream, wait)?;
        self.order.finish(scope, wait)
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

pub(crate) struct Heap {
    pub cache: &'static Cache,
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
        let heap = Self { cache: Cache::start()?, state: Mutex::default() };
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
                Err(error) if error.reason.is_shortage() => {
                    // The cache may hold what is lacking. Anything more is up to `Node::relieve`.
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

    fn retire(&self, id: BufferId, len: u64, block: Arc<Block>) {
        let mut state = self.state.lock();
        self.cache.give_back(block);
        state.live.remove(&id);
        state.live_bytes -= len;
    }

    /// Wraps a mapping of a peer's block.
    pub fn adopt(&'static self, device: Device, region: Box<dyn Region>, len: u64) -> Arc<Buffer> {
        let mut state = self.state.lock();
        let whole = region.shared_len().unwrap_or(len);
        let (_, opens) = state.mappings.entry(region.address()).or_insert((whole, 0));
        *opens += 1;
        if *opens == 1 {
            state.mapped_bytes += whole;
        }
        Arc::new(Buffer::new(self, device, region.address(), len, Source::Mapped(region)))
    }

    fn unmap(&self, region: Box<dyn Region>) {
        let mut state = self.state.lock();
        let (len, opens) = state.mappings.get_mut(&region.address()).expect("listed by `adopt`");
        *opens -= 1;
        let freed = if *opens == 0 { *len } else { 0 };
        if *opens == 0 {
            state.mappings.remove(&region.address());
        }
        drop(state);
        drop(region);
        self.state.lock().mapped_bytes -= freed;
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

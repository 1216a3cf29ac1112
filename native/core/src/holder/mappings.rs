//! A holder's cache of one owner's blocks. Mapping costs 150 µs, so idle mappings are kept until
//! the owner asks for a block back or dies.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use super::connection::Connection;
use crate::buffer::Buffer;
use crate::memory::Region;
use crate::memory::cache::BlockId;
use crate::wire::ToOwner;
use crate::{Access, Handle, IpcHandle, Memory};

/// How many mappings are looked at under one hold of the lock.
const PAGE: usize = 64;

pub(super) struct Mappings {
    connection: Arc<Connection>,
    buffers: BTreeMap<(BlockId, Access), Arc<Buffer>>,
    notices: BTreeMap<BlockId, Arc<UnmapNotice>>,
}

/// Tells the owner, when dropped, that it may free a block. The cache holds the notice, and so does
/// each mapping of the block, so it is not sent before the last mapping is really closed.
struct UnmapNotice {
    connection: Arc<Connection>,
    block: BlockId,
}

/// A mapping and its block's notice, which are dropped in this order.
struct Noticed(Box<dyn Region>, #[expect(dead_code)] Arc<UnmapNotice>);

impl Mappings {
    pub fn new(connection: Arc<Connection>) -> Self {
        Self { connection, buffers: BTreeMap::new(), notices: BTreeMap::new() }
    }

    pub fn get(&self, handle: &Handle) -> Option<Arc<Buffer>> {
        self.buffers.get(&(handle.body.block, mapped_access(handle))).cloned()
    }

    /// Returns the mapping to use, which is an earlier one if two opens raced.
    pub fn insert(&mut self, handle: &Handle, buffer: Arc<Buffer>) -> Arc<Buffer> {
        self.buffers.entry((handle.body.block, mapped_access(handle))).or_insert(buffer).clone()
    }

    /// Wraps a new mapping of a block, so that the owner cannot free the block under it.
    pub fn notify_on_unmap(&mut self, block: BlockId, region: Box<dyn Region>) -> Box<dyn Region> {
        Box::new(Noticed(region, self.notice(block)))
    }

    fn notice(&mut self, block: BlockId) -> Arc<UnmapNotice> {
        let new = || Arc::new(UnmapNotice { connection: self.connection.clone(), block });
        self.notices.entry(block).or_insert_with(new).clone()
    }

    /// Drops the mappings that no lease uses, among the next few from block `first` on. Returns
    /// the block to go on from.
    pub fn drop_idle(&mut self, first: BlockId) -> Option<BlockId> {
        let mut page = self.buffers.range((first, Access::Read)..);
        let idle = page.by_ref().take(PAGE).filter(|(_, buffer)| Arc::strong_count(buffer) == 1);
        let idle: Vec<_> = idle.map(|(&key, _)| key).collect();
        let next = page.next().map(|(&(block, _), _)| block);
        idle.iter().for_each(|key| _ = self.buffers.remove(key));
        next
    }

    /// Gives a block back, whether or not we ever mapped it.
    pub fn remove(&mut self, block: BlockId) {
        let _notice = self.notice(block);
        self.notices.remove(&block);
        self.buffers.remove(&(block, Access::Read));
        self.buffers.remove(&(block, Access::Write));
    }
}

impl Drop for UnmapNotice {
    fn drop(&mut self) {
        self.connection.send(&ToOwner::Unmapped { block: self.block });
    }
}

impl Region for Noticed {
    fn address(&self) -> u64 {
        self.0.address()
    }

    fn shared_len(&self) -> Option<u64> {
        self.0.shared_len()
    }

    fn opened_by(&self) -> Option<IpcHandle> {
        self.0.opened_by()
    }

    fn outside_users(&self) -> Option<&AtomicUsize> {
        self.0.outside_users()
    }
}

/// An IPC mapping is always writable. Other kinds are mapped with just the handle's access.
pub(super) fn mapped_access(handle: &Handle) -> Access {
    let is_ipc = handle.body.gpu.is_some() && handle.body.memory == Memory::Default;
    if is_ipc { Access::Write } else { handle.access() }
}

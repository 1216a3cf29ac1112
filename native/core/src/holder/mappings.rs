//! A holder's cache of one owner's blocks. Mapping costs 150 µs, so idle mappings are kept until
//! the owner asks for a block back or dies.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use super::handle::Handle;
use super::protocol::ToOwner;
use super::remote::Remote;
use crate::buffer::Buffer;
use crate::memory::Region;
use crate::memory::cache::BlockId;
use crate::{Access, IpcHandle, Memory};

/// How many mappings are looked at under one hold of the lock.
const PAGE: usize = 64;

#[derive(Default)]
pub(super) struct Mappings {
    buffers: BTreeMap<(BlockId, Access), Arc<Buffer>>,
    receipts: BTreeMap<BlockId, Arc<Receipt>>,
}

/// Tells the owner, when dropped, that it may free a block. The cache holds it and so does each
/// mapping of the block, so that cannot happen before the last one is really closed.
pub(super) struct Receipt {
    remote: Arc<Remote>,
    block: BlockId,
}

/// Dropped in this order.
struct Receipted(Box<dyn Region>, #[expect(dead_code)] Arc<Receipt>);

impl Mappings {
    pub fn get(&self, handle: &Handle) -> Option<Arc<Buffer>> {
        self.buffers.get(&(handle.body.block, mapped_access(handle))).cloned()
    }

    /// Returns the mapping to use, which is an earlier one if two opens raced.
    pub fn insert(&mut self, handle: &Handle, buffer: Arc<Buffer>) -> Arc<Buffer> {
        self.buffers.entry((handle.body.block, mapped_access(handle))).or_insert(buffer).clone()
    }

    pub fn receipt(&mut self, remote: &Arc<Remote>, block: BlockId) -> Arc<Receipt> {
        let new = || Arc::new(Receipt { remote: remote.clone(), block });
        self.receipts.entry(block).or_insert_with(new).clone()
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
    pub fn remove(&mut self, remote: &Arc<Remote>, block: BlockId) {
        let _receipt = self.receipt(remote, block);
        self.receipts.remove(&block);
        self.buffers.remove(&(block, Access::Read));
        self.buffers.remove(&(block, Access::Write));
    }
}

impl Receipt {
    pub fn attach(self: Arc<Self>, region: Box<dyn Region>) -> Box<dyn Region> {
        Box::new(Receipted(region, self))
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        self.remote.send(&ToOwner::Unmapped { block: self.block });
    }
}

impl Region for Receipted {
    fn address(&self) -> u64 {
        self.0.address()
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

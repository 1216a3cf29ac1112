//! The holders that are connected to this owner, as far as the issuer needs to know them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::ledger::PeerId;
use crate::Identity;
use crate::memory::cache::BlockId;
use crate::os::locks::Mutex;
use crate::os::promise::Resolver;
use crate::wire::ToHolder;

/// How long an owner that is short of memory waits for a holder to collect its garbage.
pub(super) const COLLECT_PATIENCE: Duration = Duration::from_secs(1);

/// One connected holder.
pub(crate) trait Connected: Send + Sync {
    fn id(&self) -> PeerId;

    fn identity(&self) -> Identity;

    fn send(&self, message: &ToHolder);

    /// Acts on everything that the holder has sent or logged so far.
    fn catch_up(self: Arc<Self>);

    /// Asks the holder to unmap a block, if it may have mapped it.
    fn recall(&self, block: BlockId);

    /// Asks the holder to run its garbage collector, and holds `collection` until it has.
    fn ask_to_collect(&self, collection: &Arc<Collection>);
}

#[derive(Default)]
pub(super) struct Peers(Mutex<BTreeMap<PeerId, Arc<dyn Connected>>>);

impl Peers {
    pub fn insert(&self, peer: Arc<dyn Connected>) {
        self.0.lock().insert(peer.id(), peer);
    }

    pub fn remove(&self, id: PeerId) {
        let peer = self.0.lock().remove(&id);
        drop(peer);
    }

    pub fn count(&self) -> usize {
        self.0.lock().len()
    }

    pub fn get(&self, id: PeerId) -> Option<Arc<dyn Connected>> {
        self.0.lock().get(&id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<dyn Connected>> {
        self.0.lock().values().cloned().collect()
    }
}

/// One request to several holders to collect their garbage. It finishes when the last drops it.
pub(crate) struct Collection(pub Mutex<Option<Resolver<()>>>);

impl Collection {
    pub fn finish(&self) {
        let resolver = self.0.lock().take();
        resolver.into_iter().for_each(|resolver| resolver.resolve(Ok(())));
    }
}

impl Drop for Collection {
    fn drop(&mut self) {
        self.finish();
    }
}

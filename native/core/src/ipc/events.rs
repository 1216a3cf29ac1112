//! Events that no call's result reports: the death of a peer, and the expiry of a handle.

use once_cell::sync::OnceCell;

use crate::{Device, Identity, Note};

/// Something that no call's result tells.
#[allow(missing_docs)]
pub enum Event {
    /// A handle's time ran out with opens left. The fields are its buffer's.
    Expired { bytes: u64, device: Device, note: Option<Note> },
    /// A process that was connected to us has ended, and its leases with it.
    HolderDown { holder: Identity, leases: u64 },
    /// A process whose buffers we have opened has ended.
    OwnerDown { name: String },
}

#[derive(Default)]
pub(crate) struct Observer(OnceCell<Box<dyn Fn(Event) + Send + Sync>>);

impl Observer {
    pub fn set(&self, observe: impl Fn(Event) + Send + Sync + 'static) {
        let _ = self.0.set(Box::new(observe));
    }

    pub fn tell(&self, event: Event) {
        if let Some(observe) = self.0.get() {
            observe(event);
        }
    }
}

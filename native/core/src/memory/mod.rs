//! Raw memory: allocating it, mapping another process's, and copying between places.
//!
//! This layer knows nothing of references or leases, so its callers vouch that memory stays valid.
//!
//! - `device`, `span`: where memory is, and where an array lies in it
//! - `fence`: a point in a queue's work that can be waited for
//! - `chunks`: spreads a large transfer over threads
//! - `backend`: the traits that each kind of memory implements
//! - `host`, `cuda`: the two implementations
//! - `deferred`: a queue for tests, which makes any missing wait show
//! - `discovery`: the implementation for a given device
//! - `cache`: keeps freed blocks for reuse

mod backend;
pub(crate) mod cache;
mod chunks;
pub(crate) mod cuda;
#[cfg(test)]
pub(crate) mod deferred;
mod device;
mod discovery;
mod fence;
pub(crate) mod host;
mod span;

pub(crate) use backend::{Backend, Export, Queue, Region};
pub use chunks::Source;
pub use device::{Access, Device, DeviceInfo, IpcHandle, Memory};
pub use discovery::{device_info, devices, gpu_count, locate};
pub(crate) use fence::Fence;
pub use span::Span;

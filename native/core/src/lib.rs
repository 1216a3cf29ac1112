//! Buffers on a GPU or in shared memory, and leases on them between processes.
//!
//! This crate knows nothing of the BEAM. Its layers, each of which uses only those below it:
//!
//! - `node`: the operations, as methods of [`Node`]
//! - `share`: handles, the owner's ledger and the peer protocol
//! - `buffer`, `stream`, `layout`: references, their lifetimes, and the order of work on them
//! - `memory`: the back ends and the block cache

mod buffer;
mod error;
mod fork;
mod layout;
mod memory;
mod node;
mod promise;
mod share;
mod stream;
mod sync;
mod threads;
mod timers;

use std::sync::atomic::{AtomicU64, Ordering};

pub use buffer::{Mat, Note, Origin, Pin, Reference};
pub use error::{Error, Reason, Result, Wait};
pub use fork::PerProcess;
pub use layout::{DType, Layout, MAX_RANK};
pub use memory::cuda::module::{Function, Grid, Module, Ptx, RawStream, capability};
pub use memory::cuda::{driver_info, keeping_context};
pub use memory::host::system::check_room as check_host_room;
pub use memory::{Access, Device, DeviceInfo, IpcHandle, Memory, devices, gpu_count, locate};
pub use node::{
    Allocation, Borrow, BufferInfo, Foreign, Node, OpenOptions, ShareOptions, Shortage, Stats,
};
pub use promise::Promise;
pub use share::{
    Collected, Event, Handle, Identity, Limits, OwnerWatch, Receipt, Returns, Site, Tag, Terms,
    fuzz,
};
pub use stream::Stream;
pub use threads::{Pool, WORKERS};

/// A number that this process never uses again. Never zero.
pub fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Property tests repeat exactly, unless `PROPTEST_RNG_SEED` asks for other cases.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let mut config = Config { cases, failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}

#[cfg(test)]
fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

//! Buffers on a GPU or in shared memory, and leases on them between processes.
//!
//! This crate knows nothing of the BEAM or of Python. [`Node`] has the operations and an example.
//! Each layer below uses only those before it, and `owner` and `holder` never use each other.
//! docs/architecture.md has a glossary, the order of the locks and a diagram.
//!
//! - `error`: the one error type
//! - `os`: threads, locks, timers and promises
//! - `array`: element types and layouts
//! - `memory`: the host and CUDA back ends, and the block cache
//! - `wire`: the bytes of handles and of messages between processes
//! - `buffer`: references, their lifetimes, and the order of work on them
//! - `ipc`: the sockets and shared pages that join two processes
//! - `owner`: lending buffers to other processes
//! - `holder`: using the buffers of other processes
//! - `channel`: frames from a ring of buffers
//! - `node`: the operations

mod array;
mod buffer;
mod channel;
mod error;
mod holder;
mod ipc;
mod memory;
mod node;
mod os;
mod owner;
mod wire;

pub use array::{DType, Kind, Layout, MAX_RANK, Tuple, print_python_tuples};
pub(crate) use buffer::Returns;
pub use buffer::{Mat, Note, Origin, OwnerWatch, Pin, Receipt, Reference, Stream, Trace};
pub use channel::{
    Delivery, Forms, Hub, HubInfo, LoanRequest, Loaned, MAX_CAPACITY, Meta, Name, Notice,
    Publisher, Received, Sink, Subscribe, Subscriber,
};
pub use error::{Error, Reason, Result, Wait};
pub use holder::Collected;
pub use ipc::{Event, Site};
pub use memory::cuda::module::{Function, Grid, Kernels, Module, RawStream, capability};
pub use memory::cuda::{Lane, Pinned, driver_info, keeping_context};
pub use memory::host::copy::{copy_all, copy_range, interleave};
pub use memory::host::room::check_room as check_host_room;
pub use memory::{
    Access, Device, DeviceInfo, IpcHandle, Memory, Source, Span, device_info, devices, gpu_count,
    locate,
};
pub use node::{
    Allocation, Borrow, BufferInfo, Foreign, Node, OpenOptions, ShareOptions, Shares, Shortage,
    Stats,
};
pub use os::cores::{are_cores_busy, cores, in_parallel, in_pieces};
pub use os::environment::{read_variables_with, variable};
pub use os::fork::PerProcess;
pub use os::ids::unique_id;
pub use os::promise::{LONG_LIST, Promise};
pub use os::threads::{Pool, WORKERS};
pub use owner::Limits;
pub use wire::{Format, Handle, Identity, Mode, Role, Tag, Terms, fuzz};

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

//! The CUDA back end, on the driver API. `libcuda` is loaded at run time.
//!
//! - `library`, `driver`, `context`: loading and calling the driver, and restoring a caller's context afterwards
//! - `gpu`: the GPUs and their contexts
//! - `foreign`, `plain`, `vmm`: other libraries' memory, and the two kinds that we allocate
//! - `raw_stream`, `module`, `kernels`: launching kernels, and those for copy and fill
//! - `event`, `stream`: the fence and the queue
//! - `lane`: the streams on which one task has foreign work
//! - `pinned`, `staging`: transfers to and from the host
//! - `backend`: the `Backend` trait, implemented with all of these

mod backend;
mod context;
mod driver;
mod event;
pub(crate) mod foreign;
mod gpu;
mod kernels;
pub(crate) mod lane;
mod library;
pub(crate) mod module;
mod pinned;
mod plain;
mod raw_stream;
mod staging;
mod stream;
mod vmm;

pub use context::keeping_context;
pub use gpu::driver_info;
pub(crate) use gpu::{Gpu, gpu, gpus};
pub use lane::Lane;
pub use pinned::Pinned;
pub use raw_stream::RawStream;
pub(crate) use stream::Stream;

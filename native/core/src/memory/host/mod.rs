//! The host back end: shared memory in anonymous files (`memfd`s), whose size is sealed.
//!
//! - `cgroup`, `system`, `room`, `map_budget`: what the kernel has left to give
//! - `shm`, `named`: mappings of our own files, and of other libraries'
//! - `slab`: many small blocks in one file
//! - `copy`: copies and fills on the CPU
//! - `backend`: the traits, implemented with all of these

mod backend;
mod cgroup;
pub(crate) mod copy;
pub(crate) mod map_budget;
pub(crate) mod named;
mod rectangle;
pub(crate) mod room;
pub(crate) mod shm;
mod slab;
pub(crate) mod system;

pub(crate) use backend::Host;

//! What keeps memory alive, and what orders the work on it.
//!
//! A [`Reference`] is what a user holds and releases. It points to a `Grant`, which fixes the
//! bounds and access and carries any lease. A grant points to a `Buffer`: the memory and the
//! order of work on it. Each call, and each piece of queued GPU work, holds the grant through a
//! `Use`, so memory goes back exactly when the last of all these is dropped.

mod directory;
mod grant;
mod heap;
mod lease;
mod order;
mod receipt;
mod reference;
mod stream;

pub(crate) use directory::Key;
pub use grant::Origin;
pub(crate) use grant::{Grant, finish_endings};
pub use heap::Note;
pub(crate) use heap::{Buffer, BufferId, Heap, Source, Totals};
pub use lease::OwnerWatch;
pub(crate) use lease::{Forward, Lease, RemoteOwner};
pub(crate) use order::Scope;
pub use receipt::{Receipt, Returns};
pub(crate) use reference::Use;
pub use reference::{Mat, Pin, Reference, Trace};
pub use stream::Stream;

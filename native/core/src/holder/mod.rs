//! Using the buffers of other processes.
//!
//! The `registry` has a `session` for each owner that this process has met. A session opens
//! handles and keeps the `mappings` of that owner's blocks. It talks through a `connection`, which
//! each `remote_lease` holds too, so the socket stays open while any of the owner's memory is in use.

mod connection;
mod mappings;
mod registry;
mod remote_lease;
mod session;

pub(crate) use connection::{Connection, Listener, revoked};
pub(crate) use registry::Holder;
pub use session::Collected;

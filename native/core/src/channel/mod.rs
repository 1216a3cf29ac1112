//! Channels: frames from a fixed ring of buffers, between any processes of one machine.
//!
//! The `ring` has the rules, as a pure state machine. The `hub` runs it in the process that owns the
//! buffers, and turns its decisions into ordinary handles, so that the ledger guards every frame.
//! Another process has a `link` to the hub's `port`: a pipe in shared memory, beside the socket that
//! proves it alive. A `publisher` and a `subscriber` are the two uses of a link. The `pump` is the one
//! thread that does whatever no caller is there to do.

mod borrowers;
mod frame;
mod holders;
mod hub;
mod link;
mod outlet;
mod port;
mod publisher;
mod pump;
mod requests;
mod ring;
mod service;
mod state;
mod subscriber;

pub use borrowers::Name;
pub use frame::{Delivery, Forms, Meta, Notice, Sink};
pub use hub::{Hub, HubInfo, Loaned, Subscribe};
pub use publisher::{LoanRequest, Publisher};
pub use ring::MAX_CAPACITY;
pub use subscriber::{Received, Subscriber};

//! Lending buffers to other processes. docs/protocol.md describes the bytes and the rules.

mod board;
mod books;
mod claim;
mod endpoint;
mod events;
mod handle;
mod holder;
mod lease;
mod ledger;
mod link;
mod mappings;
mod owner;
mod peer;
mod poll;
mod protocol;
mod reactor;
mod remote;
mod returns;
mod ring;

pub use endpoint::Site;
pub use events::Event;
pub use handle::Handle;
pub(crate) use holder::Holder;
pub use holder::{Collected, OwnerWatch};
pub(crate) use lease::{Lease, revoked};
pub(crate) use ledger::{Group, LOCAL};
pub use ledger::{Limits, Tag, Terms};
pub(crate) use owner::Owner;
pub use protocol::{Identity, fuzz};
pub use returns::{Receipt, Returns};

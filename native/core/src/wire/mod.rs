//! The bytes that processes exchange: handles, and the messages between an owner and a holder.
//!
//! Processes of different versions read these, so the order of fields and variants never changes.
//! docs/protocol.md describes the bytes, and `version` says how the protocol grows.

mod channel;
pub(crate) mod codec;
#[doc(hidden)]
pub mod fuzz;
mod handle;
mod ids;
mod message;
mod refusal;
mod terms;
pub(crate) mod version;

pub use channel::{Format, Mode, Role};
pub(crate) use channel::{FromChannel, ToChannel};
pub(crate) use handle::Body;
pub use handle::Handle;
pub use ids::Tag;
pub(crate) use ids::{
    HandleId, LeaseId, OwnerId, RequestId, Ticket, is_reference_tag, reference_tag,
};
pub use message::Identity;
pub(crate) use message::{Answer, ToHolder, ToOwner};
pub(crate) use refusal::shortened;
pub use terms::Terms;

//! What joins an owner and a holder: a socket, and two kinds of shared page.
//!
//! Requests and answers go over the socket, whose closing is the proof of a process's death. The
//! pages let a holder open and release with no message at all: it *claims* an open in the owner's
//! `open_table`, and records that in its own `claim_log`. A link to a channel has a `pipe` too.

pub(crate) mod claim_log;
pub(crate) mod claimant;
pub(crate) mod endpoint;
mod events;
pub(crate) mod open_table;
pub(crate) mod pipe;
pub(crate) mod reactor;
pub(crate) mod socket;

pub use endpoint::Site;
pub use events::Event;
pub(crate) use events::Observer;

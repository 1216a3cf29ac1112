//! Lending this process's buffers to others.
//!
//! The `ledger` records every handle and lease, and is the one authority on who may read or write.
//! `shared_ledger` keeps it in step with the pages that holders write, and the `poller` reads those
//! pages in the background. The `issuer` makes and ends handles. The `listener` accepts holders,
//! and a `peer` answers each.

mod endings;
mod issuer;
mod ledger;
mod ledger_lock;
mod listener;
mod local_lease;
mod peer;
mod peers;
mod poller;
mod services;
mod shared_ledger;

pub(crate) use issuer::{Issue, Owner};
pub use ledger::Limits;
pub(crate) use ledger::{Group, LOCAL};
pub(crate) use listener::listen;
pub(crate) use local_lease::open_locally;
pub(crate) use peers::Connected;
pub(crate) use services::{Attached, Service};

//! The native side of `GpuMat.Channel`: loans and receipts.
//!
//! A receipt is a numbered token that goes out with one of the channel's buffers. It comes back when
//! the last user has let go, which tells the channel that it may reuse that buffer.

use std::collections::HashMap;
use std::sync::Arc;

use gpu_mat_core::{Reason, Receipt, Returns, Wait};
use parking_lot::Mutex;
use rustler::types::atom::ok;
use rustler::{Atom, Encoder, Env, LocalPid, Resource, ResourceArc, Term};

use crate::call::{checked, now, soon, tell};
use crate::resource::{self, Loan, MatResource};
use crate::runtime::node;
use crate::streams;
use crate::terms::{Plain, atoms};

pub struct ReturnsResource(pub Receipts);

/// Makes a channel's receipts.
pub struct Receipts {
    returns: Arc<Returns>,
    held: Mutex<HashMap<u64, Receipt>>,
}

impl Receipts {
    /// The receipt that `hold_receipt` keeps under this number, or else a new one.
    pub fn receipt(&self, number: u64) -> Receipt {
        self.held.lock().get(&number).cloned().unwrap_or_else(|| self.returns.receipt(number))
    }
}

#[rustler::resource_impl]
impl Resource for ReturnsResource {}

/// The caller is sent `:returned` when `take_returns` has asked for that.
#[rustler::nif]
fn returns_new(env: Env<'_>) -> Term<'_> {
    let pid = env.pid();
    let returns = Returns::new(move || tell(pid, Plain(atoms::returned())));
    ResourceArc::new(ReturnsResource(Receipts { returns, held: Mutex::default() })).encode(env)
}

#[rustler::nif]
fn take_returns(returns: ResourceArc<ReturnsResource>, wait: bool) -> Vec<u64> {
    node().take_returns(&returns.0.returns, wait)
}

/// Keeps a receipt from coming back until `drop_receipt`, whatever becomes of calls that take it.
#[rustler::nif]
fn hold_receipt((returns, number): (ResourceArc<ReturnsResource>, u64)) -> Atom {
    let receipt = returns.0.receipt(number);
    returns.0.held.lock().insert(number, receipt);
    ok()
}

#[rustler::nif]
fn drop_receipt((returns, number): (ResourceArc<ReturnsResource>, u64)) -> Atom {
    let receipt = returns.0.held.lock().remove(&number);
    drop(receipt);
    ok()
}

/// The loan is released when `borrower` exits, or at once if it has.
#[rustler::nif]
fn loan<'a>(
    env: Env<'a>,
    mat: Term<'a>,
    (returns, number): (ResourceArc<ReturnsResource>, u64),
    borrower: LocalPid,
) -> Term<'a> {
    now(env, || {
        let receipt = returns.0.receipt(number);
        let loan = MatResource::new(
            node().loan(&resource::mat(mat)?, receipt)?,
            Some(Loan { channel: env.pid(), borrower }),
        );
        if env.monitor(&loan, &borrower).is_none() {
            loan.reference.release(Wait::No)?;
        }
        Ok(loan)
    })
}

/// Carries a loan's receipt from the publisher to the channel. If the publisher dies first, this
/// is garbage collected, and the receipt comes back that way.
struct Sealed(Mutex<Option<Receipt>>);

#[rustler::resource_impl]
impl Resource for Sealed {}

#[rustler::nif]
fn end_loan<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    frame: Term<'a>,
    channel: LocalPid,
    stream: Term<'a>,
) -> Term<'a> {
    checked(env, || {
        let (frame, stream) = (resource::resource(frame)?, streams::decode(stream)?);
        if frame.loan.is_none_or(|loan| loan.channel != channel) {
            return Err(Reason::ForeignFrame
                .because("only a frame that this channel has loaned can be published on it"));
        }
        Ok(soon(tag, move |wait| {
            let receipt = node().end_loan(&frame.reference, stream.as_ref(), wait)?;
            frame.unpin_all();
            Ok(Plain(ResourceArc::new(Sealed(Mutex::new(Some(receipt))))))
        }))
    })
}

/// Lets the receipt come back, and gives its number.
#[rustler::nif]
fn redeem(sealed: ResourceArc<Sealed>) -> Option<u64> {
    sealed.0.lock().take().map(|receipt| receipt.number())
}

#[rustler::nif(name = "alive?")]
fn is_alive(env: Env<'_>, pid: LocalPid) -> bool {
    env.is_process_alive(pid)
}

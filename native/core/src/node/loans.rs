//! Lending a channel's buffers out, and learning when each is free again.

use super::facade::Node;
use crate::buffer::{Mat, Reference};
use crate::{Access, Reason, Receipt, Result, Returns, Stream, Wait};

impl Node {
    /// Another reference to a view, which carries a receipt and passes it to its handles. Never
    /// blocks.
    pub fn loan(&self, mat: &Mat, receipt: Receipt) -> Result<Reference> {
        Ok(Reference::new(mat.regrant()?.with_receipt(receipt)))
    }

    /// Waits for the work on a loan and releases it, unless it has a write handle or writer left,
    /// and gives its receipt. On failure nothing changes.
    pub fn end_loan(
        &self,
        loan: &Reference,
        stream: Option<&Stream>,
        wait: Wait,
    ) -> Result<Receipt> {
        self.synchronize(loan, stream, wait)?;
        let using = loan.acquire()?;
        let receipt = using.receipt().cloned();
        let receipt =
            receipt.ok_or_else(|| Reason::ForeignFrame.because("the mat is not a loan"))?;
        let buffer = using.buffer().id;
        self.owner.step_after_releases(buffer, wait, |shared| {
            shared.ledger.check(buffer, Access::Read)
        })?;
        using.note_foreign_work_done();
        drop(using);
        loan.release(wait).map(|()| receipt)
    }

    /// The numbers of the receipts that have come back. If there is none and `wait` is set, the
    /// next one wakes `returns` without delay. Never blocks.
    pub fn take_returns(&self, returns: &Returns, wait: bool) -> Vec<u64> {
        self.owner.poller.take_returns(returns, wait)
    }
}

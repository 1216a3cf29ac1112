//! Starting a channel, ending its loans, and attaching to the channels of other processes.

use std::sync::Arc;
use std::time::Instant;

use super::facade::Node;
use super::sharing::ShareOptions;
use crate::buffer::{Mat, Reference};
use crate::{
    Access, Handle, Hub, Promise, Publisher, Reason, Receipt, Result, Role, Site, Stream,
    Subscriber, Terms, Wait,
};

impl Node {
    /// Starts a channel on buffers that this node has allocated. It runs until [`Hub::close`].
    ///
    /// `address` is a revoked handle of this node's, by which other processes attach. `on_starving`
    /// is told who holds the frames when a loan has waited long; it must not block.
    pub fn start_channel(
        &self,
        ring: Vec<Mat>,
        address: &Handle,
        on_starving: impl Fn(String) + Send + Sync + 'static,
    ) -> Result<Arc<Hub>> {
        let hub = Hub::new(self.owner, ring, address.body.id, Box::new(on_starving))?;
        self.owner.open_channel(address.body.id, hub.clone());
        Ok(hub)
    }

    /// Attaches to another process's channel, to loan and publish. Never blocks.
    pub fn publisher(
        &self,
        address: Handle,
        site: Site,
        deadline: Option<Instant>,
    ) -> Promise<Publisher> {
        Publisher::attach(self.holder, address, (site, deadline))
    }

    /// Attaches to another process's channel, to receive its frames. Never blocks.
    pub fn subscriber(
        &self,
        address: Handle,
        role: Role,
        site: Site,
        deadline: Option<Instant>,
    ) -> Promise<Subscriber> {
        Subscriber::attach(self.holder, address, role, (site, deadline))
    }

    /// Waits for the work on a view of a [`Publisher`]'s loan, so that it can be published. Fails if
    /// a write handle or writer that was made from the loan is left.
    pub fn finish_writing(
        &'static self,
        frame: &Mat,
        stream: Option<&Stream>,
        deadline: Option<Instant>,
        wait: Wait,
    ) -> Result<Promise<()>> {
        self.synchronize(&frame.reference, stream, wait)?;
        if !frame.acquire()?.0.lease().is_some_and(|lease| lease.has_forwarded_writing()) {
            return Ok(Promise::ready(()));
        }
        // Only the owner knows, and it refuses a read handle if so. One that it grants is not kept.
        let terms =
            Terms { access: Access::Read, opens: None, ttl_ms: None, moved: false, tags: vec![] };
        let (site, stream) = (Site::default(), stream.cloned());
        let options =
            ShareOptions { terms, copy: None, also_copy: |_| false, site, stream, deadline };
        Ok(self
            .share_all(std::slice::from_ref(frame), &options, wait)?
            .map(|shares| shares.map(drop)))
    }

    /// Waits for the work on a [`Hub`]'s loan and releases it, unless it has a write handle or writer left,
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
}

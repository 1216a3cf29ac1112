//! A publisher on a channel that another process owns.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use super::link::{Link, Shared, State};
use super::port::MAX_REQUESTS;
use super::state::foreign_frame;
use crate::holder::Holder;
use crate::wire::{FromChannel, LeaseId, RequestId, Role, ToChannel};
use crate::{Handle, Mat, Promise, Reason, Reference, Result, Site, unique_id};

/// The loans that it has not opened end when this is closed or dropped.
pub struct Publisher {
    link: Link<Loans>,
}

#[derive(Default)]
struct Loans {
    /// The requests that someone waits for, each with its answer once that has come.
    requests: BTreeMap<RequestId, Option<Result<(u32, serde_bytes::ByteBuf)>>>,
    /// The lease of each slot's last loan, unless that has been published.
    leases: BTreeMap<u32, LeaseId>,
    /// The slots and handles that the channel has sent ahead, oldest first.
    spares: VecDeque<(u32, Vec<u8>)>,
}

/// One request for a loan. Dropping it before [`Self::keep`] withdraws it, even if it was granted.
pub struct LoanRequest<'a> {
    link: &'a Shared<Loans>,
    request: RequestId,
    slot: Option<u32>,
    is_kept: bool,
}

impl Publisher {
    pub(crate) fn attach(
        holder: &'static Holder,
        address: Handle,
        reach: (Site, Option<Instant>),
    ) -> Promise<Self> {
        Link::attach(holder, address, Role::Publisher, reach).map(|link| Ok(Self { link: link? }))
    }

    /// A loan that the channel has sent ahead, and its slot, if `open` can claim one. Never blocks.
    pub fn take_spare(
        &self,
        open: impl Fn(&Handle) -> Option<Reference>,
    ) -> Result<Option<(u32, Mat)>> {
        let link = self.link.get()?;
        loop {
            let mut state = link.lock();
            read(link, &mut state)?;
            let Some((slot, bytes)) = state.own.spares.pop_front() else { return Ok(None) };
            drop(state);
            let handle = Handle::parse(&bytes)?;
            if let Some(reference) = open(&handle) {
                let lease = lease_of(&reference)?;
                link.lock().own.leases.insert(slot, lease);
                return Ok(Some((slot, Mat { reference, layout: handle.body.layout })));
            }
        }
    }

    /// Asks for a buffer. The channel enforces the timeout, so that its error can name the holders.
    pub fn request(&self, timeout_ms: Option<u64>) -> Result<LoanRequest<'_>> {
        let (link, request) = (self.link.get()?, unique_id());
        let mut state = link.lock();
        read(link, &mut state)?;
        if state.own.requests.len() + state.unsent() >= MAX_REQUESTS / 2 {
            let why = "too many requests are waiting for the channel: its node may be stopped";
            return Err(Reason::Limit.because(why));
        }
        state.own.requests.insert(request, None);
        link.send(&mut state, &ToChannel::Loan { request, timeout_ms }, None);
        Ok(LoanRequest { link, request, slot: None, is_kept: false })
    }

    /// The slot of the loan that `frame` is a view of.
    pub fn slot_of(&self, frame: &Mat) -> Result<u32> {
        let lease = lease_of(&frame.reference)?;
        slot_of(&self.link.get()?.lock().own, lease)
    }

    /// Publishes a view of a loan, whose writes the caller has waited for. The buffer is not lent again
    /// before every reference to the loan is released. If this gives false, call [`Self::flush`].
    pub fn publish(&self, frame: &Mat, message: Vec<u8>) -> Result<bool> {
        let (link, lease) = (self.link.get()?, lease_of(&frame.reference)?);
        let (using, span) = frame.acquire()?;
        let layout = frame.layout.at(span.address - using.buffer().address)?;
        let mut state = link.lock();
        read(link, &mut state)?;
        let slot = slot_of(&state.own, lease)?;
        state.own.leases.remove(&slot);
        link.send(
            &mut state,
            &ToChannel::Publish { slot, lease, layout },
            Some(&Arc::new(message)),
        );
        if !state.is_flushed() {
            state.unflushed.push(Reference::new(using.derive(
                using.base,
                &frame.layout,
                using.access,
            )?));
        }
        Ok(state.is_flushed())
    }

    /// Waits until the channel can read all that was published, and says whether it can.
    pub fn flush(&self, until: Option<Instant>) -> Result<bool> {
        let link = self.link.get()?;
        let flushed =
            |state: &mut State<Loans>| read(link, state).map(|()| state.is_flushed().then_some(()));
        link.wait(until, flushed).map(|done| done.is_some())
    }

    /// Ends the link. Loans that are open stay valid, but cannot be published.
    pub fn close(&self) {
        self.link.close();
    }
}

impl LoanRequest<'_> {
    /// Waits for the slot and its write handle until a time, or with `None` not at all.
    pub fn wait(&mut self, until: Option<Instant>) -> Result<Option<(u32, Handle)>> {
        let answer = self.link.wait(until, |state| {
            read(self.link, state)?;
            state.own.requests.get_mut(&self.request).and_then(Option::take).transpose()
        })?;
        self.slot = answer.as_ref().map(|&(slot, _)| slot);
        answer.map(|(slot, handle)| Ok((slot, Handle::parse(&handle)?))).transpose()
    }

    /// Records the reference that the handle has opened, so that it can be published.
    pub fn keep(mut self, loan: &Reference) -> Result<()> {
        let (slot, lease) = (self.slot.ok_or_else(foreign_frame)?, lease_of(loan)?);
        self.link.lock().own.leases.insert(slot, lease);
        self.is_kept = true;
        Ok(())
    }
}

impl Drop for LoanRequest<'_> {
    fn drop(&mut self) {
        let mut state = self.link.lock();
        state.own.requests.remove(&self.request);
        if !self.is_kept {
            self.link.send(&mut state, &ToChannel::Cancel { request: self.request }, None);
        }
    }
}

/// Files the answers that have come. One that nobody waits for has been cancelled already.
fn read(link: &Shared<Loans>, state: &mut State<Loans>) -> Result<()> {
    while let Some((message, _)) = link.receive(state)? {
        match message {
            FromChannel::Loaned { request, outcome } => {
                if let Some(answer) = state.own.requests.get_mut(&request) {
                    *answer = Some(outcome.map_err(Into::into));
                    link.notify();
                }
            }
            FromChannel::Spare { slot, handle } => state.own.spares.push_back((slot, handle)),
            FromChannel::Frame { .. } | FromChannel::Ended { .. } => {}
        }
    }
    Ok(())
}

fn lease_of(reference: &Reference) -> Result<LeaseId> {
    reference.acquire()?.lease().and_then(|lease| lease.remote_id()).ok_or_else(foreign_frame)
}

fn slot_of(loans: &Loans, lease: LeaseId) -> Result<u32> {
    let found = loans.leases.iter().find(|(_, it)| **it == lease);
    found.map(|(&slot, _)| slot).ok_or_else(foreign_frame)
}

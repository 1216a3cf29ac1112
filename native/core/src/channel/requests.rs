//! The hub's side of publishers in other processes: reading their requests, and lending to them.
//!
//! Asking for a loan takes a round trip. So a publisher whose frames come back to back is sent a
//! *spare* for each: a loan that it has not asked for. Unless it has opened a spare, the hub takes that
//! back as soon as anyone else could want the buffer, or the frames stop.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::borrowers::{Borrower, Who};
use super::frame::Meta;
use super::outlet::terms;
use super::port::{self, MAX_REQUESTS};
use super::ring::{LOAN, Slot};
use super::state::{BACK_TO_BACK, Loan, State, foreign_frame, issue};
use crate::wire::{FromChannel, LeaseId, RequestId, ToChannel};
use crate::{Access, Layout, Reason, Result, unique_id};

impl State {
    /// Acts on all that a publisher has written so far. One that breaks the protocol is not read again.
    pub fn read_port(&mut self, id: u64) {
        // A second look that finds no whole record ends the turn: a long one takes many.
        let mut was_partial = false;
        for _ in 0..MAX_REQUESTS {
            let Some(port) = self.ports.get_mut(&id) else { return };
            let record = port.pipe.receive();
            let is_drained = matches!(record, Ok(None)) && (was_partial || !port.pipe.has_news());
            was_partial = matches!(record, Ok(None));
            port.ring_if_asked();
            let outcome = match record {
                Ok(Some((message, payload))) => self.act_on(id, message, payload),
                Ok(None) if is_drained => return,
                Ok(None) => Ok(()),
                Err(error) => Err(error),
            };
            self.work += 1;
            if let Err(error) = outcome {
                let ended = FromChannel::Ended { why: error.into() };
                self.ports.get_mut(&id).into_iter().for_each(|port| port.send(&ended, None));
                self.remove_port(id);
                return;
            }
        }
    }

    fn act_on(&mut self, id: u64, message: ToChannel, payload: Vec<u8>) -> Result<()> {
        let port = self.ports.get_mut(&id).expect("it has just been read");
        match message {
            ToChannel::Loan { request, timeout_ms } => {
                let place = unique_id();
                if port.requests.len() + port.pipe.unsent() >= MAX_REQUESTS
                    || port.requests.contains_key(&request)
                {
                    let why =
                        format!("a publisher waits for at most {MAX_REQUESTS} distinct loans");
                    return Err(Reason::Limit.because(why));
                }
                port.requests.insert(request, place);
                let (who, timeout) =
                    (Who::Remote { port: id, request }, timeout_ms.map(Duration::from_millis));
                self.borrowers.add(place, Borrower { who, since: Instant::now(), timeout });
            }
            ToChannel::Cancel { request } => {
                port.requests.remove(&request).and_then(|place| self.borrowers.remove(place));
                self.revoke_loans(|port, granted| (port, granted) == (id, Some(request)));
            }
            ToChannel::Publish { slot, lease, layout } => {
                self.publish_remote(id, (slot as Slot, lease), &layout, payload)?;
                self.offer_spare(id);
            }
        }
        Ok(())
    }

    fn publish_remote(
        &mut self,
        id: u64,
        (slot, lease): (Slot, LeaseId),
        layout: &Layout,
        message: Vec<u8>,
    ) -> Result<()> {
        if !matches!(self.loans.get(&slot), Some(&Loan::Remote { port, .. }) if port == id) {
            return Err(foreign_frame());
        }
        let offset = layout.offset().checked_sub(self.slots[slot].1.export_offset());
        let layout = layout.at(offset.ok_or_else(foreign_frame)?)?;
        let peer = self.ports[&id].peer.id();
        // The lease may have been claimed since the log was last read.
        self.owner.poller.read_log(peer);
        self.owner.lock.ledger(|ledger| ledger.suspend((peer, lease)));
        self.publish(slot, layout, Meta { message: Some(Arc::new(message)), ..Meta::default() })
    }

    /// Without a request, the loan is a spare.
    pub fn lend_through(&mut self, slot: Slot, id: u64, request: Option<RequestId>) -> Result<()> {
        let (receipt, (mat, buffer)) = (self.receipt(LOAN, slot), &self.slots[slot]);
        let port = self.ports.get_mut(&id).expect("its requests end with it");
        let terms = terms(Access::Write, Some(id));
        let handle = issue(self.owner, buffer, mat.layout.clone(), &terms, &receipt)?;
        let peer = port.peer.clone();
        let name = Arc::new(move || port::name(&*peer));
        self.loans.insert(slot, Loan::Remote { name, port: id, request, handle: handle.body.id });
        let (slot, handle) = (slot as u32, handle.bytes().to_vec());
        match request {
            Some(request) => port.answer(request, Ok((slot, handle))),
            None => port.send(&FromChannel::Spare { slot, handle }, None),
        }
        Ok(())
    }

    fn offer_spare(&mut self, id: u64) {
        let (port, now) = (self.ports.get_mut(&id).expect("it has just been read"), Instant::now());
        let is_busy = port.published.replace(now).is_some_and(|time| now < time + BACK_TO_BACK);
        if is_busy
            && port.pipe.unsent() == 0
            && self.ring.free() > 1
            && self.borrowers.first().is_none()
            && let Some(slot) = self.ring.loan()
        {
            self.has_spares |= self.lend_through(slot, id, None).is_ok();
        }
    }

    pub fn take_spares_back(&mut self) {
        if std::mem::take(&mut self.has_spares) {
            self.revoke_loans(|_, request| request.is_none());
        }
    }

    /// Ends the loans of which `chosen` picks the port and the request, unless they are open.
    pub fn revoke_loans(&self, chosen: impl Fn(u64, Option<RequestId>) -> bool) {
        for loan in self.loans.values() {
            if let &Loan::Remote { port, request, handle, .. } = loan
                && chosen(port, request)
            {
                self.owner.lock.shared(|shared| shared.revoke(handle));
            }
        }
    }
}

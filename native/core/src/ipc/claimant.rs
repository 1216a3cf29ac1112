//! How a holder claims an open, and releases it, in shared memory and with no message.
//!
//! The holder first logs its intent and then swaps the handle's word in the open table. To end a
//! handle, the owner first swaps the word and then reads the logs. So either the holder's swap
//! fails, or the owner finds the intent and keeps the memory. Whenever the holder is killed, its
//! log names every lease that it may have.

use super::claim_log::{Entry, Writer};
use super::open_table::OpenTable;
use crate::wire::{LeaseId, Ticket};

/// A holder's two shared pages. Each is `None` until the owner has sent it.
#[derive(Default)]
pub(crate) struct Claimant {
    pub table: Option<OpenTable>,
    pub log: Option<Writer>,
}

/// How far a claim has come. Each step writes shared memory at most once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Start,
    Offered,
    Announced,
    Swapped { won: bool },
    Done { won: bool },
}

impl Claimant {
    /// Tries to take an open. After a failure the handle may still be good: ask the owner.
    pub fn claim(&mut self, ticket: Ticket, lease: LeaseId) -> bool {
        let mut progress = Progress::Start;
        loop {
            match self.step(progress, ticket, lease) {
                Progress::Done { won } => return won,
                next => progress = next,
            }
        }
    }

    pub fn step(&mut self, progress: Progress, ticket: Ticket, lease: LeaseId) -> Progress {
        let (Some(table), Some(log)) = (&self.table, &mut self.log) else {
            return Progress::Done { won: false };
        };
        match progress {
            Progress::Start if log.is_open() && log.has_room(2) && table.offers(ticket) => {
                Progress::Offered
            }
            Progress::Start => Progress::Done { won: false },
            Progress::Offered => {
                log.push(Entry::Intent { lease, handle: ticket.id, secret: ticket.secret });
                Progress::Announced
            }
            Progress::Announced => Progress::Swapped { won: table.take(ticket.id) },
            Progress::Swapped { won } => {
                log.push(if won { Entry::Won { lease } } else { Entry::Release { lease } });
                Progress::Done { won }
            }
            done @ Progress::Done { .. } => done,
        }
    }

    /// False if the release must go over the socket.
    pub fn release(&mut self, lease: LeaseId) -> bool {
        let log = self.log.as_mut().filter(|log| log.has_room(1));
        log.map(|log| log.push(Entry::Release { lease })).is_some()
    }

    /// Whether the owner must be sent a `Wake` now.
    pub fn take_wake_request(&self, released: bool) -> bool {
        self.log.as_ref().is_some_and(|log| log.take_wake_request(released))
    }
}

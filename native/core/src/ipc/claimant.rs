//! The fast path as a holder runs it: opening and releasing in shared memory, with no message.
//!
//! The holder first logs its intent and then swaps the handle's word. The owner, to end a
//! handle, first swaps the word and then reads the logs. So either the holder's swap fails, or
//! the owner finds the intent and keeps the memory; and whenever the holder is killed, its log
//! names all that it may hold.

use super::board::Board;
use super::handle::Ticket;
use super::ledger::LeaseId;
use super::ring::{Entry, Writer};

/// The owner sends the two parts one after the other.
#[derive(Default)]
pub(super) struct Claims {
    pub board: Option<Board>,
    pub ring: Option<Writer>,
}

/// How far a claim has come. Each step writes shared memory at most once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Progress {
    Start,
    Offered,
    Announced,
    Swapped { won: bool },
    Done { won: bool },
}

impl Claims {
    /// False says nothing about the handle: the owner must be asked.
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
        let (Some(board), Some(ring)) = (&self.board, &mut self.ring) else {
            return Progress::Done { won: false };
        };
        match progress {
            Progress::Start if ring.is_open() && ring.has_room(2) && board.offers(ticket) => {
                Progress::Offered
            }
            Progress::Start => Progress::Done { won: false },
            Progress::Offered => {
                ring.push(Entry::Intent { lease, handle: ticket.id, secret: ticket.secret });
                Progress::Announced
            }
            Progress::Announced => Progress::Swapped { won: board.take(ticket.id) },
            Progress::Swapped { won } => {
                ring.push(if won { Entry::Won { lease } } else { Entry::Release { lease } });
                Progress::Done { won }
            }
            done @ Progress::Done { .. } => done,
        }
    }

    /// False if the release must go over the socket.
    pub fn release(&mut self, lease: LeaseId) -> bool {
        let ring = self.ring.as_mut().filter(|ring| ring.has_room(1));
        ring.map(|ring| ring.push(Entry::Release { lease })).is_some()
    }

    /// Whether the owner must be sent a `Wake` now.
    pub fn take_bell(&self, released: bool) -> bool {
        self.ring.as_ref().is_some_and(|ring| ring.take_bell(released))
    }
}

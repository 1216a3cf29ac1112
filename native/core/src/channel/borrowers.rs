//! The line of writers that wait for a free buffer, oldest first.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::wire::RequestId;
use crate::{Reference, Result};

/// Says who a borrower is. It is called only for an error's message.
pub type Name = Arc<dyn Fn() -> String + Send + Sync>;

pub(super) struct Borrower {
    pub who: Who,
    pub since: Instant,
    pub timeout: Option<Duration>,
}

pub(super) enum Who {
    /// A caller in this process, which is answered on the pump's thread.
    Local(Name, Box<dyn FnOnce(Result<Reference>) + Send>),
    /// A request that came through a port.
    Remote { port: u64, request: RequestId },
}

impl Borrower {
    fn deadline(&self) -> Option<Instant> {
        self.since.checked_add(self.timeout?)
    }
}

#[derive(Default)]
pub(super) struct Borrowers {
    /// By numbers from `unique_id`, which grow.
    line: BTreeMap<u64, Borrower>,
    deadlines: BTreeSet<(Instant, u64)>,
}

impl Borrowers {
    pub fn add(&mut self, id: u64, borrower: Borrower) {
        self.deadlines.extend(borrower.deadline().map(|deadline| (deadline, id)));
        self.line.insert(id, borrower);
    }

    pub fn remove(&mut self, id: u64) -> Option<Borrower> {
        let borrower = self.line.remove(&id)?;
        borrower.deadline().inspect(|&deadline| _ = self.deadlines.remove(&(deadline, id)));
        Some(borrower)
    }

    pub fn first(&self) -> Option<(u64, &Borrower)> {
        self.line.first_key_value().map(|(&id, borrower)| (id, borrower))
    }

    /// A borrower whose time is up, and its timeout.
    pub fn overdue(&self, now: Instant) -> Option<(u64, Duration)> {
        let (_, id) = self.next_deadline().filter(|&(deadline, _)| deadline <= now)?;
        Some((id, self.line[&id].timeout?))
    }

    pub fn next_deadline(&self) -> Option<(Instant, u64)> {
        self.deadlines.first().copied()
    }
}

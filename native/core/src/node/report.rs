//! What a node holds, in sum and in detail.

use std::time::{Duration, Instant};

use super::facade::Node;
use crate::Identity;
use crate::buffer::{Buffer, Note, Reference, Totals};
use crate::os::promise::Resolver;
use crate::os::timers;
use crate::{Access, Device, Memory, Promise, Reason, Result, WORKERS};

const DRAIN_POLL: Duration = Duration::from_millis(2);

/// A node's counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// The sizes asked for, of this node's buffers that anything holds.
    pub live_bytes: u64,
    /// How many those are.
    pub live_buffers: u64,
    /// Idle blocks.
    pub cached_bytes: u64,
    /// Blocks that are being freed, which may wait for a peer to unmap them.
    pub freeing_bytes: u64,
    /// Handles with opens left.
    pub handles: u64,
    /// Opens that have begun and may still fail.
    pub opening: u64,
    /// Mats that other processes have opened.
    pub leases: u64,
    /// Other processes' blocks that are mapped here.
    pub mapped_bytes: u64,
}

impl Stats {
    /// Each counter with the name that users see.
    pub fn named(&self) -> [(&'static str, u64); 8] {
        [
            ("live_bytes", self.live_bytes),
            ("live_buffers", self.live_buffers),
            ("cached_bytes", self.cached_bytes),
            ("freeing_bytes", self.freeing_bytes),
            ("handles", self.handles),
            ("opening", self.opening),
            ("leases", self.leases),
            ("mapped_bytes", self.mapped_bytes),
        ]
    }
}

/// One live buffer of this node.
#[allow(missing_docs)]
pub struct BufferInfo {
    pub bytes: u64,
    pub device: Device,
    pub memory: Memory,
    pub note: Option<Note>,
    /// Unreleased references on this node.
    pub references: u64,
    pub pins: Vec<Note>,
    /// With opens left.
    pub handles: u64,
    /// Each process that has it open, with what access and how often.
    pub holders: Vec<(Identity, Access, u64)>,
}

impl Node {
    /// The counters, after everything that has been released so far.
    pub fn stats(&self) -> Stats {
        self.catch_up();
        let Totals { live_bytes, live_buffers, cached_bytes, freeing_bytes, mapped_bytes } =
            self.heap.totals();
        let counts = self.owner.lock.ledger(|ledger| ledger.counts());
        Stats {
            live_bytes,
            live_buffers,
            cached_bytes,
            freeing_bytes,
            handles: counts.handles as u64,
            opening: counts.unconfirmed as u64,
            leases: (counts.leases - counts.local_leases) as u64,
            mapped_bytes,
        }
    }

    /// Resolves once every handle to this node's buffers is used up, revoked or expired; and, if
    /// `leases` is set, once other processes have released what they opened. It stops looking when
    /// `is_wanted` returns false. Never blocks.
    pub fn drain(
        &'static self,
        leases: bool,
        deadline: Option<Instant>,
        is_wanted: impl Fn() -> bool + Send + 'static,
    ) -> Promise<()> {
        let (resolver, promise) = Promise::pending();
        self.poll_drained(leases, deadline, Box::new(is_wanted), resolver);
        promise
    }

    fn poll_drained(
        &'static self,
        leases: bool,
        deadline: Option<Instant>,
        is_wanted: Box<dyn Fn() -> bool + Send>,
        resolver: Resolver<()>,
    ) {
        WORKERS.run(move || {
            let (stats, now) = (self.stats(), Instant::now());
            let handles = stats.handles + stats.opening;
            if handles == 0 && !(leases && stats.leases > 0) {
                resolver.resolve(Ok(()));
            } else if deadline.is_some_and(|end| end <= now)
                || resolver.is_abandoned()
                || !is_wanted()
            {
                resolver.resolve(Err(Reason::Timeout.because(format!(
                    "this process still has {handles} unopened handle(s) and {} lease(s)",
                    stats.leases
                ))));
            } else {
                timers::at(now + DRAIN_POLL, move || {
                    self.poll_drained(leases, deadline, is_wanted, resolver)
                });
            }
        });
    }

    /// This node's live buffers, oldest first.
    pub fn buffers(&self) -> Vec<BufferInfo> {
        self.catch_up();
        std::iter::successors(self.heap.buffer_after(0), |buffer| self.heap.buffer_after(buffer.id))
            .filter_map(|buffer| self.describe(&buffer))
            .collect()
    }

    /// The buffer behind a reference, if it is this node's.
    pub fn buffer_of(&self, reference: &Reference) -> Result<Option<BufferInfo>> {
        Ok(self.describe(reference.acquire()?.buffer()))
    }

    fn describe(&self, buffer: &Buffer) -> Option<BufferInfo> {
        let holders = self.owner.holders(buffer.id).into_iter();
        Some(BufferInfo {
            bytes: buffer.len,
            device: buffer.device,
            memory: buffer.block()?.memory,
            note: buffer.note.clone(),
            references: buffer.references() as u64,
            pins: buffer.pins.lock().values().cloned().collect(),
            handles: self.owner.open_handles(buffer.id) as u64,
            holders: holders
                .map(|(peer, access, count)| (self.owner.identity_of(peer), access, count))
                .collect(),
        })
    }
}

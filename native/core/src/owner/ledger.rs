//! The owner's record of handles and leases: a pure state machine with no clock and no I/O.
//!
//! A handle with opens left, or a lease, is a *hold*. The ledger keeps a buffer's payload for
//! as long as the buffer has a hold, and never lets a reading and a writing hold exist together.
//! Every method takes time logarithmic in the ledger's size. Work on many entries is left to the
//! caller, one entry at a time, so that it never holds a lock for long.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;
use std::time::Duration;

use super::endings::{Ending, Endings};
use crate::buffer::BufferId;
use crate::wire::{HandleId, LeaseId};
use crate::{Access, Reason, Receipt, Result, Tag, Terms};

/// Names one connection to this owner.
pub(crate) type PeerId = u64;
pub(crate) type LeaseKey = (PeerId, LeaseId);

/// The owner's own process, as a holder.
pub(crate) const LOCAL: PeerId = 0;
const MAX_TAGS: usize = 8;

/// The most that one owner serves at once.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Connected processes.
    pub peers: usize,
    /// Handles with opens left.
    pub handles: usize,
    /// Opened mats, over all holders.
    pub leases: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { peers: 1024, handles: 1 << 18, leases: 1 << 20 }
    }
}

#[derive(Debug)]
pub(crate) struct Ledger<T> {
    limits: Limits,
    buffers: BTreeMap<BufferId, Holds<T>>,
    /// A used-up handle stays while it has leases, in case one of them is undone.
    handles: BTreeMap<HandleId, Handle>,
    leases: BTreeMap<LeaseKey, Lease>,
    handles_by: BTreeSet<(Group, HandleId)>,
    /// How many leases each holder has on each buffer, by the access that they were given.
    leases_by_buffer: BTreeMap<(BufferId, PeerId, Access), u64>,
    deadlines: BTreeSet<(Duration, HandleId)>,
    counts: Counts,
    endings: Endings,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    /// With opens left.
    pub handles: usize,
    pub leases: usize,
    pub local_leases: usize,
    /// Leases whose open may still fail.
    pub unconfirmed: usize,
}

/// A set of handles that can end together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Group {
    Buffer(BufferId),
    Tagged(PeerId, Tag),
    /// Those that a peer forwarded with no time limit: they end with it.
    Sponsored(PeerId),
}

#[derive(Debug)]
struct Holds<T> {
    payload: T,
    readers: usize,
    writers: usize,
    suspended: usize,
    /// How many of the above are handles.
    handles: usize,
}

/// What a hold counts as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    Active(Access),
    /// A write lease that has stepped aside for readers. It only keeps the memory.
    Suspended,
}

#[derive(Debug)]
struct Handle {
    buffer: BufferId,
    access: Access,
    digest: u64,
    opens_left: Option<u32>,
    leases: usize,
    deadline: Option<Duration>,
    groups: Vec<Group>,
    /// How many of its leases are undecided.
    undecided: u32,
    receipt: Option<Receipt>,
}

#[derive(Debug)]
struct Lease {
    buffer: BufferId,
    handle: HandleId,
    access: Access,
    role: Role,
    confirmed: bool,
    /// Announced in a claim log, and not yet counted as one of the handle's opens.
    undecided: bool,
    receipt: Option<Receipt>,
}

/// A handle to be entered.
pub(crate) struct Offer<'a, T> {
    pub id: HandleId,
    pub digest: u64,
    pub buffer: BufferId,
    pub payload: T,
    pub terms: &'a Terms,
    /// Who shares, and under which lease if that is not the buffer's own mat.
    pub by: (PeerId, Option<LeaseId>),
    /// Held by the handle, its leases and whatever they forward.
    pub receipt: Option<Receipt>,
}

impl<T> Ledger<T> {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            buffers: BTreeMap::new(),
            handles: BTreeMap::new(),
            leases: BTreeMap::new(),
            handles_by: BTreeSet::new(),
            leases_by_buffer: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            counts: Counts::default(),
            endings: Endings::default(),
        }
    }

    /// Enters a handle, and returns its deadline.
    pub fn share(&mut self, offer: Offer<'_, T>, now: Duration) -> Result<Option<Duration>> {
        let Offer { id, digest, buffer, payload, terms, by: (peer, lease), receipt } = offer;
        let lease = lease.map(|lease| (peer, lease));
        self.admit(buffer, terms, lease)?;
        let deadline = terms.ttl_ms.map(|ms| now.saturating_add(Duration::from_millis(ms)));
        let mut groups = vec![Group::Buffer(buffer)];
        groups.extend(terms.tags.iter().map(|&tag| Group::Tagged(peer, tag)));
        groups.extend((deadline.is_none() && peer != LOCAL).then_some(Group::Sponsored(peer)));
        self.handles_by.extend(groups.iter().map(|&group| (group, id)));
        self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
        let (access, opens_left) = (terms.access, terms.opens.map(NonZeroU32::get));
        let receipt = receipt.or_else(|| self.leases.get(&lease?)?.receipt.clone());
        let handle = Handle {
            buffer,
            access,
            digest,
            opens_left,
            leases: 0,
            deadline,
            groups,
            undecided: 0,
            receipt,
        };
        self.handles.insert(id, handle);
        self.buffers.entry(buffer).or_insert(Holds {
            payload,
            readers: 0,
            writers: 0,
            suspended: 0,
            handles: 0,
        });
        self.add_hold_for_handle(buffer, access);
        Ok(deadline)
    }

    fn admit(&self, buffer: BufferId, terms: &Terms, lease: Option<LeaseKey>) -> Result<()> {
        if let Some(key) = lease
            && terms.access > self.lease(key)?.access
        {
            return Err(Reason::ReadOnly.because("a read-only mat cannot be shared for writing"));
        }
        if terms.tags.len() > MAX_TAGS {
            return Err(Reason::Limit.because(format!("a handle takes at most {MAX_TAGS} tags")));
        }
        if self.counts.handles >= self.limits.handles {
            return Err(Reason::Limit.because(format!(
                "the owner has {} handles outstanding, which is the limit: open or revoke some",
                self.counts.handles
            )));
        }
        match self.buffers.get(&buffer) {
            Some(holds) if terms.moved && holds.total() > usize::from(lease.is_some()) => {
                Err(Reason::Shared.because(
                    "only the sole reference can be moved, and this buffer has handles or holders",
                ))
            }
            _ => self.check(buffer, terms.access),
        }
    }

    /// Whether the buffer's holds leave room for this kind of access.
    pub fn check(&self, buffer: BufferId, access: Access) -> Result<()> {
        let message = match (self.buffers.get(&buffer), access) {
            (Some(Holds { readers: 1.., .. }), Access::Write) => {
                "the buffer cannot be written while it has read handles or readers: \
                 wait for them, revoke them, or write to another mat"
            }
            (Some(Holds { writers: 1.., .. }), Access::Read) => {
                "the buffer cannot be shared for reading while it has write handles or writers: \
                 wait for them, revoke them, or share a clone"
            }
            _ => return Ok(()),
        };
        Err(Reason::Shared.because(message))
    }

    /// Uses up one open for a new lease.
    pub fn open(&mut self, id: HandleId, digest: u64, key: LeaseKey, now: Duration) -> Result<&T> {
        self.admit_open(id, digest, key, now)?;
        self.add_lease(id, key);
        self.count_open(key);
        self.payload_of(key)
    }

    /// Whether `open` would succeed.
    pub fn admit_open(
        &self,
        id: HandleId,
        digest: u64,
        key: LeaseKey,
        now: Duration,
    ) -> Result<()> {
        let handle = self.handles.get(&id).ok_or_else(|| self.endings.refusal(id))?;
        if handle.opens_left == Some(0) {
            return Err(Ending::UsedUp.refusal());
        }
        if handle.deadline.is_some_and(|deadline| deadline <= now) {
            return Err(Ending::TimedOut.refusal());
        }
        if handle.digest != digest || self.leases.contains_key(&key) {
            return Err(Reason::InvalidHandle.because("the handle is not as its owner made it"));
        }
        if !self.has_room_for_leases() {
            return Err(Reason::Limit.because(format!(
                "the owner has {} leases, which is the limit: release some opened mats",
                self.leases.len()
            )));
        }
        Ok(())
    }

    /// Enters a lease that its holder is about to claim in the open table, and may fail to.
    pub fn intend(&mut self, id: HandleId, key: LeaseKey) {
        // A holder stops claiming soon after the limit, so only a faulty one gets this far. Its
        // lease is not recorded, which keeps the ledger bounded.
        let room = self.leases.len() < 2 * self.limits.leases + 1024;
        if room && self.has_opens_left(id) && !self.leases.contains_key(&key) {
            self.add_lease(id, key);
        }
    }

    /// Counts an intended lease as one of its handle's opens, and returns that handle.
    pub fn decide(&mut self, key: LeaseKey) -> Option<HandleId> {
        let handle = self.handle_of(key).filter(|_| self.is_undecided(key))?;
        self.count_open(key);
        self.confirm(key);
        Some(handle)
    }

    fn add_lease(&mut self, id: HandleId, key: LeaseKey) {
        let handle = self.handles.get_mut(&id).expect("the caller has found it");
        handle.leases += 1;
        handle.undecided += 1;
        let (buffer, access, receipt) = (handle.buffer, handle.access, handle.receipt.clone());
        let role = Role::Active(access);
        let lease =
            Lease { buffer, handle: id, access, role, confirmed: false, undecided: true, receipt };
        self.leases.insert(key, lease);
        *self.leases_by_buffer.entry((buffer, key.0, access)).or_default() += 1;
        self.counts.leases += 1;
        self.counts.local_leases += usize::from(key.0 == LOCAL);
        self.counts.unconfirmed += 1;
        self.add_hold(buffer, role);
    }

    fn count_open(&mut self, key: LeaseKey) {
        let lease = self.leases.get_mut(&key).expect("the caller has found it");
        lease.undecided = false;
        let Some(handle) = self.handles.get_mut(&lease.handle) else { return };
        handle.undecided -= 1;
        let last = handle.opens_left == Some(1);
        handle.opens_left = handle.opens_left.map(|left| left.saturating_sub(1));
        if last {
            let (buffer, access) = (handle.buffer, handle.access);
            self.remove_hold_for_handle(buffer, access);
        }
    }

    pub fn confirm(&mut self, key: LeaseKey) {
        if let Some(lease) = self.leases.get_mut(&key).filter(|lease| !lease.confirmed) {
            lease.confirmed = true;
            self.counts.unconfirmed -= 1;
        }
    }

    /// Ends a lease and gives its open back, unless the handle has been revoked or has expired.
    pub fn undo(&mut self, key: LeaseKey) {
        if let Some(lease) =
            self.leases.get(&key).filter(|lease| lease.role != Role::Suspended && !lease.undecided)
            && let Some(Handle { opens_left: Some(left), .. }) = self.handles.get_mut(&lease.handle)
        {
            *left += 1;
            if *left == 1 {
                self.add_hold_for_handle(lease.buffer, lease.access);
            }
        }
        self.release(key);
    }

    pub fn release(&mut self, key: LeaseKey) {
        self.confirm(key);
        let Some(lease) = self.leases.remove(&key) else { return };
        let holding = (lease.buffer, key.0, lease.access);
        let count = self.leases_by_buffer.get_mut(&holding).expect("counted by `add_lease`");
        *count -= 1;
        if *count == 0 {
            self.leases_by_buffer.remove(&holding);
        }
        self.counts.leases -= 1;
        self.counts.local_leases -= usize::from(key.0 == LOCAL);
        self.remove_hold(lease.buffer, lease.role);
        if let Some(handle) = self.handles.get_mut(&lease.handle) {
            handle.leases -= 1;
            handle.undecided -= u32::from(lease.undecided);
            if handle.leases == 0 && handle.opens_left == Some(0) {
                self.revoke(lease.handle);
            }
        }
    }

    /// Ends the opens that remain. Leases go on.
    pub fn revoke(&mut self, id: HandleId) {
        self.end(id, Ending::Revoked);
    }

    /// Like `revoke`, with the cause that later opens are told.
    pub fn end(&mut self, id: HandleId, ending: Ending) {
        let Some(handle) = self.handles.remove(&id) else { return };
        for group in handle.groups {
            self.handles_by.remove(&(group, id));
        }
        if let Some(deadline) = handle.deadline {
            self.deadlines.remove(&(deadline, id));
        }
        if handle.opens_left != Some(0) {
            self.endings.record(id, ending);
            self.remove_hold_for_handle(handle.buffer, handle.access);
        }
    }

    /// Stops counting a write lease as a writer.
    pub fn suspend(&mut self, key: LeaseKey) {
        if self.lease(key).is_ok_and(|lease| lease.access == Access::Write) {
            self.change_role(key, Role::Suspended);
        }
    }

    /// Counts it as a writer again, if the readers have gone.
    pub fn resume(&mut self, key: LeaseKey) -> Result<()> {
        let lease = self.lease(key)?;
        if lease.role == Role::Suspended {
            self.check(lease.buffer, Access::Write)?;
            self.change_role(key, Role::Active(Access::Write));
        }
        Ok(())
    }

    pub fn payload_of(&self, key: LeaseKey) -> Result<&T> {
        Ok(&self.buffers[&self.lease(key)?.buffer].payload)
    }

    /// The earliest deadline, and whose it is.
    pub fn next_deadline(&self) -> Option<(Duration, HandleId)> {
        self.deadlines.first().copied()
    }

    /// Includes used-up handles.
    pub fn handles_in(&self, group: Group) -> impl Iterator<Item = HandleId> {
        self.handles_by.range((group, 0)..=(group, HandleId::MAX)).map(|&(_, id)| id)
    }

    pub fn has_opens_left(&self, id: HandleId) -> bool {
        self.handles.get(&id).is_some_and(|handle| handle.opens_left != Some(0))
    }

    /// The payload of a handle that has opens left.
    pub fn unopened(&self, id: HandleId) -> Option<&T> {
        self.has_opens_left(id).then(|| &self.buffers[&self.handles[&id].buffer].payload)
    }

    /// The opens that are left even if every undecided lease succeeds; `None` for no limit.
    pub fn spare_opens(&self, id: HandleId) -> Option<u32> {
        let spare =
            |handle: &Handle| handle.opens_left.map(|left| left.saturating_sub(handle.undecided));
        self.handles.get(&id).map_or(Some(0), spare)
    }

    pub fn handle_of(&self, key: LeaseKey) -> Option<HandleId> {
        self.leases.get(&key).map(|lease| lease.handle)
    }

    pub fn is_undecided(&self, key: LeaseKey) -> bool {
        self.leases.get(&key).is_some_and(|lease| lease.undecided)
    }

    pub fn has_room_for_leases(&self) -> bool {
        self.leases.len() < self.limits.leases
    }

    pub fn leases_of(&self, peer: PeerId) -> impl Iterator<Item = LeaseKey> {
        self.leases.range((peer, 0)..=(peer, LeaseId::MAX)).map(|(&key, _)| key)
    }

    /// Who has a buffer open, with what access and how often: at most two entries for each peer.
    pub fn holders_of(&self, buffer: BufferId) -> Vec<(PeerId, Access, u64)> {
        let all = (buffer, LOCAL, Access::Read)..=(buffer, PeerId::MAX, Access::Write);
        let holdings = self.leases_by_buffer.range(all);
        holdings.map(|(&(_, peer, access), &count)| (peer, access, count)).collect()
    }

    /// How many of a buffer's handles have opens left.
    pub fn open_handles(&self, buffer: BufferId) -> usize {
        self.buffers.get(&buffer).map_or(0, |holds| holds.handles)
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    fn lease(&self, key: LeaseKey) -> Result<&Lease> {
        self.leases.get(&key).ok_or_else(|| Reason::Released.because("the lease has ended"))
    }

    fn change_role(&mut self, key: LeaseKey, role: Role) {
        let lease = self.leases.get_mut(&key).expect("the caller has found it");
        let (buffer, old) = (lease.buffer, std::mem::replace(&mut lease.role, role));
        self.add_hold(buffer, role);
        self.remove_hold(buffer, old);
    }

    fn add_hold_for_handle(&mut self, buffer: BufferId, access: Access) {
        self.counts.handles += 1;
        self.buffers.get_mut(&buffer).expect("a hold has its buffer").handles += 1;
        self.add_hold(buffer, Role::Active(access));
    }

    fn remove_hold_for_handle(&mut self, buffer: BufferId, access: Access) {
        self.counts.handles -= 1;
        self.buffers.get_mut(&buffer).expect("a hold has its buffer").handles -= 1;
        self.remove_hold(buffer, Role::Active(access));
    }

    fn add_hold(&mut self, buffer: BufferId, role: Role) {
        *self.buffers.get_mut(&buffer).expect("a hold has its buffer").count(role) += 1;
    }

    fn remove_hold(&mut self, buffer: BufferId, role: Role) {
        let holds = self.buffers.get_mut(&buffer).expect("a hold has its buffer");
        *holds.count(role) -= 1;
        if holds.total() == 0 {
            self.buffers.remove(&buffer);
        }
    }
}

impl<T> Holds<T> {
    fn count(&mut self, role: Role) -> &mut usize {
        match role {
            Role::Active(Access::Read) => &mut self.readers,
            Role::Active(Access::Write) => &mut self.writers,
            Role::Suspended => &mut self.suspended,
        }
    }

    fn total(&self) -> usize {
        self.readers + self.writers + self.suspended
    }
}

#[cfg(test)]
mod tests;

//! The ledger against a model that keeps two flat lists and derives everything else from them.

use std::rc::Rc;

use proptest::prelude::*;

use super::*;

const LIMITS: Limits = Limits { peers: 3, handles: 6, leases: 8 };
const BUFFERS: u64 = 3;

#[derive(Clone, Debug)]
enum Step {
    /// Through the buffer's own mat, or forwarded under one of the leases.
    Share {
        buffer: BufferId,
        forward: Option<usize>,
        terms: Terms,
    },
    Open {
        handle: usize,
        peer: PeerId,
        intact: bool,
    },
    Confirm(usize),
    Undo(usize),
    Release(usize),
    Resume(usize),
    Revoke(usize),
    RevokeTag(PeerId, Tag),
    Die(PeerId),
    /// Time passes, and the alarm is on time or late.
    Tick(u64, bool),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let access = prop_oneof![Just(Access::Read), Just(Access::Write)];
    let tags = prop::collection::vec(0..2u64, 0..3);
    let terms = (access, 0..3u32, prop::option::of(0..20u64), prop::bool::weighted(0.1), tags)
        .prop_map(|(access, opens, ttl_ms, moved, tags)| Terms {
            access,
            opens: NonZeroU32::new(opens),
            ttl_ms,
            moved,
            tags,
        });
    let pick = || 0..64usize;
    let step = prop_oneof![
        4 => (0..BUFFERS, prop::option::of(pick()), terms)
            .prop_map(|(buffer, forward, terms)| Step::Share { buffer, forward, terms }),
        6 => (pick(), 0..3u64, prop::bool::weighted(0.9))
            .prop_map(|(handle, peer, intact)| Step::Open { handle, peer, intact }),
        1 => pick().prop_map(Step::Confirm),
        2 => pick().prop_map(Step::Undo),
        3 => pick().prop_map(Step::Release),
        2 => pick().prop_map(Step::Resume),
        2 => pick().prop_map(Step::Revoke),
        1 => (0..3u64, 0..2u64).prop_map(|(peer, tag)| Step::RevokeTag(peer, tag)),
        1 => (1..3u64).prop_map(Step::Die),
        2 => (0..8u64, any::<bool>()).prop_map(|(ms, ring)| Step::Tick(ms, ring)),
    ];
    prop::collection::vec(step, 1..120)
}

struct ModelHandle {
    buffer: BufferId,
    by: PeerId,
    terms: Terms,
    deadline: Option<u64>,
    opened: u32,
    ended: bool,
}

impl ModelHandle {
    fn holds(&self) -> bool {
        !self.ended && self.terms.opens.is_none_or(|opens| self.opened < opens.get())
    }
}

struct ModelLease {
    key: LeaseKey,
    handle: usize,
    suspended: bool,
    confirmed: bool,
}

struct World {
    ledger: Ledger<Rc<()>>,
    payloads: Vec<Rc<()>>,
    /// A handle's id is its index.
    handles: Vec<ModelHandle>,
    leases: Vec<ModelLease>,
    now: u64,
}

impl World {
    /// Each hold on a buffer; `None` for a suspended lease.
    fn holds(&self, buffer: BufferId) -> Vec<Option<Access>> {
        let handles =
            self.handles.iter().filter(|handle| handle.holds()).map(|handle| (handle, false));
        let leases = self.leases.iter().map(|lease| (&self.handles[lease.handle], lease.suspended));
        let on_buffer = handles.chain(leases).filter(|(handle, _)| handle.buffer == buffer);
        on_buffer.map(|(handle, suspended)| (!suspended).then_some(handle.terms.access)).collect()
    }

    fn excludes(&self, buffer: BufferId, access: Access) -> bool {
        self.holds(buffer).into_iter().flatten().any(|hold| hold != access)
    }

    fn share(&mut self, mut buffer: BufferId, forward: Option<usize>, terms: Terms) {
        let (mut by, mut allowed) = ((LOCAL, None), Access::Write);
        if let Some(index) = forward.and_then(|pick| pick.checked_rem(self.leases.len())) {
            let lease = &mut self.leases[index];
            let source = &self.handles[lease.handle];
            (buffer, allowed, by) =
                (source.buffer, source.terms.access, (lease.key.0, Some(lease.key.1)));
            if terms.access == Access::Read {
                self.ledger.suspend(lease.key);
                lease.suspended = allowed == Access::Write;
            }
        }
        let crowded = terms.moved && self.holds(buffer).len() > usize::from(by.1.is_some());
        let expected = if terms.access > allowed {
            Some(Reason::ReadOnly)
        } else if self.handles.iter().filter(|handle| handle.holds()).count() >= LIMITS.handles {
            Some(Reason::Limit)
        } else {
            (crowded || self.excludes(buffer, terms.access)).then_some(Reason::Shared)
        };
        let (id, payload) = (self.handles.len() as u64, self.payloads[buffer as usize].clone());
        let offer =
            Offer { id, digest: id + 100, buffer, payload, terms: &terms, by, receipt: None };
        assert_eq!(reason(self.ledger.share(offer, Duration::from_millis(self.now))), expected);
        if expected.is_none() {
            let deadline = terms.ttl_ms.map(|ttl| self.now + ttl);
            self.handles.push(ModelHandle {
                buffer,
                by: by.0,
                terms,
                deadline,
                opened: 0,
                ended: false,
            });
        }
    }

    fn open(&mut self, index: usize, key: LeaseKey, intact: bool) {
        let handle = &mut self.handles[index];
        let expected =
            if !handle.holds() || handle.deadline.is_some_and(|deadline| deadline <= self.now) {
                Some(Reason::Expired)
            } else if !intact {
                Some(Reason::InvalidHandle)
            } else {
                (self.leases.len() == LIMITS.leases).then_some(Reason::Limit)
            };
        let (id, now) = (index as u64, Duration::from_millis(self.now));
        let opened = self.ledger.open(id, id + 100 + u64::from(!intact), key, now);
        if let Ok(payload) = opened {
            assert!(Rc::ptr_eq(payload, &self.payloads[handle.buffer as usize]));
            handle.opened += 1;
            self.leases.push(ModelLease { key, handle: index, suspended: false, confirmed: false });
        }
        assert_eq!(reason(opened), expected);
    }

    fn revoke_group(&mut self, group: Group, member: impl Fn(&ModelHandle) -> bool) {
        let ids: Vec<_> = self.ledger.handles_in(group).collect();
        ids.into_iter().for_each(|id| self.ledger.revoke(id));
        self.handles.iter_mut().for_each(|handle| handle.ended |= member(handle));
    }

    fn apply(&mut self, step: Step, serial: u64) {
        let (handles, leases) = (self.handles.len(), self.leases.len());
        match step {
            Step::Share { buffer, forward, terms } => self.share(buffer, forward, terms),
            // Recent handles are the likeliest to be alive.
            Step::Open { handle, peer, intact } if handles > 0 => {
                self.open(handles - 1 - handle % handles.min(5), (peer, serial), intact);
            }
            Step::Confirm(pick) if leases > 0 => {
                self.leases[pick % leases].confirmed = true;
                self.ledger.confirm(self.leases[pick % leases].key);
            }
            Step::Undo(pick) if leases > 0 => {
                let lease = self.leases.remove(pick % leases);
                self.handles[lease.handle].opened -= u32::from(!lease.suspended);
                self.ledger.undo(lease.key);
            }
            Step::Release(pick) if leases > 0 => {
                self.ledger.release(self.leases.remove(pick % leases).key)
            }
            Step::Resume(pick) if leases > 0 => {
                let lease = &self.leases[pick % leases];
                let refused = lease.suspended
                    && self.excludes(self.handles[lease.handle].buffer, Access::Write);
                assert_eq!(
                    reason(self.ledger.resume(lease.key)),
                    refused.then_some(Reason::Shared)
                );
                self.leases[pick % leases].suspended = refused;
            }
            Step::Revoke(pick) if handles > 0 => {
                self.handles[pick % handles].ended = true;
                self.ledger.revoke((pick % handles) as u64);
            }
            Step::RevokeTag(peer, tag) => {
                self.revoke_group(Group::Tagged(peer, tag), |it| {
                    it.by == peer && it.terms.tags.contains(&tag)
                });
            }
            Step::Die(peer) => {
                let keys: Vec<_> = self.ledger.leases_of(peer).collect();
                keys.into_iter().for_each(|key| self.ledger.release(key));
                self.leases.retain(|lease| lease.key.0 != peer);
                self.revoke_group(Group::Sponsored(peer), |it| {
                    it.by == peer && it.deadline.is_none()
                });
            }
            Step::Tick(ms, ring) => {
                self.now += ms;
                let (now, due) = (self.now, Duration::from_millis(self.now));
                while let Some((_, id)) =
                    self.ledger.next_deadline().filter(|next| ring && next.0 <= due)
                {
                    self.ledger.revoke(id);
                }
                for handle in self.handles.iter_mut().filter(|_| ring) {
                    handle.ended |= handle.deadline.is_some_and(|deadline| deadline <= now);
                }
            }
            _ => {}
        }
    }

    fn compare(&self) {
        for buffer in 0..BUFFERS {
            let held = Rc::strong_count(&self.payloads[buffer as usize]) - 1;
            assert_eq!(
                held,
                self.holds(buffer).len().min(1),
                "memory lasts exactly as long as its holds"
            );
            let excluded =
                [Access::Read, Access::Write].map(|access| self.excludes(buffer, access));
            assert_ne!(excluded, [true, true], "a reader beside a writer");
            assert_eq!(
                [Access::Read, Access::Write].map(|it| self.ledger.check(buffer, it).is_err()),
                excluded
            );
        }
        let counts = Counts {
            handles: self.handles.iter().filter(|handle| handle.holds()).count(),
            leases: self.leases.len(),
            local_leases: self.leases.iter().filter(|lease| lease.key.0 == LOCAL).count(),
            unconfirmed: self.leases.iter().filter(|lease| !lease.confirmed).count(),
        };
        assert_eq!(self.ledger.counts(), counts);
    }
}

fn reason<T>(result: Result<T>) -> Option<Reason> {
    result.err().map(|error| error.reason)
}

proptest! {
    #![proptest_config(crate::seeded(3000))]

    #[test]
    fn the_ledger_agrees_with_the_model_and_ends_empty(steps in steps()) {
        let payloads = (0..BUFFERS).map(|_| Rc::new(())).collect();
        let mut world = World { ledger: Ledger::new(LIMITS), payloads, handles: vec![], leases: vec![], now: 0 };
        for (serial, step) in steps.into_iter().enumerate() {
            world.apply(step, serial as u64);
            world.compare();
        }
        while !world.leases.is_empty() {
            world.apply(Step::Release(0), 0);
        }
        for index in (0..world.handles.len()).filter(|&index| world.handles[index].holds()) {
            world.ledger.revoke(index as u64);
        }
        let Ledger { buffers, handles, leases, handles_by, leases_by_buffer, deadlines, .. } = world.ledger;
        prop_assert_eq!(buffers.len() + handles.len() + leases.len(), 0);
        prop_assert_eq!(handles_by.len() + leases_by_buffer.len() + deadlines.len(), 0);
    }
}

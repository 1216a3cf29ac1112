//! The claim protocol, checked exhaustively on the real code and real shared memory.
//!
//! Two holders and an owner each take one step at a time. Every order of those steps is tried,
//! with each holder killed at each point. Every access to shared memory that another process can
//! race with is sequentially consistent, so these orders are all the behaviours that there are.

use std::collections::HashSet;
use std::num::NonZeroU32;
use std::os::fd::AsFd;
use std::rc::Rc;

use super::*;
use crate::Access;
use crate::ipc::claim_log::{self, Writer};
use crate::ipc::claimant::{Claimant, Progress};
use crate::memory::host::shm::Words;
use crate::owner::ledger::{LOCAL, Offer};
use crate::wire::{Terms, Ticket};

const ID: HandleId = 7;
const DIGEST: u64 = 99;
const LEASE: u64 = 1;
const ASKED: LeaseKey = (LOCAL, 1);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Holder {
    Claiming(Progress),
    Released,
    /// Killed, and the owner does not know yet.
    Dead,
    Removed,
}

/// One thing that the owner does. Holders run between its halves, but its other work does not.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    /// Revocation and expiry.
    Revoke,
    /// A newer handle needs the slot.
    Evict,
    /// An open over the socket.
    Open,
    Undo,
}

#[derive(Clone, Copy, Debug)]
enum Move {
    Step(usize),
    Kill(usize),
    Read(usize),
    Remove(usize),
    Owner,
}

struct World {
    shared: SharedLedger<Rc<()>>,
    memory: Rc<()>,
    ticket: Ticket,
    opens: Option<u32>,
    holders: [(Holder, Claimant); 2],
    /// Which holders' opens have returned successfully.
    opened: [bool; 2],
    actions: &'static [Action],
    /// After a freeze: whether the logs must be read.
    frozen: Option<bool>,
    asked: bool,
    revoked: bool,
    /// The holders that had swapped the word when the revocation returned.
    early: [bool; 2],
    swapped: [bool; 2],
}

fn pair(words: usize) -> [Words; 2] {
    let (first, file) = Words::create(words).unwrap();
    [first, Words::open(file.as_fd(), words).unwrap()]
}

impl World {
    fn new(opens: Option<u32>, actions: &'static [Action]) -> Self {
        let secrets = Secrets(SipHasher13::new());
        let (mut shared, memory) = (SharedLedger::new(Limits::default(), secrets), Rc::new(()));
        let (words, table) = Words::create(open_table::WORDS).unwrap();
        shared.set_table(OpenTable(words));
        let holders = [1, 2].map(|peer| {
            let [ours, theirs] = pair(claim_log::WORDS);
            shared.add_log(peer, Reader::new(ours));
            let table = Some(OpenTable(Words::open(table.as_fd(), open_table::WORDS).unwrap()));
            (Holder::Claiming(Progress::Start), Claimant { table, log: Some(Writer::new(theirs)) })
        });
        let terms = Terms {
            access: Access::Read,
            opens: opens.and_then(NonZeroU32::new),
            ttl_ms: None,
            moved: false,
            tags: vec![],
        };
        let offer = Offer {
            id: ID,
            digest: DIGEST,
            buffer: 1,
            payload: memory.clone(),
            terms: &terms,
            by: (LOCAL, None),
            receipt: None,
        };
        shared.ledger.share(offer, Duration::ZERO).unwrap();
        shared.post(ID, DIGEST, None);
        let ticket = Ticket { id: ID, secret: secrets.of(ID), digest: DIGEST };
        let (opened, early, swapped, asked, revoked) = Default::default();
        Self {
            shared,
            memory,
            ticket,
            opens,
            holders,
            opened,
            actions,
            frozen: None,
            asked,
            revoked,
            early,
            swapped,
        }
    }

    fn moves(&self) -> Vec<Move> {
        let mut moves = Vec::from_iter((!self.actions.is_empty()).then_some(Move::Owner));
        for (index, (holder, _)) in self.holders.iter().enumerate() {
            match holder {
                Holder::Claiming(Progress::Done { won: false }) | Holder::Released => {
                    moves.push(Move::Kill(index))
                }
                Holder::Claiming(_) => moves.extend([Move::Step(index), Move::Kill(index)]),
                Holder::Dead if self.frozen.is_none() => moves.push(Move::Remove(index)),
                Holder::Dead | Holder::Removed => {}
            }
            if self.frozen.is_none() && self.waiting(index) > 0 {
                moves.push(Move::Read(index));
            }
        }
        moves
    }

    fn waiting(&self, index: usize) -> u64 {
        self.shared.logs.get(&(index as u64 + 1)).map_or(0, Reader::waiting)
    }

    fn play(&mut self, chosen: Move) {
        match chosen {
            Move::Step(index) => {
                let (holder, claimant) = &mut self.holders[index];
                *holder = match *holder {
                    Holder::Claiming(Progress::Done { .. }) => {
                        assert!(claimant.release(LEASE));
                        Holder::Released
                    }
                    Holder::Claiming(progress) => {
                        Holder::Claiming(claimant.step(progress, self.ticket, LEASE))
                    }
                    _ => unreachable!(),
                };
                self.swapped[index] |= *holder == Holder::Claiming(Progress::Swapped { won: true });
                self.opened[index] |= *holder == Holder::Claiming(Progress::Done { won: true });
            }
            Move::Kill(index) => self.holders[index].0 = Holder::Dead,
            Move::Read(index) => _ = self.shared.read(index as u64 + 1, 1),
            Move::Remove(index) => {
                self.shared.close_log(index as u64 + 1);
                self.shared.end_lease_of_dead_holder((index as u64 + 1, LEASE));
                self.holders[index].0 = Holder::Removed;
            }
            Move::Owner => self.act(),
        }
    }

    fn act(&mut self) {
        match (self.actions[0], self.frozen.take()) {
            (Action::Revoke | Action::Evict, None) => {
                return self.frozen = Some(self.shared.freeze(ID));
            }
            (action @ (Action::Revoke | Action::Evict), Some(must_read)) => {
                if must_read {
                    self.shared.read_all();
                }
                if action == Action::Revoke {
                    self.shared.revoke(ID);
                    (self.revoked, self.early) = (true, self.swapped);
                }
            }
            (Action::Open, _) => {
                self.asked = self.shared.open(ID, DIGEST, ASKED, Duration::ZERO).is_ok()
            }
            (Action::Undo, _) => {
                self.shared.undo(ASKED);
                self.asked = false;
            }
        }
        self.actions = &self.actions[1..];
    }

    fn opens_made(&self) -> u32 {
        self.opened.iter().chain([&self.asked]).map(|&opened| u32::from(opened)).sum()
    }

    /// What must hold in every state.
    fn check(&self) {
        let may_touch = |holder: &Holder| {
            matches!(
                holder,
                Holder::Claiming(Progress::Swapped { won: true } | Progress::Done { won: true })
            )
        };
        if self.asked || self.holders.iter().any(|(holder, _)| may_touch(holder)) {
            assert_eq!(Rc::strong_count(&self.memory), 2, "memory was freed under a holder");
            assert!(
                self.shared.ledger.check(1, Access::Write).is_err(),
                "a write was let in under a reader"
            );
        }
        assert!(self.opens.is_none_or(|opens| self.opens_made() <= opens), "opened too often");
        assert!(!self.revoked || self.swapped == self.early, "opened after the revocation");
    }

    /// What must hold once both holders are removed: no open is lost, and nothing is stuck.
    fn check_end(mut self) {
        let expected = match self.opens {
            _ if self.revoked => 0,
            Some(opens) => opens - self.opens_made(),
            None => 5,
        };
        let keys = (10..15).map(|lease| (LOCAL, lease));
        let opened: Vec<_> =
            keys.filter(|&key| self.shared.open(ID, DIGEST, key, Duration::ZERO).is_ok()).collect();
        assert_eq!(opened.len() as u32, expected, "an open was lost or made up");
        opened.into_iter().chain([ASKED]).for_each(|key| self.shared.ledger.release(key));
        if self.opens.is_none() {
            self.shared.revoke(ID);
        }
        assert_eq!(
            (Rc::strong_count(&self.memory), self.shared.ledger.counts()),
            (1, Default::default())
        );
    }

    /// Everything that the future depends on.
    fn fingerprint(&self) -> String {
        let word = self.shared.table.as_ref().unwrap().0[open_table::slot(ID) * 4]
            .load(std::sync::atomic::Ordering::SeqCst);
        let holders = [0, 1].map(|index| {
            (
                self.holders[index].0,
                self.waiting(index),
                self.shared.logs.get(&(index as u64 + 1)).map(Reader::unread),
            )
        });
        let flags = (self.opened, self.early, self.swapped, self.asked, self.revoked, self.frozen);
        format!(
            "{:?}",
            (word, holders, flags, self.actions, self.shared.posted(ID), &self.shared.ledger)
        )
    }
}

/// Visits every reachable state, by replaying the moves that lead to it. Returns their number.
fn explore(opens: Option<u32>, actions: &'static [Action]) -> usize {
    let (mut seen, mut paths) = (HashSet::new(), vec![Vec::new()]);
    while let Some(path) = paths.pop() {
        let mut world = World::new(opens, actions);
        path.iter().for_each(|&chosen| world.play(chosen));
        if !seen.insert(world.fingerprint()) {
            continue;
        }
        let moves = world.moves();
        let checked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            world.check();
            if moves.is_empty() {
                world.check_end();
            }
        }));
        assert!(checked.is_ok(), "with {opens:?} opens and {actions:?}, after {path:?}");
        paths.extend(moves.into_iter().map(|next| [&path[..], &[next]].concat()));
    }
    seen.len()
}

fn explore_all(actions: &'static [Action]) {
    for opens in [Some(1), Some(2), None] {
        let states = explore(opens, actions);
        println!("{states} states with {opens:?} opens and {actions:?}");
        assert!(states > 500, "the search is too small to mean anything");
    }
}

#[test]
fn claims_race_a_revocation() {
    explore_all(&[Action::Revoke]);
}

#[test]
fn claims_race_an_eviction_and_an_open_over_the_socket() {
    explore_all(&[Action::Evict, Action::Open]);
}

#[test]
fn claims_race_an_open_that_fails_and_is_repeated() {
    explore_all(&[Action::Open, Action::Undo, Action::Open]);
}

#[test]
fn nonsense_in_the_table_and_the_log_gains_no_lease_and_loses_no_open() {
    let mut world = World::new(Some(1), &[]);
    let [ours, theirs] = pair(claim_log::WORDS);
    world.shared.add_log(9, Reader::new(ours));
    let table = &world.holders[0].1.table.as_ref().unwrap().0;
    for round in 1..200u64 {
        let noise = |index: usize| {
            SipHasher13::new_with_keys(round, 0).hash(&index.to_le_bytes()).h1 % (round * 8)
        };
        let cells = theirs.iter().chain(&table[..64]).enumerate();
        cells.for_each(|(index, cell)| {
            cell.store(noise(index), std::sync::atomic::Ordering::SeqCst)
        });
        world.shared.read_all();
    }
    assert_eq!(world.shared.ledger.counts().leases, 0);
    world.check_end();
}

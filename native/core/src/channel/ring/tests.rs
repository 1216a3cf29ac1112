//! The ring beside a model that keeps no counts, and works each answer out from plain lists.

use proptest::prelude::*;
use proptest::sample::Index;

use super::*;

#[derive(Clone, Debug)]
enum Step {
    Subscribe {
        mode: Mode,
        max_held: u32,
        on_request: bool,
    },
    Unsubscribe(Index),
    Ask(Index),
    Loan,
    Probe,
    Publish(Index),
    Return(Index),
    /// The hub may leave frames that are due for later.
    Deliver(usize),
}

fn step() -> impl Strategy<Value = Step> {
    let mode = prop_oneof![Just(Mode::Every), Just(Mode::Latest)];
    prop_oneof![
        2 => (mode, 1..4u32, prop::bool::weighted(0.3))
            .prop_map(|(mode, max_held, on_request)| Step::Subscribe { mode, max_held, on_request }),
        1 => any::<Index>().prop_map(Step::Unsubscribe),
        2 => any::<Index>().prop_map(Step::Ask),
        6 => Just(Step::Loan),
        1 => Just(Step::Probe),
        6 => any::<Index>().prop_map(Step::Publish),
        9 => any::<Index>().prop_map(Step::Return),
        6 => (1..6usize).prop_map(Step::Deliver),
    ]
}

struct Reader {
    user: User,
    mode: Mode,
    max_held: u32,
    on_request: bool,
    asked: bool,
    last_seq: u64,
    /// Each frame's `seq` and slot.
    waiting: Vec<(u64, Slot)>,
}

#[derive(Default)]
struct Model {
    capacity: usize,
    readers: Vec<Reader>,
    /// The loans, probes and delivered frames that have not been returned.
    out: Vec<(User, Slot)>,
    /// The loans that have not been published.
    writing: Vec<Slot>,
    seq: u64,
    closed: bool,
}

impl Model {
    fn held(&self, user: User) -> u32 {
        self.out.iter().filter(|it| it.0 == user).count() as u32
    }

    /// The slots that nobody has, and that no frame waits in for a reader of these modes.
    fn unused(&self, modes: &[Mode]) -> Vec<Slot> {
        let waiting = self.readers.iter().filter(|it| modes.contains(&it.mode));
        let used = waiting.flat_map(|it| &it.waiting).chain(&self.out).map(|it| it.1);
        let used: Vec<_> = used.collect();
        (0..self.capacity).filter(|slot| !used.contains(slot)).collect()
    }

    fn free(&self) -> Vec<Slot> {
        self.unused(&[Mode::Every, Mode::Latest])
    }

    fn is_due(&self, reader: &Reader) -> bool {
        let wants =
            self.held(reader.user) < reader.max_held && (reader.asked || !reader.on_request);
        !reader.waiting.is_empty() && (wants || self.closed)
    }

    fn fits(&self) -> bool {
        let of = |mode| self.readers.iter().filter(move |it| it.mode == mode).map(|it| it.max_held);
        let held = of(Mode::Latest).sum::<u32>() + of(Mode::Every).max().unwrap_or(0);
        (held as usize) < self.capacity
    }

    fn run(&mut self, ring: &mut Ring<u64>, step: Step) {
        match step {
            Step::Subscribe { mode, max_held, on_request } => {
                let added = ring.subscribe(String::new(), mode, max_held, on_request);
                let (user, last_seq) = (added.clone().unwrap_or_default(), self.seq);
                let (asked, waiting) = Default::default();
                self.readers.push(Reader {
                    user,
                    mode,
                    max_held,
                    on_request,
                    asked,
                    last_seq,
                    waiting,
                });
                assert_eq!(added.is_ok(), self.fits());
                self.readers.pop_if(|_| added.is_err());
            }
            Step::Unsubscribe(which) if !self.readers.is_empty() => {
                ring.unsubscribe(self.readers.remove(which.index(self.readers.len())).user);
            }
            Step::Ask(which) if !self.readers.is_empty() => {
                let reader = which.get_mut(&mut self.readers);
                reader.asked = true;
                ring.ask(reader.user);
            }
            Step::Loan => self.loan(ring),
            Step::Probe => {
                let is_loaned = |slot| self.out.contains(&(LOAN, slot));
                let slot = ring.take_readable();
                assert!(slot.map_or((0..self.capacity).all(is_loaned), |slot| !is_loaned(slot)));
                self.out.extend(slot.map(|slot| (PROBE, slot)));
            }
            Step::Publish(which) => self.publish(ring, which.index(self.capacity)),
            Step::Return(which) if !self.out.is_empty() => {
                let (user, slot) = self.out.remove(which.index(self.out.len()));
                self.writing.retain(|&it| (user, slot) != (LOAN, it));
                ring.returned(user, slot);
            }
            Step::Deliver(most) => _ = (0..most).all(|_| self.deliver(ring)),
            _ => {}
        }
        self.compare(ring);
    }

    /// A `Latest` reader gives up the frame that waits for it only if no other slot is free.
    fn loan(&mut self, ring: &mut Ring<u64>) {
        let allowed = Some(self.free()).filter(|free| !free.is_empty());
        let allowed = allowed.unwrap_or_else(|| self.unused(&[Mode::Every]));
        let Some(slot) = ring.loan() else { return assert_eq!(allowed, []) };
        assert!(allowed.contains(&slot));
        self.readers.iter_mut().for_each(|reader| reader.waiting.retain(|it| it.1 != slot));
        self.out.push((LOAN, slot));
        self.writing.push(slot);
    }

    fn publish(&mut self, ring: &mut Ring<u64>, slot: Slot) {
        let is_writing = self.writing.contains(&slot);
        assert_eq!(ring.publish(slot, 10 * (self.seq + 1)), is_writing);
        if is_writing {
            self.writing.retain(|&it| it != slot);
            self.seq += 1;
            for reader in &mut self.readers {
                reader.waiting.retain(|_| reader.mode == Mode::Every);
                reader.waiting.push((self.seq, slot));
            }
        }
    }

    fn deliver(&mut self, ring: &mut Ring<u64>) -> bool {
        let Some(sent) = ring.next_delivery() else {
            assert!(!self.readers.iter().any(|reader| self.is_due(reader)));
            return false;
        };
        let index = self.readers.iter().position(|it| it.user == sent.user).unwrap();
        assert!(self.is_due(&self.readers[index]));
        let reader = &mut self.readers[index];
        let (user, (seq, slot)) = (reader.user, reader.waiting.remove(0));
        let skipped = seq - reader.last_seq - 1;
        assert_eq!(sent, Sent { user, slot, seq, skipped, content: 10 * seq });
        assert!(if reader.mode == Mode::Every { skipped == 0 } else { seq == self.seq });
        assert!(!self.writing.contains(&slot));
        (reader.last_seq, reader.asked) = (seq, false);
        self.out.push((user, slot));
        true
    }

    fn compare(&self, ring: &Ring<u64>) {
        assert_eq!((ring.free(), ring.seq()), (self.free().len(), self.seq));
        assert_eq!(ring.subscribers(), self.readers.len());
        assert_eq!(ring.has_backlog(), self.readers.iter().any(|it| !it.waiting.is_empty()));
        for reader in &self.readers {
            assert_eq!(ring.holding(reader.user).unwrap().held, self.held(reader.user));
        }
        let frames = self.out.iter().filter(|it| it.0 > PROBE).count();
        assert_eq!(ring.holdings().map(|it| it.held as usize).sum::<usize>(), frames);
    }
}

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn the_ring_agrees_with_the_model_and_ends_empty(
        capacity in 2..8usize,
        steps in prop::collection::vec(step(), 0..200),
        any_one: Index,
    ) {
        let (mut ring, mut model) = (Ring::new(capacity), Model { capacity, ..Model::default() });
        steps.into_iter().for_each(|step| model.run(&mut ring, step));
        ring.close();
        model.closed = true;
        model.run(&mut ring, Step::Deliver(usize::MAX));
        while !model.out.is_empty() {
            model.run(&mut ring, Step::Return(any_one));
        }
        prop_assert_eq!((ring.free(), ring.holdings().count()), (capacity, 0));
    }

    #[test]
    fn latest_subscribers_never_hold_up_one_writer(
        capacity in 2..8usize,
        steps in prop::collection::vec(step(), 0..200),
    ) {
        let (mut ring, mut model) = (Ring::new(capacity), Model { capacity, ..Model::default() });
        for step in steps {
            match step {
                Step::Loan | Step::Publish(_) => {
                    model.loan(&mut ring);
                    let slot = *model.writing.last().expect("a slot for the writer");
                    model.publish(&mut ring, slot);
                    model.out.pop();
                    ring.returned(LOAN, slot);
                }
                // One that has left keeps its frames, but not its share of the ring.
                Step::Subscribe { mode: Mode::Every, .. } | Step::Probe | Step::Unsubscribe(_) => {}
                step => model.run(&mut ring, step),
            }
        }
    }
}

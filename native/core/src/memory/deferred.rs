//! A queue for tests, which does real work on host memory as late as it is allowed to.
//!
//! The host's queue works at once and a GPU usually wins the race, so either would hide a missing
//! wait. This queue runs nothing until someone waits for one of its fences, and then only the work
//! before that fence. A missing wait therefore gives wrong bytes every time.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::backend::Queue;
use super::fence::{Fence, Position, Signal};
use super::host::copy;
use super::span::Span;
use crate::os::locks::Mutex;
use crate::{Result, unique_id};

type Step = Box<dyn FnOnce() + Send>;

pub(crate) struct Deferred {
    id: u64,
    /// The steps that have not begun, and how many have been queued in all.
    steps: Mutex<(VecDeque<Step>, u64)>,
    /// Held while a step runs, so that steps never overlap.
    running: Mutex<()>,
    finished: AtomicU64,
}

thread_local! {
    static DEFAULT: RefCell<Option<Arc<Deferred>>> = const { RefCell::new(None) };
    static MADE: RefCell<Vec<Arc<Deferred>>> = const { RefCell::new(Vec::new()) };
}

impl Deferred {
    pub fn new() -> Arc<Self> {
        let (steps, running, finished) = Default::default();
        let queue = Arc::new(Self { id: unique_id(), steps, running, finished });
        MADE.with_borrow_mut(|made| made.push(queue.clone()));
        queue
    }

    /// Runs all the work on every queue that this thread has made.
    pub fn finish_all() {
        for queue in MADE.with_borrow(Clone::clone) {
            queue.run_until(queue.push(|| ()));
        }
    }

    /// Runs `test` while this thread's host work that names no stream goes to a deferred queue.
    pub fn by_default(test: impl FnOnce(&Self)) {
        let queue = Self::new();
        DEFAULT.set(Some(queue.clone()));
        test(&queue);
        DEFAULT.set(None);
    }

    /// The queue that `by_default` has installed on this thread.
    pub(super) fn installed() -> Option<Arc<Self>> {
        DEFAULT.with_borrow(Clone::clone)
    }

    /// Queues a step, and returns how many have been queued in all.
    pub fn push(&self, step: impl FnOnce() + Send + 'static) -> u64 {
        let mut steps = self.steps.lock();
        steps.0.push_back(Box::new(step));
        steps.1 += 1;
        steps.1
    }

    pub fn is_idle(&self) -> bool {
        self.steps.lock().0.is_empty()
    }

    /// Runs steps until `count` of them have finished in all.
    fn run_until(&self, count: u64) {
        // A step may wait for an earlier fence of its own queue, which must not take the lock.
        while self.finished.load(SeqCst) < count {
            let _turn = self.running.lock();
            if self.finished.load(SeqCst) < count {
                let step = self.steps.lock().0.pop_front().expect("a fence follows its steps");
                step();
                self.finished.fetch_add(1, SeqCst);
            }
        }
    }
}

struct AfterSteps(Arc<Deferred>, u64);

impl Signal for AfterSteps {
    fn wait(&self) -> Result<()> {
        self.0.run_until(self.1);
        Ok(())
    }
}

impl Queue for Deferred {
    fn after(&self, fence: &Fence) -> Result<()> {
        let fence = fence.clone();
        self.push(move || fence.wait().expect("deferred work cannot fail"));
        Ok(())
    }

    unsafe fn copy(&self, dst: &Span, src: &Span) -> Result<()> {
        let (dst, src) = (dst.clone(), src.clone());
        // SAFETY: the caller keeps both spans valid until the work is done.
        self.push(move || unsafe { copy::copy_all(&dst, &src) });
        Ok(())
    }

    unsafe fn fill(&self, dst: &Span, element: &[u8]) -> Result<()> {
        let (dst, element) = (dst.clone(), element.to_vec());
        // SAFETY: the caller keeps the span valid until the work is done.
        self.push(move || unsafe { copy::fill(&dst, &element) });
        Ok(())
    }

    fn fence(self: Arc<Self>, held: Box<dyn Send>) -> Result<Option<Fence>> {
        let sequence = self.push(move || drop(held));
        Ok(Some(Fence::new(Position { queue: self.id, sequence }, AfterSteps(self, sequence))))
    }
}

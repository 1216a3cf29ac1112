//! Fences: points in a queue's work that a thread or another queue can wait for.
//!
//! A fence *passes* when all the work that was queued before it is done. Each back end supplies
//! only the waiting, as a [`Signal`]. Everything else is answered here, without calling a driver.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Result;

/// A back end's means of waiting for one fence, such as a CUDA event.
pub(crate) trait Signal: Any + Send + Sync {
    /// Blocks until the fence has passed. Fails if the work before it has failed.
    fn wait(&self) -> Result<()>;
}

/// Where a fence was recorded.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    /// Identifies the queue within this process.
    pub queue: u64,
    /// Grows with each fence on that queue.
    pub sequence: u64,
}

/// The end of some queued work. Clones are the same fence.
#[derive(Clone)]
pub(crate) struct Fence(Arc<Inner<dyn Signal>>);

struct Inner<S: ?Sized> {
    position: Position,
    done: AtomicBool,
    signal: S,
}

impl Fence {
    pub fn new(position: Position, signal: impl Signal) -> Self {
        Self(Arc::new(Inner { position, done: AtomicBool::new(false), signal }))
    }

    /// Whether some thread has waited for this fence and seen it pass. A CUDA stream has a thread
    /// that waits for each of its fences, so this turns true soon after the work ends.
    pub fn is_done(&self) -> bool {
        self.0.done.load(Ordering::Acquire)
    }

    /// Whether `other` must have passed once this fence has: it is on the same queue, and no later.
    pub fn implies(&self, other: &Self) -> bool {
        self.queue() == other.queue() && self.0.position.sequence >= other.0.position.sequence
    }

    /// Blocks until the fence has passed. After a failure it is not done, so every waiter gets
    /// the error.
    pub fn wait(&self) -> Result<()> {
        if !self.is_done() {
            self.0.signal.wait()?;
            self.0.done.store(true, Ordering::Release);
        }
        Ok(())
    }

    /// The id of the queue that recorded it.
    pub fn queue(&self) -> u64 {
        self.0.position.queue
    }

    /// The signal, if it is an `S`. A back end can wait for its own kind without blocking a thread.
    pub fn signal<S: Signal>(&self) -> Option<&S> {
        (&self.0.signal as &dyn Any).downcast_ref()
    }
}

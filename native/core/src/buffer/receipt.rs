//! Receipts tell a channel when a buffer that it has lent is free again.

use std::sync::Arc;

use crate::os::locks::Mutex;

/// Collects the numbers of the receipts that have come back.
pub struct Returns {
    state: Mutex<State>,
    wake: Box<dyn Fn() + Send + Sync>,
}

#[derive(Default)]
struct State {
    returned: Vec<u64>,
    /// Held while someone waits for the next return.
    waiting: Option<Arc<()>>,
}

/// Travels with a reference or a handle, and on to whatever is opened or shared from that. Its
/// number is returned when the last clone is dropped.
#[derive(Clone)]
pub struct Receipt(Arc<Numbered>);

struct Numbered {
    returns: Arc<Returns>,
    number: u64,
}

impl Returns {
    /// `wake` may be called on any thread, and must not block.
    pub fn new(wake: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), wake: Box::new(wake) })
    }

    /// A receipt with any number that the caller finds useful.
    pub fn receipt(self: &Arc<Self>, number: u64) -> Receipt {
        Receipt(Arc::new(Numbered { returns: self.clone(), number }))
    }

    /// The numbers so far. If there are none and `waiting` is given, the next return calls `wake`
    /// and drops that.
    pub(crate) fn take(&self, waiting: Option<Arc<()>>) -> Vec<u64> {
        let mut state = self.state.lock();
        state.waiting = waiting.filter(|_| state.returned.is_empty());
        std::mem::take(&mut state.returned)
    }
}

impl Drop for Numbered {
    fn drop(&mut self) {
        let mut state = self.returns.state.lock();
        state.returned.push(self.number);
        if state.waiting.take().is_some() {
            drop(state);
            (self.returns.wake)();
        }
    }
}

impl std::fmt::Debug for Receipt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Receipt({})", self.0.number)
    }
}

impl Receipt {
    pub(crate) fn is_from(&self, returns: &Arc<Returns>) -> bool {
        Arc::ptr_eq(&self.0.returns, returns)
    }

    /// The number that it was made with.
    pub fn number(&self) -> u64 {
        self.0.number
    }
}

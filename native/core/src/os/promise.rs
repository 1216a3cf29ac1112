//! Results that arrive later, so that no thread has to wait for another process.

use std::sync::Arc;
use std::time::Instant;

use crate::os::locks::{Condvar, Mutex};
use crate::os::threads::WORKERS;
use crate::{Error, Result};

/// Work on a list that is longer than this is left to a worker. It would take too long on a BEAM's
/// scheduler, or on the thread that reads every socket.
pub const LONG_LIST: usize = 64;

/// The result of a call that may need a peer's answer. Dropping it abandons the call.
#[must_use = "the call may not have finished"]
pub struct Promise<T>(Inner<T>);

enum Inner<T> {
    /// Needs no allocation, since most calls finish at once.
    Ready(Result<T>),
    Pending(Arc<Shared<T>>),
}

/// The end of a promise that supplies its result. Dropping it, as a panic does, supplies an error.
pub(crate) struct Resolver<T>(Option<Arc<Shared<T>>>);

struct Shared<T> {
    state: Mutex<State<T>>,
    resolved: Condvar,
}

enum State<T> {
    Waiting,
    Resolved(Result<T>),
    Callback(Box<dyn FnOnce(Result<T>) + Send>),
}

impl<T> From<Result<T>> for Promise<T> {
    fn from(result: Result<T>) -> Self {
        Self(Inner::Ready(result))
    }
}

impl<T: Send + 'static> Promise<T> {
    /// A promise that has its value already.
    pub fn ready(value: T) -> Self {
        Ok(value).into()
    }

    pub(crate) fn pending() -> (Resolver<T>, Self) {
        let shared =
            Arc::new(Shared { state: Mutex::new(State::Waiting), resolved: Condvar::default() });
        (Resolver(Some(shared.clone())), Self(Inner::Pending(shared)))
    }

    /// The result if the call finished at once, and otherwise the promise.
    pub fn now(self) -> Result<Result<T>, Self> {
        match self.0 {
            Inner::Ready(result) => Ok(result),
            pending => Err(Self(pending)),
        }
    }

    /// Whether a wait would return at once.
    pub fn is_resolved(&self) -> bool {
        match &self.0 {
            Inner::Ready(_) => true,
            Inner::Pending(shared) => matches!(*shared.state.lock(), State::Resolved(_)),
        }
    }

    /// Calls `callback` with the result, on one of the library's threads. It must not block.
    pub fn then(self, callback: impl FnOnce(Result<T>) + Send + 'static) {
        let result = match self.0 {
            Inner::Ready(result) => result,
            Inner::Pending(shared) => {
                let mut state = shared.state.lock();
                match std::mem::replace(&mut *state, State::Waiting) {
                    State::Resolved(result) => result,
                    _ => return *state = State::Callback(Box::new(callback)),
                }
            }
        };
        WORKERS.run(move || callback(result));
    }

    /// A promise of what `change` makes of the result. `change` must not block.
    pub fn map<U: Send + 'static>(
        self,
        change: impl FnOnce(Result<T>) -> Result<U> + Send + 'static,
    ) -> Promise<U> {
        match self.now() {
            Ok(result) => change(result).into(),
            Err(pending) => {
                let (resolver, promise) = Promise::pending();
                pending.then(|result| resolver.resolve(change(result)));
                promise
            }
        }
    }

    /// A promise of every outcome, in order, once all are known.
    pub fn all(promises: Vec<Self>) -> Promise<Vec<Result<T>>> {
        if promises.iter().all(|promise| matches!(promise.0, Inner::Ready(_))) {
            return Promise::ready(promises.into_iter().filter_map(|it| it.now().ok()).collect());
        }
        let (resolver, promise) = Promise::pending();
        let outcomes = Mutex::new(promises.iter().map(|_| None).collect());
        let gathering = Arc::new(Gathering { outcomes, resolver: Some(resolver) });
        for (index, promise) in promises.into_iter().enumerate() {
            let gathering = gathering.clone();
            let store = move |outcome| gathering.outcomes.lock()[index] = Some(outcome);
            match promise.now() {
                Ok(outcome) => store(outcome),
                Err(pending) => pending.then(store),
            }
        }
        promise
    }

    /// Blocks until the result or the deadline, and in the second case gives the promise back.
    /// For a user's own thread, never for one of the library's.
    pub fn wait_until(self, deadline: Option<Instant>) -> Result<Result<T>, Self> {
        let shared = match self.0 {
            Inner::Ready(result) => return Ok(result),
            Inner::Pending(shared) => shared,
        };
        let mut state = shared.state.lock();
        while matches!(*state, State::Waiting) && shared.resolved.wait_until(&mut state, deadline) {
        }
        let taken = std::mem::replace(&mut *state, State::Waiting);
        drop(state);
        match taken {
            State::Resolved(result) => Ok(result),
            _ => Err(Self(Inner::Pending(shared))),
        }
    }

    /// Like [`Self::wait_until`], with no deadline but the call's own.
    pub fn wait(self) -> Result<T> {
        self.wait_until(None).unwrap_or_else(|_| Err(Error::panicked()))
    }
}

/// The outcomes that `Promise::all` has so far. The last callback to drop this resolves it.
struct Gathering<T: Send + 'static> {
    outcomes: Mutex<Vec<Option<Result<T>>>>,
    resolver: Option<Resolver<Vec<Result<T>>>>,
}

impl<T: Send + 'static> Drop for Gathering<T> {
    fn drop(&mut self) {
        let outcomes = std::mem::take(self.outcomes.get_mut());
        let (is_long, resolver) = (outcomes.len() > LONG_LIST, self.resolver.take());
        let resolve = move || {
            let outcomes =
                outcomes.into_iter().map(|it| it.unwrap_or_else(|| Err(Error::panicked())));
            resolver.expect("set until drop").resolve(Ok(outcomes.collect()));
        };
        if is_long { WORKERS.run(resolve) } else { resolve() }
    }
}

impl<T: Send + 'static> Resolver<T> {
    /// Resolves as another call does.
    pub fn follow(self, call: Result<Promise<T>>) {
        match call.map_or_else(|error| Ok(Err(error)), Promise::now) {
            Ok(result) => self.resolve(result),
            Err(pending) => pending.then(|result| self.resolve(result)),
        }
    }
}

impl<T> Resolver<T> {
    pub fn resolve(mut self, result: Result<T>) {
        self.deliver(result);
    }

    /// Whether the promise was dropped, so that nobody would see the result.
    pub fn is_abandoned(&self) -> bool {
        self.0.as_ref().is_some_and(|shared| {
            Arc::strong_count(shared) == 1 && matches!(*shared.state.lock(), State::Waiting)
        })
    }

    fn deliver(&mut self, result: Result<T>) {
        let Some(shared) = self.0.take() else { return };
        let mut state = shared.state.lock();
        match std::mem::replace(&mut *state, State::Waiting) {
            State::Callback(callback) => {
                drop(state);
                callback(result);
            }
            _ => {
                *state = State::Resolved(result);
                shared.resolved.notify_all();
            }
        }
    }
}

impl<T> Drop for Resolver<T> {
    fn drop(&mut self) {
        if self.0.is_some() {
            self.deliver(Err(Error::panicked()));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::Reason;

    #[test]
    fn a_panic_on_the_way_to_the_result_answers_the_caller() {
        let (resolver, promise) = Promise::<u8>::pending();
        let (sender, answer) = mpsc::channel();
        promise.map(|_| -> Result<u8> { panic!("a bug") }).then(move |it| sender.send(it).unwrap());
        WORKERS.run(|| resolver.resolve(Ok(1)));
        assert_eq!(answer.recv().unwrap().unwrap_err().reason, Reason::System);
    }

    #[test]
    fn a_promise_is_abandoned_only_if_nobody_can_get_its_result() {
        let (resolver, promise) = Promise::<u8>::pending();
        let promise = promise.wait_until(Some(Instant::now())).unwrap_err();
        assert!(!resolver.is_abandoned());
        drop(promise);
        assert!(resolver.is_abandoned());

        let (resolver, promise) = Promise::<u8>::pending();
        promise.then(drop);
        assert!(!resolver.is_abandoned());
    }
}

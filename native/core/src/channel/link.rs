//! A process's side of its link to a channel that another process owns.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::holder::{Connection, Holder, Listener};
use crate::ipc::pipe::{Payload, Pipe};
use crate::os::fork;
use crate::os::locks::{Condvar, Mutex, MutexGuard};
use crate::wire::{Answer, FromChannel, RequestId, Role, ToChannel, ToOwner};
use crate::{Error, Handle, Promise, Reason, Reference, Result, Site, unique_id};

/// How long a wait polls before it sleeps.
const POLLING: Duration = Duration::from_micros(100);

/// Detaches when it is dropped. A forked child can neither use nor end its parent's link.
pub(super) struct Link<T> {
    shared: Option<Arc<Shared<T>>>,
    generation: u32,
}

pub(super) struct Shared<T> {
    pub connection: Arc<Connection>,
    pub id: RequestId,
    state: Mutex<State<T>>,
    changed: Condvar,
}

pub(super) struct State<T> {
    pipe: Pipe,
    /// Why nothing more can be read from the pipe.
    ended: Option<Error>,
    /// Why nothing more will be written to it.
    disconnected: Option<Error>,
    /// Loans that must not be released before their `Publish` is wholly in the pipe.
    pub unflushed: Vec<Reference>,
    /// Called when the bell rings. It must not block.
    pub on_bell: Option<Box<dyn Fn() + Send>>,
    pub own: T,
}

impl<T: Default + Send + 'static> Link<T> {
    /// Never blocks.
    pub fn attach(
        holder: &'static Holder,
        address: Handle,
        role: Role,
        (site, deadline): (Site, Option<Instant>),
    ) -> Promise<Self> {
        let (resolver, promise) = Promise::pending();
        holder.with_session(address, site, deadline, move |session, address| {
            let connection = match session {
                Ok(session) => session.connection.clone(),
                Err(error) => return resolver.resolve(Err(error)),
            };
            let (id, ticket, asking) = (unique_id(), address.ticket(), connection.clone());
            let request = (id, ToOwner::Attach { link: id, ticket, role });
            asking.request(request, deadline, move |reply| {
                let pipe = reply.and_then(|(_, file)| {
                    Pipe::open(&file.ok_or_else(|| Error::descriptors("attaching to a channel"))?)
                });
                if pipe.is_err() {
                    connection.send(&ToOwner::Detach { link: id });
                }
                resolver.resolve(pipe.map(|pipe| Self::new(connection, id, pipe)));
            });
        });
        promise
    }

    fn new(connection: Arc<Connection>, id: RequestId, pipe: Pipe) -> Self {
        let (ended, disconnected, unflushed, on_bell, own) = Default::default();
        let state = Mutex::new(State { pipe, ended, disconnected, unflushed, on_bell, own });
        let shared = Arc::new(Shared { connection, id, state, changed: Condvar::default() });
        shared.connection.listen(id, shared.clone());
        Self { shared: Some(shared), generation: fork::generation() }
    }
}

impl<T> Link<T> {
    pub fn get(&self) -> Result<&Arc<Shared<T>>> {
        self.shared.as_ref().filter(|_| self.generation == fork::generation()).ok_or_else(|| {
            Reason::WrongNode.because(
                "this belongs to the process that forked this one: subscribe or loan again here",
            )
        })
    }

    /// It can be repeated.
    pub fn close(&self) {
        let Ok(shared) = self.get() else { return };
        if shared.connection.forget(shared.id) {
            shared.connection.send(&ToOwner::Detach { link: shared.id });
        }
        let mut state = shared.lock();
        state.ended = Some(Reason::Closed.because("this end of the channel has been closed"));
        state.on_bell = None;
        shared.changed.notify_all();
    }
}

impl<T> Drop for Link<T> {
    fn drop(&mut self) {
        self.close();
        if self.generation != fork::generation() {
            std::mem::forget(self.shared.take());
        }
    }
}

impl<T> Shared<T> {
    pub fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock()
    }

    pub fn send(&self, state: &mut State<T>, message: &ToChannel, payload: Option<&Payload>) {
        state.pipe.send(message, payload);
        self.ring_if_asked(state);
    }

    /// The next record. After the last one, the error that says why the link has ended.
    pub fn receive(&self, state: &mut State<T>) -> Result<Option<(FromChannel, Vec<u8>)>> {
        state.ended.clone().map_or(Ok(()), Err)?;
        let record = state.pipe.receive();
        self.ring_if_asked(state);
        state.ended = match record {
            Ok(Some((FromChannel::Ended { why }, _))) => Some(why.into()),
            Ok(None) if state.disconnected.is_some() && !state.pipe.has_news() => {
                state.disconnected.clone()
            }
            Err(error) => Some(error),
            record => return record,
        };
        self.changed.notify_all();
        self.receive(state)
    }

    /// Tells the other waiting threads that `State::own` has changed.
    pub fn notify(&self) {
        self.changed.notify_all();
    }

    /// Calls `attempt` until it gives a value or `until` has come; at least once. It must read all
    /// that is in the pipe before it gives `None`. For a user's own thread.
    pub fn wait<R>(
        &self,
        until: Option<Instant>,
        mut attempt: impl FnMut(&mut State<T>) -> Result<Option<R>>,
    ) -> Result<Option<R>> {
        let (mut state, mut start) = (self.lock(), None);
        loop {
            if let Some(value) = attempt(&mut state)? {
                return Ok(Some(value));
            }
            let now = Instant::now();
            if until.is_none_or(|until| until <= now) {
                return Ok(None);
            }
            if now < *start.get_or_insert(now) + POLLING {
                MutexGuard::unlocked(&mut state, std::thread::yield_now);
            } else if state.sleep() {
                self.changed.wait_until(&mut state, until);
            }
        }
    }

    /// Asks the channel who holds the frames.
    pub fn explain(&self, deadline: Option<Instant>) -> Promise<Option<String>> {
        let message = |request| ToOwner::Explain { request, link: self.id };
        self.connection.ask(message, deadline).map(|answer| match answer? {
            Answer::Explained { text } => Ok(Some(text)),
            _ => Ok(None),
        })
    }

    fn ring_if_asked(&self, state: &mut State<T>) {
        if state.pipe.take_bell() {
            self.connection.send(&ToOwner::Bell { link: self.id });
        }
    }
}

impl<T> State<T> {
    /// Asks for the bell. False if there is something to read already.
    pub fn sleep(&mut self) -> bool {
        self.ended.is_some() || self.pipe.sleep() && self.disconnected.is_none()
    }

    pub fn is_flushed(&self) -> bool {
        self.pipe.unsent() == 0
    }

    /// The records that wait for room in the pipe.
    pub fn unsent(&self) -> usize {
        self.pipe.unsent()
    }
}

impl<T: Send> Listener for Shared<T> {
    fn bell(&self, disconnected: Option<Error>) {
        let mut state = self.lock();
        state.pipe.flush();
        self.ring_if_asked(&mut state);
        state.disconnected = state.disconnected.take().or(disconnected);
        if state.is_flushed() || state.disconnected.is_some() {
            state.unflushed.clear();
        }
        state.on_bell.iter().for_each(|wake| wake());
        self.changed.notify_all();
    }
}

//! A process's sessions with owners. Each is made when a handle of that owner is first used.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use once_cell::sync::OnceCell;

use super::connection::Connection;
use super::session::{Collected, Context, Session};
use crate::buffer::Heap;
use crate::ipc::reactor::Source;
use crate::ipc::socket::Socket;
use crate::ipc::{Observer, Site, endpoint};
use crate::os::ids::own_pid;
use crate::os::locks::Mutex;
use crate::os::threads::{Alarm, REAPER, WORKERS};
use crate::os::timers;
use crate::wire::{OwnerId, version};
use crate::{Handle, Identity, Reason, Result, Tag};

/// How many dead owners are remembered. For an older one, the refused connection tells us.
const REMEMBERED: usize = 1024;
/// The pause before another attempt to connect to an owner whose queue of connections is full.
const RECONNECT_PAUSE: Duration = Duration::from_millis(5);

pub(crate) struct Holder {
    heap: &'static Heap,
    observer: &'static Observer,
    /// Times out the requests of every session.
    alarm: Alarm,
    collect: OnceCell<Box<dyn Fn(Collected) + Send + Sync>>,
    network: Option<u64>,
    sessions: Mutex<BTreeMap<OwnerId, Arc<Session>>>,
    dead: Mutex<VecDeque<OwnerId>>,
    /// Held while connecting. An owner would take a second connection for a second holder.
    connecting: Mutex<()>,
}

impl Holder {
    pub fn start(heap: &'static Heap, observer: &'static Observer) -> Result<&'static Self> {
        let (alarm, collect, sessions, dead, connecting) = Default::default();
        let network = endpoint::network();
        let holder = Self { heap, observer, alarm, collect, network, sessions, dead, connecting };
        let holder: &'static Self = Box::leak(Box::new(holder));
        let time_out = || holder.sessions().iter().filter_map(|it| it.connection.time_out()).min();
        holder.alarm.start(time_out).map(|()| holder)
    }

    pub fn on_collect(&self, collect: impl Fn(Collected) + Send + Sync + 'static) {
        let _ = self.collect.set(Box::new(collect));
    }

    /// The session with a handle's owner, if there is one.
    pub fn known(&self, handle: &Handle) -> Option<Arc<Session>> {
        self.sessions.lock().get(&handle.body.owner).cloned()
    }

    /// Calls `then` with the session with a handle's owner: at once if there is one, and
    /// otherwise on one of the library's threads.
    pub fn with_session(
        &'static self,
        handle: Handle,
        site: Site,
        deadline: Option<Instant>,
        then: impl FnOnce(Result<Arc<Session>>, Handle) + Send + 'static,
    ) {
        if let Some(session) = self.known(&handle) {
            return then(Ok(session), handle);
        }
        WORKERS.run(move || match self.connect(&handle, &site) {
            Err(error) if error.reason == Reason::WouldBlock => {
                let again = Instant::now() + RECONNECT_PAUSE;
                if deadline.is_none_or(|deadline| again < deadline) {
                    timers::at(again, move || self.with_session(handle, site, deadline, then));
                } else {
                    let why = "the buffer's owner accepts no connections";
                    then(Err(Reason::Timeout.because(why)), handle);
                }
            }
            session => then(session, handle),
        });
    }

    /// Acts on what owners have sent, on the calling thread.
    pub fn poll(&self) {
        self.sessions().into_iter().for_each(Source::ready);
    }

    /// Revokes what this process has forwarded under a tag, without waiting for any owner.
    pub fn revoke_tag(&self, tag: Tag) {
        self.sessions().iter().for_each(|session| session.connection.revoke_tag(tag));
    }

    fn connect(&'static self, handle: &Handle, site: &Site) -> Result<Arc<Session>> {
        let owner = handle.body.owner;
        if self.dead.lock().contains(&owner) {
            return Err(endpoint::owner_down());
        }
        let _turn = self.connecting.lock();
        if let Some(session) = self.known(handle) {
            return Ok(session);
        }
        let same_network = self.network == Some(handle.body.network);
        let socket = endpoint::connect(owner, same_network, site.socket_dir.as_deref())?;
        // Checked after connecting, so that a stored handle whose owner has ended says so.
        version::check_owner(handle.body.protocol, handle.owner_name())?;
        let identity = Identity { pid: own_pid(), name: site.name.clone() };
        let connection = Connection::new(Socket::new(socket)?, handle, identity, &self.alarm);
        let session = Arc::new(Session::new(self, owner, connection));
        // Listed before it starts, or its end could try to remove it before it was there.
        self.sessions.lock().insert(owner, session.clone());
        session.start().map(|()| session)
    }

    fn sessions(&self) -> Vec<Arc<Session>> {
        self.sessions.lock().values().cloned().collect()
    }
}

impl Context for Holder {
    fn heap(&self) -> &'static Heap {
        self.heap
    }

    fn observer(&self) -> &Observer {
        self.observer
    }

    fn collect(&self, done: Collected) {
        if let Some(collect) = self.collect.get() {
            collect(done);
        }
    }

    fn drop_idle_mappings(&self) {
        self.sessions().iter().for_each(|session| session.drop_idle_mappings());
        REAPER.flush();
    }

    fn forget(&self, owner: OwnerId, died: bool) {
        if died {
            let mut dead = self.dead.lock();
            dead.truncate(REMEMBERED - 1);
            dead.push_front(owner);
        }
        let session = self.sessions.lock().remove(&owner);
        drop(session);
    }
}

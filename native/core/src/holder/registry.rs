//! The borrowing side of a process: its connections to owners, made at first contact.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use once_cell::sync::OnceCell;

use super::endpoint::{self, Site};
use super::events::Observer;
use super::handle::{Handle, OwnerId};
use super::owner::{Owner, own_pid};
use super::protocol::{Identity, ToOwner};
use super::remote::Remote;
use crate::buffer::Heap;
use crate::sync::Mutex;
use crate::threads::{Alarm, COLLECTOR, REAPER, WORKERS};
use crate::{Reason, Result, timers};

/// How many dead owners are remembered. Their sockets say the same, if they can be seen.
const REMEMBERED: usize = 1024;
const RECONNECT_PAUSE: Duration = Duration::from_millis(5);

type Collect = Box<dyn Fn(Collected) + Send + Sync>;

pub(crate) struct Holder {
    pub(super) heap: &'static Heap,
    pub(super) alarm: Alarm,
    pub(super) collect: OnceCell<Collect>,
    pub(super) observer: &'static Observer,
    network: Option<u64>,
    remotes: Mutex<BTreeMap<OwnerId, Arc<Remote>>>,
    dead: Mutex<VecDeque<OwnerId>>,
    /// A second connection to one owner would be a second holder.
    connecting: Mutex<()>,
}

impl Holder {
    pub fn start(heap: &'static Heap, owner: &'static Owner) -> Result<&'static Self> {
        let holder: &'static Self = Box::leak(Box::new(Self {
            heap,
            alarm: Alarm::default(),
            collect: OnceCell::new(),
            observer: &owner.observer,
            network: owner.network,
            remotes: Mutex::default(),
            dead: Mutex::default(),
            connecting: Mutex::default(),
        }));
        holder.alarm.start(|| holder.remotes().iter().filter_map(Remote::time_out).min())?;
        Ok(holder)
    }

    pub fn on_collect(&self, collect: impl Fn(Collected) + Send + Sync + 'static) {
        let _ = self.collect.set(Box::new(collect));
    }

    /// Calls `then` with the connection to a handle's owner: at once if there is one, and
    /// otherwise on one of the library's threads.
    pub fn with_remote(
        &'static self,
        handle: Handle,
        site: Site,
        deadline: Option<Instant>,
        then: impl FnOnce(Result<Arc<Remote>>, Handle) + Send + 'static,
    ) {
        if let Some(remote) = self.known(&handle) {
            return then(Ok(remote), handle);
        }
        WORKERS.run(move || match self.connect(&handle, &site) {
            Err(error) if error.reason == Reason::WouldBlock => {
                let again = Instant::now() + RECONNECT_PAUSE;
                if deadline.is_none_or(|deadline| again < deadline) {
                    timers::at(again, move || self.with_remote(handle, site, deadline, then));
                } else {
                    let why = "the buffer's owner accepts no connections";
                    then(Err(Reason::Timeout.because(why)), handle);
                }
            }
            remote => then(remote, handle),
        });
    }

    fn connect(&'static self, handle: &Handle, site: &Site) -> Result<Arc<Remote>> {
        let owner = handle.body.owner;
        if self.dead.lock().contains(&owner) {
            return Err(endpoint::owner_down());
        }
        let _turn = self.connecting.lock();
        if let Some(remote) = self.known(handle) {
            return Ok(remote);
        }
        let same_network = self.network == Some(handle.body.network);
        let socket = endpoint::connect(owner, same_network, site.socket_dir.as_deref())?;
        // Listed before it is watched, so that its end cannot come first.
        let remote = Remote::new(
            self,
            handle,
            socket,
            Identity { pid: own_pid(), name: site.name.clone() },
        )?;
        self.remotes.lock().insert(owner, remote.clone());
        remote.start().map(|()| remote)
    }

    /// The connection to a handle's owner, if there is one.
    pub fn known(&self, handle: &Handle) -> Option<Arc<Remote>> {
        self.remotes.lock().get(&handle.body.owner).cloned()
    }

    pub fn remotes(&self) -> Vec<Arc<Remote>> {
        self.remotes.lock().values().cloned().collect()
    }

    /// Unmaps the blocks that are cached but not open, to make room for other mappings.
    pub fn drop_idle_mappings(&self) {
        self.remotes().iter().for_each(|remote| remote.drop_idle_mappings());
        REAPER.flush();
    }

    pub(super) fn forget(&self, owner: OwnerId, died: bool) {
        if died {
            let mut dead = self.dead.lock();
            dead.truncate(REMEMBERED - 1);
            dead.push_front(owner);
        }
        let remote = self.remotes.lock().remove(&owner);
        drop(remote);
    }
}

/// An owner's request to run the garbage collector. Dropping it says that this is done.
pub struct Collected {
    pub(super) remote: Arc<Remote>,
    pub(super) round: u64,
}

impl Drop for Collected {
    fn drop(&mut self) {
        let (remote, round) = (self.remote.clone(), self.round);
        // Behind the releases that the collection has queued.
        COLLECTOR.run(move || remote.send(&ToOwner::Collected { round }));
    }
}

/// A callback that waits for an owner's death. Dropping this cancels it.
pub struct OwnerWatch {
    pub(super) remote: std::sync::Weak<Remote>,
    pub(super) id: u64,
}

impl Drop for OwnerWatch {
    fn drop(&mut self) {
        if let Some(remote) = self.remote.upgrade() {
            remote.unwatch(self.id);
        }
    }
}

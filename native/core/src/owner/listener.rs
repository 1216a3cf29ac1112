//! Accepts the holders that connect to this owner.

use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{SendFlags, SocketFlags, accept_with};

use super::issuer::Owner;
use super::peer::Peer;
use crate::ipc::endpoint::{self, Site, is_own_user};
use crate::ipc::open_table::{self, OpenTable};
use crate::ipc::reactor::{Reactor, Source};
use crate::ipc::socket::Socket;
use crate::memory::host::shm::Words;
use crate::memory::host::system::spare_descriptor;
use crate::os::fork::Descriptor;
use crate::os::locks::Mutex;
use crate::wire::ToHolder;
use crate::wire::codec::encode;
use crate::{Error, Reason, Result, Wait, unique_id};

const ACCEPTING: &str = "the buffer's owner was accepting this process";

/// Makes sure that peers can find the owner at `site`.
pub(crate) fn listen(owner: &'static Owner, site: &Site, wait: Wait) -> Result<()> {
    if owner.site.read().as_ref() == Some(site) {
        return Ok(());
    }
    wait.allowed()?;
    let mut listening = owner.listening.lock();
    for dir in [None, site.socket_dir.clone()] {
        if !listening.contains(&dir) {
            Listener::start(owner, endpoint::listen(owner.id, dir.as_deref())?)?;
            listening.push(dir);
        }
    }
    owner.open_table.get_or_try_init(|| {
        let (words, file) = Words::create(open_table::WORDS)?;
        owner.lock.shared(|shared| shared.set_table(OpenTable(words)));
        Ok::<_, Error>(Arc::new(file))
    })?;
    *owner.site.write() = Some(site.clone());
    Ok(())
}

struct Listener {
    owner: &'static Owner,
    socket: Descriptor,
    /// Closed when descriptors run out, to make room for telling a peer so.
    spare: Mutex<Option<Descriptor>>,
}

impl Listener {
    fn start(owner: &'static Owner, socket: Descriptor) -> Result<()> {
        let spare = Mutex::new(socket.try_clone().ok());
        let listener = Arc::new(Self { owner, socket, spare });
        Reactor::get()?.watch(unique_id(), listener.socket.as_fd(), listener.clone())
    }

    fn accept(&self) -> Result<Descriptor, Errno> {
        Descriptor::new(|| accept_with(&self.socket, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK))
    }

    fn admit(&self, socket: &Descriptor) -> Result<()> {
        let limit = self.owner.limits.peers;
        if self.owner.peers.count() >= limit {
            return Err(Reason::Limit.because(format!(
                "the buffer's owner serves {limit} processes, which is the limit"
            )));
        }
        let copy = socket.try_clone().map_err(|_| Error::descriptors(ACCEPTING))?;
        Peer::start(self.owner, Socket::new(spare_descriptor(copy, ACCEPTING)?)?)
    }
}

impl Source for Listener {
    fn ready(self: Arc<Self>) {
        match self.accept() {
            Ok(socket) if is_own_user(&socket) => {
                self.admit(&socket).unwrap_or_else(|refusal| turn_away(&socket, refusal));
            }
            Err(Errno::MFILE | Errno::NFILE) => {
                let mut spare = self.spare.lock();
                *spare = None;
                match self.accept() {
                    Ok(socket) => turn_away(&socket, Error::descriptors(ACCEPTING)),
                    // The listener stays readable, so without a pause this would spin.
                    Err(_) => std::thread::sleep(std::time::Duration::from_millis(1)),
                }
                *spare = self.socket.try_clone().ok();
            }
            _ => {}
        }
    }
}

fn turn_away(socket: &Descriptor, error: Error) {
    let goodbye = encode(&ToHolder::Goodbye { refusal: error.into() });
    let _ = rustix::net::send(socket, &goodbye, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
}

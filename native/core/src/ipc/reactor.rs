//! One thread that watches every socket of the process.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use once_cell::sync::OnceCell;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::os::fork::{Descriptor, PerProcess};
use crate::os::locks::Mutex;
use crate::os::threads::{spawn, survive};
use crate::{Error, Result};

/// Something with a socket.
pub(crate) trait Source: Send + Sync {
    /// Called while the socket has something to read, is closed or, if asked for, has room.
    /// Must not block.
    fn ready(self: Arc<Self>);
}

pub(crate) struct Reactor {
    epoll: Descriptor,
    sources: Mutex<BTreeMap<u64, Arc<dyn Source>>>,
}

impl Reactor {
    pub fn get() -> Result<&'static Self> {
        static REACTOR: PerProcess<OnceCell<&'static Reactor>> = PerProcess::new();
        let start = || {
            let epoll = Descriptor::new(|| epoll::create(CreateFlags::CLOEXEC)).map_err(failed)?;
            let reactor: &Self = Box::leak(Box::new(Self { epoll, sources: Mutex::default() }));
            spawn("gpu_mat_sockets", || reactor.run()).map(|()| reactor)
        };
        REACTOR.get().get_or_try_init(start).copied()
    }

    /// Keeps `source` until `forget`. The token is from `unique_id`.
    pub fn watch(&self, token: u64, socket: BorrowedFd<'_>, source: Arc<dyn Source>) -> Result<()> {
        self.sources.lock().insert(token, source);
        epoll::add(&self.epoll, socket, EventData::new_u64(token), EventFlags::IN)
            .inspect_err(|_| self.forget(token, socket))
            .map_err(failed)
    }

    pub fn want_room(&self, token: u64, socket: BorrowedFd<'_>, wanted: bool) {
        let flags = if wanted { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        let _ = epoll::modify(&self.epoll, socket, EventData::new_u64(token), flags);
    }

    pub fn forget(&self, token: u64, socket: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.epoll, socket);
        let source = self.sources.lock().remove(&token);
        drop(source);
    }

    fn run(&self) {
        let mut space = [MaybeUninit::<epoll::Event>::uninit(); 64];
        loop {
            let Ok((events, _)) = epoll::wait(&self.epoll, &mut space, None) else { continue };
            for event in events {
                let source = self.sources.lock().get(&event.data.u64()).cloned();
                survive(|| source.into_iter().for_each(Source::ready));
            }
        }
    }
}

fn failed(errno: rustix::io::Errno) -> Error {
    Error::os("watching a socket", errno)
}

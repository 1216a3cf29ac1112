//! One end of a connection. Sending never blocks, and packets are received in order.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::reactor::{Reactor, Source};
use crate::memory::host::system::spare_descriptor;
use crate::os::fork::Descriptor;
use crate::os::locks::Mutex;
use crate::wire::codec::{MAX_PACKET, decode, encode};
use crate::{Result, unique_id};

/// How many packets one turn reads, so that a busy peer cannot starve the others.
pub(crate) const PACKETS_PER_TURN: usize = 64;
/// More packets than a socket can hold, so reading this many sees all that was sent before.
pub(crate) const ALL_SENT_SO_FAR: usize = 1 << 14;

/// A peer that leaves a packet waiting this long is stopped, and not worth waiting for.
pub(crate) const STALLED: Duration = Duration::from_millis(200);

type Packet = (Vec<u8>, Option<Arc<Descriptor>>);

pub(crate) struct Socket {
    pub token: u64,
    descriptor: Descriptor,
    reactor: &'static Reactor,
    /// What did not fit into the socket, and since when.
    outbox: Mutex<VecDeque<(Packet, Instant)>>,
    /// Held while reading and acting on what was read. True once the socket has ended.
    ended: Mutex<bool>,
}

/// What the reader of a socket does with what it finds.
pub(crate) trait Receiver {
    type Message: DeserializeOwned;

    /// Returns false if the message breaks the protocol, which ends the socket.
    fn receive(self: &Arc<Self>, message: Self::Message, file: Option<Descriptor>) -> bool;

    /// The other end has closed, or sent nonsense. Called once.
    fn end(self: &Arc<Self>);
}

impl Socket {
    pub fn new(descriptor: Descriptor) -> Result<Self> {
        let (outbox, ended) = (Mutex::default(), Mutex::new(false));
        Ok(Self { token: unique_id(), descriptor, reactor: Reactor::get()?, outbox, ended })
    }

    pub fn start(&self, source: Arc<dyn Source>) -> Result<()> {
        self.reactor.watch(self.token, self.descriptor.as_fd(), source)
    }

    pub fn send(&self, message: &impl Serialize) {
        self.send_with(message, None);
    }

    pub fn send_with(&self, message: &impl Serialize, file: Option<Arc<Descriptor>>) {
        let packet = (encode(message), file);
        let mut outbox = self.outbox.lock();
        if outbox.is_empty() {
            if self.transmit(&packet) {
                return;
            }
            self.reactor.want_room(self.token, self.descriptor.as_fd(), true);
        }
        outbox.push_back((packet, Instant::now()));
    }

    /// The number of packets that are not in the socket yet.
    pub fn unsent(&self) -> usize {
        self.outbox.lock().len()
    }

    /// Whether packets wait for room, and the peer has not been seen to stall.
    pub fn is_catching_up(&self) -> bool {
        self.outbox.lock().front().is_some_and(|(_, since)| since.elapsed() < STALLED)
    }

    /// Sends what fits, then reads up to `most` packets.
    pub fn serve<R: Receiver>(&self, receiver: &Arc<R>, most: usize) {
        self.flush();
        let mut ended = self.ended.lock();
        let mut bytes = [0; MAX_PACKET];
        for _ in 0..most {
            if *ended {
                return;
            }
            *ended = match self.read(&mut bytes) {
                Err(Errno::AGAIN | Errno::NOMEM | Errno::NOBUFS) => return,
                // Reported once, ahead of the packets that the dead peer left.
                Err(Errno::CONNRESET) => false,
                Err(_) => true,
                Ok((len, file)) => {
                    !decode(&bytes[..len]).is_some_and(|message| receiver.receive(message, file))
                }
            };
            if *ended {
                self.reactor.forget(self.token, self.descriptor.as_fd());
                self.outbox.lock().clear();
                receiver.end();
            }
        }
    }

    fn flush(&self) {
        for _ in 0..PACKETS_PER_TURN {
            let mut outbox = self.outbox.lock();
            if !outbox.front().is_some_and(|(packet, _)| self.transmit(packet)) {
                return;
            }
            outbox.pop_front();
            if outbox.is_empty() {
                self.reactor.want_room(self.token, self.descriptor.as_fd(), false);
            }
        }
    }

    /// False if the packet should be tried again later.
    fn transmit(&self, (bytes, file): &Packet) -> bool {
        let files = file.as_ref().map(|file| [file.as_fd()]);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if let Some(files) = &files {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        match retry_on_intr(|| {
            sendmsg(&self.descriptor, &[IoSlice::new(bytes)], &mut control, flags)
        }) {
            Err(Errno::AGAIN | Errno::NOMEM | Errno::NOBUFS) => false,
            // Too many descriptors are in flight. The peer reports the missing one as a shortage.
            Err(Errno::TOOMANYREFS) => self.transmit(&(bytes.clone(), None)),
            // Any other failure means a closed socket, which the reader will find.
            _ => true,
        }
    }

    /// The end of the stream and an oversized packet both read as empty, which never decodes.
    fn read(&self, bytes: &mut [u8]) -> Result<(usize, Option<Descriptor>), Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let read = retry_on_intr(|| {
            recvmsg(&self.descriptor, &mut [IoSliceMut::new(bytes)], &mut control, flags)
        })?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        // The last descriptors are the VM's. A missing one is reported as a shortage.
        let file = file.and_then(|file| spare_descriptor(file.into(), "receiving").ok());
        Ok((if read.flags.contains(ReturnFlags::TRUNC) { 0 } else { read.bytes }, file))
    }
}

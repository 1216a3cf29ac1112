//! Attaches other processes to a hub, and acts on what they say over the socket.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::hub::Hub;
use super::outlet::{Outlet, Way};
use super::port::{self, Port};
use super::pump;
use super::state::{Loan, State};
use crate::ipc::pipe::Pipe;
use crate::os::fork::Descriptor;
use crate::os::timers;
use crate::owner::{Attached, Connected, Service};
use crate::wire::{Format, Mode, RequestId, Role};
use crate::{Reason, Result, unique_id};

/// A killed publisher's last kernel may outlast its socket, so its buffers rest this long.
const QUARANTINE: Duration = Duration::from_millis(250);

struct Attachment {
    hub: Arc<Hub>,
    port: u64,
}

impl Service for Hub {
    fn attach(
        self: Arc<Self>,
        peer: Arc<dyn Connected>,
        link: RequestId,
        role: Role,
    ) -> Result<(Arc<dyn Attached>, Descriptor)> {
        let ((pipe, file), id, name) = (Pipe::create()?, unique_id(), port::name(&*peer));
        self.step(|state| {
            state.check_running()?;
            let subscriber = match role {
                Role::Publisher => None,
                Role::Subscriber { mode, max_held } => {
                    // A frame that waited in the pipe would no longer be the latest when it is read.
                    let on_request = mode == Mode::Latest;
                    let user = state.ring.subscribe(name, mode, max_held.get(), on_request)?;
                    state.add_outlet(user, Outlet::new(Way::Port(Some(id), Format::Message), None));
                    Some(user)
                }
                Role::Reserved(user) => match state.outlets.get_mut(&user).map(|it| &mut it.way) {
                    Some(Way::Port(port @ None, _)) => {
                        *port = Some(id);
                        Some(user)
                    }
                    _ => return Err(Reason::Unreachable.because("the subscription has ended")),
                },
            };
            let requests = BTreeMap::new();
            state
                .ports
                .insert(id, Port { peer, link, pipe, subscriber, requests, published: None });
            subscriber.into_iter().for_each(|user| state.send_unsent(user));
            Ok(())
        })?;
        Ok((Arc::new(Attachment { hub: self, port: id }), file))
    }
}

impl Attachment {
    fn subscriber(&self, state: &State) -> Option<u64> {
        state.ports.get(&self.port)?.subscriber
    }

    /// Keeps the buffers that are on loan through this port from being lent again for a while.
    fn quarantine(&self, state: &mut State) {
        let is_ours = |loan: &Loan| matches!(*loan, Loan::Remote { port, .. } if port == self.port);
        let slots = state.loans.iter().filter(|(_, loan)| is_ours(loan)).map(|(&slot, _)| slot);
        let on_gpu = slots.filter(|&slot| state.slots[slot].1.device.defers_work());
        let receipts: Vec<_> =
            on_gpu.collect::<Vec<_>>().into_iter().map(|slot| state.keep(slot)).collect();
        if !receipts.is_empty() {
            timers::at(Instant::now() + QUARANTINE, move || drop(receipts));
        }
    }
}

impl Attached for Attachment {
    fn bell(&self) {
        let is_publisher = self.hub.step(|state| {
            let Some(port) = state.ports.get_mut(&self.port) else { return false };
            port.pipe.flush();
            port.ring_if_asked();
            let is_publisher = port.subscriber.is_none();
            if is_publisher {
                state.publishers.insert(self.port);
                self.hub.advance(state);
            }
            is_publisher
        });
        if is_publisher {
            pump::wake(&self.hub);
        }
    }

    fn ask(&self) {
        self.hub.step(|state| {
            self.subscriber(state).into_iter().for_each(|user| state.ring.ask(user));
            self.hub.advance(state);
        });
    }

    fn explain(&self) -> Option<String> {
        self.hub.explain(self.hub.step(|state| self.subscriber(state))?)
    }

    fn detach(&self, died: bool) {
        self.hub.step(|state| {
            // What it has published still goes out.
            self.hub.advance(state);
            if died {
                self.quarantine(state);
            }
            let Some(port) = state.remove_port(self.port) else { return };
            if let Some(user) = port.subscriber {
                // A node's frames may wait in a mailbox after the channel's end, and so outlast the
                // link. One that leaves before it has read them all has no use for any.
                let way = state.outlets.get(&user).map(|outlet| &outlet.way);
                let is_node = matches!(way, Some(Way::Port(_, Format::Erlang)));
                let has_finished = state.ended.is_some() && !died && port.pipe.is_all_read();
                state.remove_outlet(user, !(is_node && has_finished));
            }
            self.hub.advance(state);
        });
    }
}

//! A subscriber to a channel that another process owns.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use super::frame::{Delivery, Meta, Notice, Sink};
use super::link::{Link, Shared, State};
use super::pump::{self, Pumped};
use crate::holder::Holder;
use crate::wire::{Format, FromChannel, Mode, Role, ToOwner};
use crate::{Handle, Promise, Result, Site};

/// The most frames that one turn of the pump passes on.
const PER_TURN: usize = 32;

/// The subscription ends when this is closed or dropped.
pub struct Subscriber {
    link: Link<Asked>,
    on_request: bool,
}

/// Whether a frame has been asked for, and has not come yet.
type Asked = bool;

/// The next frame, if it has come.
pub type Received = Result<Option<Delivery>>;

impl Subscriber {
    pub(crate) fn attach(
        holder: &'static Holder,
        address: Handle,
        role: Role,
        reach: (Site, Option<Instant>),
    ) -> Promise<Self> {
        let on_request = matches!(role, Role::Subscriber { mode: Mode::Latest, .. });
        Link::attach(holder, address, role, reach)
            .map(move |link| Ok(Self { link: link?, on_request }))
    }

    /// Fails in a forked child, which cannot use its parent's subscription.
    pub fn check(&self) -> Result<()> {
        self.link.get().map(drop)
    }

    /// Waits for a frame until a time, or with `None` not at all. After the last frame it gives the
    /// error that says why the channel has ended.
    pub fn receive(&self, until: Option<Instant>) -> Received {
        let link = self.link.get()?;
        link.wait(until, |state| {
            let frame = next(link, state)?;
            let was_asked = std::mem::replace(&mut state.own, frame.is_none());
            if self.on_request && frame.is_none() && !was_asked {
                link.connection.send(&ToOwner::Ask { link: link.id });
            }
            Ok(frame)
        })
    }

    /// Has the pump give every frame to `sink`, in place of calls of [`Self::receive`].
    pub fn forward_to(&self, sink: Sink) -> Result<()> {
        let link = self.link.get()?;
        let relay = Arc::new(Relay { link: link.clone(), sink, is_awake: AtomicBool::new(false) });
        let woken = relay.clone();
        // The two keep each other alive until the link is closed or has ended.
        link.lock().on_bell = Some(Box::new(move || pump::wake(&woken)));
        pump::wake(&relay);
        Ok(())
    }

    /// Who holds the frames, if that is why none comes.
    pub fn explain(&self, deadline: Option<Instant>) -> Result<Promise<Option<String>>> {
        Ok(self.link.get()?.explain(deadline))
    }

    /// Ends the subscription. A sink gets nothing once this has returned.
    pub fn close(&self) {
        self.link.close();
    }
}

fn next(link: &Shared<Asked>, state: &mut State<Asked>) -> Received {
    let Some((FromChannel::Frame { handle, seq, skipped, format }, bytes)) = link.receive(state)?
    else {
        return Ok(None);
    };
    let meta = match format {
        Format::Erlang => Meta { erlang: Some(Arc::new(bytes)), ..Meta::default() },
        Format::Message => Meta { message: Some(Arc::new(bytes)), ..Meta::default() },
    };
    Ok(Some(Delivery { handle, seq, skipped, meta }))
}

struct Relay {
    link: Arc<Shared<Asked>>,
    sink: Sink,
    is_awake: AtomicBool,
}

impl Pumped for Relay {
    fn is_awake(&self) -> &AtomicBool {
        &self.is_awake
    }

    fn poll(self: &Arc<Self>) -> bool {
        // The sink is called under the lock, so that nothing follows `close`.
        let mut state = self.link.lock();
        for count in 0..PER_TURN {
            match next(&self.link, &mut state) {
                Ok(Some(delivery)) => (self.sink)(Notice::Frame(delivery)),
                Ok(None) => return count > 0,
                Err(why) => {
                    state
                        .on_bell
                        .take()
                        .into_iter()
                        .for_each(|_| (self.sink)(Notice::Ended(why.clone())));
                    return false;
                }
            }
        }
        true
    }

    fn sleep(self: &Arc<Self>) -> bool {
        self.link.lock().sleep()
    }
}

//! Puts a channel's frames into a process's mailbox, from a channel on this node or on another.

use std::sync::Arc;

use gpu_mat_core::{
    Handle, Meta, Note, Notice, Promise, Reason, Result, Role, Sink, Site, Subscriber, WORKERS,
};
use parking_lot::Mutex;
use rustler::env::SavedTerm;
use rustler::{Binary, Encoder, Env, LocalPid, Monitor, OwnedEnv, Resource, ResourceArc, Term};

use crate::call::{Orphan, checked, deadline, eventually, promised};
use crate::handles::Place;
use crate::runtime::node;
use crate::terms::{IntoTerm, atoms};

/// A term that outlives the call that was given it.
pub struct Saved(Mutex<(OwnedEnv, SavedTerm)>);

impl Saved {
    fn new(term: Term<'_>) -> Self {
        let env = OwnedEnv::new();
        let saved = env.save(term);
        Self(Mutex::new((env, saved)))
    }

    pub fn note(term: Term<'_>) -> Note {
        Arc::new(Self::new(term))
    }

    fn copy<'a>(&self, to: Env<'a>) -> Term<'a> {
        let (env, saved) = &*self.0.lock();
        env.run(|env| saved.load(env).in_env(to))
    }
}

/// `{:term, term}`, `{:external, binary}` or `{:message, binary}`
impl IntoTerm for Meta {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        let local = self.local.as_ref().and_then(|note| note.downcast_ref::<Saved>());
        match (local, self.erlang) {
            (Some(saved), _) => (atoms::term(), saved.copy(env)),
            (_, Some(bytes)) => (atoms::external(), bytes[..].into_term(env)),
            _ => (atoms::message(), self.message.unwrap_or_default()[..].into_term(env)),
        }
        .encode(env)
    }
}

/// Sends `{:gpu_mat_frame, ref, {token, seq, skipped, meta}}` to a receiver, and `:ended` to a keeper
/// after the last frame. It is open until `mailbox_close`, the keeper's exit, or its collection.
pub struct Mailbox(Arc<Route>);

struct Route {
    receiver: LocalPid,
    reference: Saved,
    keeper: LocalPid,
    /// Locked during each send, so that nothing follows `close`.
    is_open: Mutex<bool>,
    /// The link to a channel on another node.
    link: Mutex<Option<Subscriber>>,
}

impl Route {
    fn send(&self, notice: Notice) {
        match (notice, &*self.is_open.lock()) {
            (Notice::Frame(frame), true) => {
                _ = OwnedEnv::new().send_and_clear(&self.receiver, |env| {
                    let (token, meta) =
                        (frame.handle[..].into_term(env), frame.meta.into_term(env));
                    let delivery = (token, frame.seq, frame.skipped, meta);
                    (atoms::gpu_mat_frame(), self.reference.copy(env), delivery)
                });
            }
            // A channel that has ended meanwhile would not revoke it.
            (Notice::Frame(frame), false) => {
                _ = Handle::parse(&frame.handle).map(|it| node().revoke(it, Site::default(), None));
            }
            (Notice::Ended(_), true) => {
                _ = OwnedEnv::new().send_and_clear(&self.keeper, |_| atoms::ended());
            }
            (Notice::Ended(_), false) => {}
        }
    }

    /// Waits for a frame that is being sent.
    fn close(&self) {
        let mut link = self.link.lock();
        *link = None;
        *self.is_open.lock() = false;
    }
}

impl Mailbox {
    pub fn sink(&self) -> Sink {
        let route = self.0.clone();
        Arc::new(move |notice| route.send(notice))
    }

    fn close_later(&self) {
        let route = self.0.clone();
        WORKERS.run(move || route.close());
    }
}

#[rustler::resource_impl]
impl Resource for Mailbox {
    fn down<'a>(&'a self, _env: Env<'a>, _pid: LocalPid, _monitor: Monitor) {
        self.close_later();
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        self.close_later();
    }
}

#[rustler::nif]
fn mailbox_new(receiver: LocalPid, reference: Term<'_>, keeper: LocalPid) -> Term<'_> {
    let (env, reference) = (reference.get_env(), Saved::new(reference));
    let (is_open, link) = (Mutex::new(true), Mutex::default());
    let mailbox =
        ResourceArc::new(Mailbox(Arc::new(Route { receiver, reference, keeper, is_open, link })));
    if env.monitor(&mailbox, &keeper).is_none() {
        mailbox.0.close();
    }
    mailbox.encode(env)
}

/// Links a mailbox to the place that a channel on another node has reserved for it.
#[rustler::nif]
fn mailbox_attach<'a>(
    tag: Term<'a>,
    mailbox: ResourceArc<Mailbox>,
    (address, subscriber): (Binary<'a>, u64),
    timeout_ms: Option<u64>,
    place: Place<'a>,
) -> Term<'a> {
    checked(tag.get_env(), || {
        let (address, role) = (Handle::parse(&address)?, Role::Reserved(subscriber));
        let attached = node().subscriber(address, role, place.into(), deadline(timeout_ms));
        let keep = move |subscriber: Result<Subscriber>| {
            let mut link = mailbox.0.link.lock();
            if !*mailbox.0.is_open.lock() {
                return Err(Reason::Unreachable.because("the subscription has ended"));
            }
            link.insert(subscriber?).forward_to(mailbox.sink())
        };
        Ok(promised(tag, attached.map(keep)))
    })
}

/// Nothing is sent after the answer.
#[rustler::nif]
fn mailbox_close(tag: Term<'_>, mailbox: ResourceArc<Mailbox>) -> Term<'_> {
    eventually(tag, Orphan::Run, move |wait| {
        wait.allowed().map(|()| mailbox.0.close()).map(Promise::ready)
    })
}

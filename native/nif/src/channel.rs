//! A channel on its own node: starting and ending it, loans, and its list of subscribers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use gpu_mat_core::{
    Error, Forms, Handle, Hub, Loaned, Meta, Mode, Reason, Receipt, Reference, Result, Site,
    Subscribe, Tag, WORKERS, Wait,
};
use parking_lot::{Mutex, RwLock};
use rustler::{
    Binary, Encoder, Env, LocalPid, Monitor, NifMap, OwnedEnv, Resource, ResourceArc, Term,
};

use crate::call::{Caller, checked, later, later_from, now, promised, soon, tell};
use crate::handles::{Place, Token};
use crate::resource::{self, Loan, MatResource};
use crate::runtime::node;
use crate::streams;
use crate::subscription::{Mailbox, Saved};
use crate::terms::{self, IntoTerm, Plain, argument, atoms};

/// A longer encoded `meta` is copied by a worker.
const SHORT_META: usize = 1 << 16;

/// The running channels by their process, so that `loan` and `publish` need no message to it.
static CHANNELS: RwLock<BTreeMap<LocalPid, ResourceArc<Channel>>> = RwLock::new(BTreeMap::new());

struct Channel {
    hub: Arc<Hub>,
    /// The layout of a whole buffer.
    layout: gpu_mat_core::Layout,
}

#[rustler::resource_impl]
impl Resource for Channel {
    fn down<'a>(&'a self, _env: Env<'a>, pid: LocalPid, _monitor: Monitor) {
        let channel = CHANNELS.write().remove(&pid);
        WORKERS.run(move || channel.iter().for_each(|it| drop(it.hub.close(&crashed()))));
    }
}

fn crashed() -> Error {
    Reason::OwnerDown.because("the channel crashed")
}

fn find(pid: LocalPid) -> Result<ResourceArc<Channel>> {
    let channel = CHANNELS.read().get(&pid).cloned();
    channel.ok_or_else(|| Reason::Closed.because("the channel is not running"))
}

/// The channel runs until `channel_close`, or the caller's exit. The caller is sent
/// `{:starving, text}` when a loan has waited long.
#[rustler::nif]
fn channel_start<'a>(env: Env<'a>, tag: Term<'a>, ring_and_address: Term<'a>) -> Term<'a> {
    let pid = env.pid();
    later_from(tag, ring_and_address, move |term| {
        let (ring, address): (Vec<Term>, Binary) = argument(term, "a ring and its address")?;
        let ring = ring.into_iter().map(resource::mat).collect::<Result<Vec<_>>>()?;
        let address = Handle::parse(&address)?;
        let layout = ring.first().map_or(address.layout(), |mat| &mat.layout).clone();
        let starving = move |text| tell(pid, Plain((atoms::starving(), text)));
        let hub = node().start_channel(ring, &address, starving)?;
        let channel = ResourceArc::new(Channel { hub, layout });
        CHANNELS.write().insert(pid, channel.clone());
        if channel.monitor(None, &pid).is_none() {
            CHANNELS.write().remove(&pid);
            drop(channel.hub.close(&crashed()));
        }
        Ok(Plain(channel))
    })
}

/// Sends the frames that wait, and ends a channel unless it has ended. It answers after the last
/// frame for a mailbox on this node.
#[rustler::nif]
fn channel_close(tag: Term<'_>, channel: ResourceArc<Channel>, has_crashed: bool) -> Term<'_> {
    let stopped = || Reason::Closed.because("the channel has stopped");
    let (why, (caller, pending)) =
        (if has_crashed { crashed() } else { stopped() }, Caller::new(tag));
    WORKERS.run(move || channel.hub.close(&why).then(|result| caller.reply(result)));
    pending
}

/// Takes a borrower out of the line when it exits.
struct Waiting(Arc<Hub>, u64);

#[rustler::resource_impl]
impl Resource for Waiting {
    fn down<'a>(&'a self, _env: Env<'a>, _pid: LocalPid, _monitor: Monitor) {
        self.0.cancel(self.1);
    }
}

/// Gives `{made, layout}`. The loan is released when the caller exits.
#[rustler::nif]
fn loan<'a>(env: Env<'a>, tag: Term<'a>, pid: LocalPid, timeout_ms: Option<u64>) -> Term<'a> {
    checked(env, || {
        let (channel, loan) = (find(pid)?, Loan { channel: pid, borrower: env.pid() });
        let name = Arc::new(move || {
            OwnedEnv::new().run(|env| format!("the process #PID{:?}", loan.borrower.encode(env)))
        });
        // The callback keeps the monitor's resource for as long as the borrower waits.
        let mut waiting = None;
        let done = || {
            let (caller, layout) = (Caller::new(tag).0, channel.layout.clone());
            let kept = waiting.insert(Arc::new(Mutex::new(None))).clone();
            move |lent: Result<Reference>| {
                caller.reply(lent.and_then(|it| Ok((watched(None, it, loan)?, layout))));
                drop(kept);
            }
        };
        match channel.hub.loan(name, timeout_ms.map(Duration::from_millis), done)? {
            Loaned::Now(lent) => {
                Ok(now(env, || Ok((watched(Some(env), lent, loan)?, &channel.layout))))
            }
            Loaned::Later(place) => {
                let monitored = ResourceArc::new(Waiting(channel.hub.clone(), place));
                env.monitor(&monitored, &loan.borrower);
                waiting.into_iter().for_each(|kept| *kept.lock() = Some(monitored.clone()));
                Ok(atoms::pending().encode(env))
            }
        }
    })
}

fn watched(env: Option<Env<'_>>, lent: Reference, loan: Loan) -> Result<ResourceArc<MatResource>> {
    let frame = MatResource::new(lent, Some(loan));
    if frame.monitor(env, &loan.borrower).is_none() {
        frame.reference.release(Wait::No)?;
    }
    Ok(frame)
}

/// A loan that has ended, and can be published. If the publisher dies first, this is garbage
/// collected, and the receipt comes back that way.
struct Sealed {
    channel: ResourceArc<Channel>,
    layout: gpu_mat_core::Layout,
    receipt: Mutex<Option<Receipt>>,
}

#[rustler::resource_impl]
impl Resource for Sealed {}

/// `{erlang, message}`: whether a subscriber reads `meta` in each of these forms.
impl IntoTerm for Forms {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        (self.erlang, self.message).encode(env)
    }
}

/// Gives `{sealed, forms}`. After an error the loan is as it was.
#[rustler::nif]
fn end_loan<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    (frame, layout): (Term<'a>, Term<'a>),
    pid: LocalPid,
    stream: Term<'a>,
) -> Term<'a> {
    checked(env, || {
        let (channel, frame, layout) =
            (find(pid)?, resource::resource(frame)?, terms::layout(layout)?);
        gpu_mat_core::Mat { reference: frame.reference.clone(), layout: layout.clone() }.check()?;
        let stream = streams::decode(stream)?;
        if frame.loan.is_none_or(|loan| loan.channel != pid) {
            return Err(Reason::ForeignFrame
                .because("only a frame that this channel has loaned can be published on it"));
        }
        Ok(soon(tag, move |wait| {
            let receipt =
                Mutex::new(Some(node().end_loan(&frame.reference, stream.as_ref(), wait)?));
            frame.unpin_all();
            let sealed = Sealed { channel: channel.clone(), layout: layout.clone(), receipt };
            Ok((Plain(ResourceArc::new(sealed)), channel.hub.forms()))
        }))
    })
}

/// Takes `{term, external_or_nil, message_or_nil}`, and gives the number of subscribers. Gives nil,
/// and does nothing, if one that has just come reads a form that is nil.
#[rustler::nif]
fn publish<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    sealed: ResourceArc<Sealed>,
    meta: Term<'a>,
) -> Term<'a> {
    type Encoded<'a> = (Term<'a>, Option<Binary<'a>>, Option<Binary<'a>>);
    let job = move |meta: Term<'_>| {
        let (term, erlang, message): Encoded = argument(meta, "a meta and its encodings")?;
        let (hub, owned) = (&sealed.channel.hub, |it: Binary<'_>| Arc::new(it.to_vec()));
        let local = hub.forms().local.then(|| Saved::note(term));
        let meta = Meta { local, erlang: erlang.map(owned), message: message.map(owned) };
        let count = hub.publish(&mut sealed.receipt.lock(), sealed.layout.clone(), meta)?;
        Ok(count.map(Plain))
    };
    let is_long = |it: Option<Binary<'_>>| it.is_some_and(|it| it.len() > SHORT_META);
    match meta.decode::<Encoded>() {
        Ok((_, erlang, message)) if is_long(erlang) || is_long(message) => {
            later_from(tag, meta, job)
        }
        _ => now(env, || job(meta)),
    }
}

#[derive(NifMap)]
struct Joining {
    name: String,
    is_latest: bool,
    max_held: u32,
    watch: Tag,
}

/// Adds a subscriber, and gives its number. Without a mailbox, another node will attach to it.
#[rustler::nif]
fn channel_subscribe<'a>(
    tag: Term<'a>,
    channel: ResourceArc<Channel>,
    joining: Joining,
    mailbox: Option<ResourceArc<Mailbox>>,
    place: Place<'a>,
) -> Term<'a> {
    let Joining { name, is_latest, max_held, watch } = joining;
    let (site, sink) = (Site::from(place), mailbox.map(|it| it.sink()));
    let mode = if is_latest { Mode::Latest } else { Mode::Every };
    soon(tag, move |wait| {
        let wanted =
            Subscribe { name: name.clone(), mode, max_held, tag: watch, sink: sink.clone() };
        channel.hub.subscribe(wanted, &site, wait).map(Plain)
    })
}

/// Answers after the subscriber's last frame, once those that it has not opened are revoked.
#[rustler::nif]
fn channel_unsubscribe(tag: Term<'_>, channel: ResourceArc<Channel>, subscriber: u64) -> Term<'_> {
    promised(tag, channel.hub.unsubscribe(subscriber))
}

#[rustler::nif]
fn channel_info(env: Env<'_>, channel: ResourceArc<Channel>) -> Term<'_> {
    let info = channel.hub.info();
    let fields = [
        ("capacity", info.capacity.encode(env)),
        ("free", info.free.encode(env)),
        ("subscribers", info.subscribers.encode(env)),
        ("seq", info.seq.encode(env)),
    ];
    now(env, || Ok(Plain(terms::map(env, &fields))))
}

/// Who holds the frames, or nil if that is not why the subscriber gets none.
#[rustler::nif]
fn channel_explain(tag: Term<'_>, channel: ResourceArc<Channel>, subscriber: u64) -> Term<'_> {
    later(tag, move || Ok(channel.hub.explain(subscriber).map(Plain)))
}

/// A handle to an empty view of one of the buffers, or nil if all are on loan.
#[rustler::nif]
fn channel_probe(env: Env<'_>, channel: ResourceArc<Channel>, ttl_ms: u64) -> Term<'_> {
    now(env, || Ok(channel.hub.share_readable(ttl_ms)?.map(Token)))
}

#[rustler::nif(name = "alive?")]
fn is_alive(env: Env<'_>, pid: LocalPid) -> bool {
    env.is_process_alive(pid)
}

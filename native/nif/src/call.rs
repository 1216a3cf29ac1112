//! Runs a call on the scheduler or on a worker thread, and gets its result to the caller.
//!
//! A function returns `{:ok, value}` or `{:error, {reason, message, cuda_code}}`. One that takes
//! a tag may return `:pending` instead, and later sends its caller `{tag, result}`.
//! After a shortage that `relieve` may end, the reason is `{reason, :out_of_memory | :descriptors}`.

use std::time::{Duration, Instant};

use gpu_mat_core::{Error, Promise, Reason, Result, WORKERS, Wait, are_cores_busy};
use rustler::env::SavedTerm;
use rustler::types::atom;
use rustler::{Atom, Binary, Encoder, Env, LocalPid, OwnedEnv, Term};

use crate::terms::{IntoTerm, argument, atoms};

/// Counts a call as a hundredth of a time slice, since it may make a system call.
pub fn charge(env: Env<'_>) {
    rustler::schedule::consume_timeslice(env, 1);
}

/// Whether the workers have at most one job, and a core is free. Callers poll this, so it also
/// yields the CPU to them.
#[rustler::nif]
fn quiet(env: Env<'_>) -> bool {
    charge(env);
    std::thread::yield_now();
    WORKERS.poll_load() <= 1 && !are_cores_busy()
}

/// Answers on the scheduler.
pub fn now<'a, T: IntoTerm>(env: Env<'a>, job: impl FnOnce() -> Result<T>) -> Term<'a> {
    charge(env);
    encode(env, job())
}

/// Answers on the scheduler if the job can be done without waiting, and from a worker if not.
pub fn soon<'a, T: IntoTerm>(
    tag: Term<'a>,
    job: impl Fn(Wait) -> Result<T> + Send + 'static,
) -> Term<'a> {
    match job(Wait::No) {
        Err(error) if error.reason == Reason::WouldBlock => later(tag, move || job(Wait::Yes)),
        result => now(tag.get_env(), || result),
    }
}

/// Answers from a worker. The job is dropped if its caller has exited by then.
pub fn later<'a, T: IntoTerm>(
    tag: Term<'a>,
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> Term<'a> {
    checked(tag.get_env(), || {
        WORKERS.check_room()?;
        let (caller, pending) = Caller::new(tag);
        WORKERS.run(move || {
            if !caller.is_gone() {
                caller.reply(job());
            }
        });
        Ok(pending)
    })
}

/// Answers when a promise resolves.
pub fn promised<'a, T: IntoTerm + Send + 'static>(tag: Term<'a>, promise: Promise<T>) -> Term<'a> {
    match promise.now() {
        Ok(result) => now(tag.get_env(), || result),
        Err(promise) => {
            let (caller, pending) = Caller::new(tag);
            promise.then(|result| caller.reply(result));
            pending
        }
    }
}

/// What becomes of a job whose caller exits before a worker gets to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Orphan {
    Drop,
    /// For clean-up, which others may be waiting for.
    Run,
}

/// Like `soon`, for a job that may go on to wait for another process.
pub fn eventually<'a, T: IntoTerm + Send + 'static>(
    tag: Term<'a>,
    orphan: Orphan,
    job: impl Fn(Wait) -> Result<Promise<T>> + Send + 'static,
) -> Term<'a> {
    match job(Wait::No) {
        Ok(promise) => promised(tag, promise),
        Err(error) if error.reason == Reason::WouldBlock => {
            if let (Orphan::Drop, Err(full)) = (orphan, WORKERS.check_room()) {
                return now::<()>(tag.get_env(), || Err(full));
            }
            let (caller, pending) = Caller::new(tag);
            WORKERS.run(move || {
                if orphan == Orphan::Run || !caller.is_gone() {
                    match job(Wait::Yes).map_or_else(|error| Ok(Err(error)), Promise::now) {
                        Ok(result) => caller.reply(result),
                        Err(promise) => promise.then(|result| caller.reply(result)),
                    }
                }
            });
            pending
        }
        Err(error) => now::<()>(tag.get_env(), || Err(error)),
    }
}

/// The time `timeout_ms` from now; `None` stands for never.
pub fn deadline(timeout_ms: Option<u64>) -> Option<Instant> {
    Instant::now().checked_add(Duration::from_millis(timeout_ms?))
}

/// Answers from a worker, which is lent a binary without copying it.
pub fn later_with<'a, T: IntoTerm>(
    tag: Term<'a>,
    binary: Term<'a>,
    job: impl FnOnce(&[u8]) -> Result<T> + Send + 'static,
) -> Term<'a> {
    later_from(tag, binary, |binary| job(&argument::<Binary>(binary, "a binary")?))
}

/// Answers from a worker, which decodes a term that may be too long to decode here.
pub fn later_from<'a, T: IntoTerm>(
    tag: Term<'a>,
    term: Term<'a>,
    job: impl FnOnce(Term<'_>) -> Result<T> + Send + 'static,
) -> Term<'a> {
    let env = OwnedEnv::new();
    let saved = env.save(term);
    later(tag, move || env.run(|env| job(saved.load(env))))
}

/// Answers at once if the arguments did not decode.
pub fn checked<'a>(env: Env<'a>, body: impl FnOnce() -> Result<Term<'a>>) -> Term<'a> {
    body().unwrap_or_else(|error| encode::<()>(env, Err(error)))
}

/// Sends a message from any thread. Rustler cannot do that on a scheduler.
pub fn tell(pid: LocalPid, message: impl IntoTerm + Send + 'static) {
    let send = move || _ = OwnedEnv::new().send_and_clear(&pid, |env| message.into_term(env));
    if rustler::thread::is_scheduler_thread() { WORKERS.run(send) } else { send() }
}

/// A process that waits for a result. It gets exactly one: if this is dropped without a reply, as
/// a panic does, the process is sent an error.
pub struct Caller(Option<Address>);

struct Address {
    env: OwnedEnv,
    pid: LocalPid,
    tag: SavedTerm,
}

impl Caller {
    /// Also gives what the function returns meanwhile.
    pub fn new(tag: Term<'_>) -> (Self, Term<'_>) {
        let (env, caller) = (OwnedEnv::new(), tag.get_env());
        charge(caller);
        let address = Address { pid: caller.pid(), tag: env.save(tag), env };
        (Self(Some(address)), atoms::pending().encode(caller))
    }

    /// Whether the process has exited, so that nobody would get the result. Works on any thread.
    pub fn is_gone(&self) -> bool {
        self.0.as_ref().is_none_or(|it| !it.env.run(|env| env.is_process_alive(it.pid)))
    }

    /// If the caller has died, a mat in the result is simply collected.
    pub fn reply<T: IntoTerm>(mut self, result: Result<T>) {
        if let Some(address) = self.0.take() {
            address.send(result);
        }
    }
}

impl Address {
    /// Must not run on a scheduler, where Rustler cannot send from an `OwnedEnv`.
    fn send<T: IntoTerm>(mut self, result: Result<T>) {
        let _ = self.env.send_and_clear(&self.pid, |env| (self.tag.load(env), encode(env, result)));
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        if let Some(address) = self.0.take() {
            WORKERS.run(move || address.send::<()>(Err(Error::panicked())));
        }
    }
}

impl<T: IntoTerm> IntoTerm for Result<T> {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        encode(env, self)
    }
}

fn encode<T: IntoTerm>(env: Env<'_>, result: Result<T>) -> Term<'_> {
    match result {
        Ok(value) => (atom::ok(), value.into_term(env)).encode(env),
        Err(error) => {
            let atom = |reason: Reason| Atom::from_str(env, reason.name()).expect("a short name");
            let reason = match error.reason {
                lacking if lacking.is_shortage() => {
                    (atom(lacking.public()), atom(lacking)).encode(env)
                }
                reason => atom(reason.public()).encode(env),
            };
            (atom::error(), (reason, &*error.message, error.cuda_code)).encode(env)
        }
    }
}

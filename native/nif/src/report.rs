//! Devices, counters and listings, and the calls that give memory back.

use std::collections::BTreeSet;
use std::time::Duration;

use gpu_mat_core::{BufferInfo, DeviceInfo, Shortage, Stats};
use parking_lot::Mutex;
use rustler::{Binary, Encoder, Env, NifMap, OwnedEnv, Term};

use crate::call::{Orphan, checked, deadline, eventually, later, promised};
use crate::resource::{self, Maker};
use crate::runtime::node;
use crate::terms::{IntoTerm, Plain, map};

const REMEMBERED_KEYS: usize = 1 << 16;

/// `{cuda_version, [{name, bytes}]}`
#[rustler::nif]
fn driver(tag: Term<'_>) -> Term<'_> {
    later(tag, || gpu_mat_core::driver_info().map(Plain))
}

/// `[{name, value}]`: the variables by which the driver has numbered the GPUs, once it has started.
#[rustler::nif]
fn gpu_numbering(tag: Term<'_>) -> Term<'_> {
    let read = |name| (name, std::env::var(name).ok());
    later(tag, move || {
        gpu_mat_core::gpu_count()?;
        Ok(Plain(Vec::from(["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"].map(read))))
    })
}

#[rustler::nif]
fn devices(tag: Term<'_>) -> Term<'_> {
    later(tag, gpu_mat_core::devices)
}

#[rustler::nif]
fn stats(tag: Term<'_>) -> Term<'_> {
    later(tag, || Ok(node().stats()))
}

#[rustler::nif]
fn buffers(tag: Term<'_>) -> Term<'_> {
    later(tag, || Ok(node().buffers()))
}

#[rustler::nif]
fn buffer_of<'a>(env: Env<'a>, tag: Term<'a>, reference: Term<'a>) -> Term<'a> {
    checked(env, || {
        resource::reference(reference).map(|it| later(tag, move || node().buffer_of(&it)))
    })
}

#[rustler::nif]
fn trim(tag: Term<'_>) -> Term<'_> {
    eventually(tag, Orphan::Drop, |wait| wait.allowed().map(|()| node().trim()))
}

#[rustler::nif]
fn drain<'a>(env: Env<'a>, tag: Term<'a>, leases: bool, timeout_ms: Option<u64>) -> Term<'a> {
    let caller = env.pid();
    let is_alive = move || OwnedEnv::new().run(|env| env.is_process_alive(caller));
    promised(tag, node().drain(leases, deadline(timeout_ms), is_alive))
}

/// How far a call that ran out of memory has got with its retries.
#[derive(NifMap)]
struct Retrying {
    of_descriptors: bool,
    round: u32,
    elapsed_ms: u64,
}

/// Whether the call should be tried again.
#[rustler::nif]
fn relieve(tag: Term<'_>, retrying: Retrying, timeout_ms: Option<u64>) -> Term<'_> {
    let Retrying { of_descriptors, round, elapsed_ms } = retrying;
    let elapsed = Duration::from_millis(elapsed_ms);
    let shortage = Shortage { of_descriptors, round, elapsed, deadline: deadline(timeout_ms) };
    eventually(tag, Orphan::Drop, move |wait| {
        wait.allowed().map(|()| node().relieve(shortage).map(|again| again.map(Plain)))
    })
}

/// True the first time that it is given these bytes.
#[rustler::nif(name = "first_time?")]
fn is_first_time(key: Binary<'_>) -> bool {
    static SEEN: Mutex<BTreeSet<Vec<u8>>> = Mutex::new(BTreeSet::new());
    let mut seen = SEEN.lock();
    if seen.len() >= REMEMBERED_KEYS {
        seen.pop_first();
    }
    seen.insert(key.to_vec())
}

impl IntoTerm for DeviceInfo {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        map(
            env,
            &[
                ("device", self.device.into_term(env)),
                ("name", self.name.encode(env)),
                ("uuid", self.uuid.as_ref().map(|uuid| &uuid[..]).into_term(env)),
                ("total_bytes", self.total_bytes.encode(env)),
                ("free_bytes", self.free_bytes.encode(env)),
            ],
        )
    }
}

impl IntoTerm for Stats {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        map(env, &self.named().map(|(name, count)| (name, count.encode(env))))
    }
}

impl IntoTerm for BufferInfo {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        let made_by = self.note.as_ref().and_then(Maker::of);
        let pins: Vec<_> = self.pins.iter().filter_map(Maker::of).map(|pin| pin.pid).collect();
        let holders = self.holders.into_iter().map(|(who, access, count)| {
            let (name, os_pid) = (("node", who.name.encode(env)), ("os_pid", who.pid.encode(env)));
            map(
                env,
                &[name, os_pid, ("access", access.into_term(env)), ("leases", count.encode(env))],
            )
        });
        map(
            env,
            &[
                ("bytes", self.bytes.encode(env)),
                ("device", self.device.into_term(env)),
                ("memory", self.memory.into_term(env)),
                ("label", made_by.and_then(|maker| maker.label.as_deref()).into_term(env)),
                ("allocated_by", made_by.map(|maker| maker.pid).encode(env)),
                ("references", self.references.encode(env)),
                ("pins", pins.encode(env)),
                ("handles", self.handles.encode(env)),
                ("holders", holders.collect::<Vec<_>>().encode(env)),
            ],
        )
    }
}

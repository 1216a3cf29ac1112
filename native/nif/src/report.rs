//! Devices, counters and listings, and the calls that give memory back.

use gpu_mat_core::{BufferInfo, DeviceInfo, Stats};
use rustler::{Encoder, Env, Term};

use crate::call::{checked, later};
use crate::node;
use crate::resource::{self, Maker};
use crate::terms::{IntoTerm, Plain, map};

/// `{cuda_version, [{name, bytes}]}`
#[rustler::nif]
fn driver(tag: Term<'_>) -> Term<'_> {
    later(tag, || gpu_mat_core::driver_info().map(Plain))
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
    later(tag, || {
        node().trim();
        Ok(())
    })
}

#[rustler::nif]
fn collect_holders(tag: Term<'_>) -> Term<'_> {
    later(tag, || {
        node().collect_holders();
        Ok(())
    })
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

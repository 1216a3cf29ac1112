//! Messages that no call waits for: requests to collect garbage, the core's events, and the
//! notice that a mat's owner has died.

use gpu_mat_core::{Collected, Event, OwnerWatch};
use parking_lot::Mutex;
use rustler::types::atom::ok;
use rustler::{Atom, Encoder, Env, LocalPid, Monitor, OwnedEnv, Resource, ResourceArc, Term};

use crate::call::{now, tell};
use crate::resource;
use crate::resource::Maker;
use crate::runtime::node;
use crate::terms::{IntoTerm, Plain, atoms};

static COLLECTOR: Mutex<Option<LocalPid>> = Mutex::new(None);
static RELAY: Mutex<Option<LocalPid>> = Mutex::new(None);

struct Request(Mutex<Option<Collected>>);

#[rustler::resource_impl]
impl Resource for Request {}

/// Sends `{:collect, request}`. With nobody to take it, the request is dropped, which answers it.
pub fn ask_to_collect(collected: Collected) {
    if let Some(pid) = *COLLECTOR.lock() {
        let request = ResourceArc::new(Request(Mutex::new(Some(collected))));
        tell(pid, Plain((atoms::collect(), request)));
    }
}

pub fn relay(event: Event) {
    if let Some(pid) = *RELAY.lock() {
        tell(pid, event);
    }
}

/// `{:expired, bytes, device, label}`, `{:holder_down, name, os_pid, leases}` or `{:owner_down, name}`
impl IntoTerm for Event {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        match self {
            Self::Expired { bytes, device, note } => {
                let label = note.as_ref().and_then(Maker::of).and_then(|it| it.label.as_deref());
                (atoms::expired(), bytes, device.into_term(env), label.into_term(env)).encode(env)
            }
            Self::HolderDown { holder, leases } => {
                (atoms::holder_down(), holder.name, holder.pid, leases).encode(env)
            }
            Self::OwnerDown { name } => (atoms::owner_down(), name).encode(env),
        }
    }
}

#[rustler::nif]
fn become_relay(env: Env<'_>) -> Atom {
    *RELAY.lock() = Some(env.pid());
    ok()
}

#[rustler::nif]
fn become_collector(env: Env<'_>) -> Atom {
    *COLLECTOR.lock() = Some(env.pid());
    ok()
}

#[rustler::nif]
fn collected(request: ResourceArc<Request>) -> Atom {
    request.0.lock().take();
    ok()
}

/// Serves as the reference that `GpuMat.monitor/1` returns. The core's callback keeps it alive.
#[derive(Default)]
struct OwnerMonitor(Mutex<Option<OwnerWatch>>);

#[rustler::resource_impl]
impl Resource for OwnerMonitor {
    fn down<'a>(&'a self, _env: Env<'a>, _pid: LocalPid, _monitor: Monitor) {
        self.cancel();
    }
}

impl OwnerMonitor {
    fn cancel(&self) {
        let watch = self.0.lock().take();
        drop(watch);
    }
}

#[rustler::nif]
fn monitor<'a>(env: Env<'a>, reference: Term<'a>) -> Term<'a> {
    now(env, || {
        let (monitor, pid) = (ResourceArc::new(OwnerMonitor::default()), env.pid());
        let (mut watch, firing) = (monitor.0.lock(), monitor.clone());
        *watch = node().watch_owner(&resource::reference(reference)?, move || {
            // Sent under the lock, so that nothing arrives after `demonitor` has returned.
            if let Some(_active) = &*firing.0.lock() {
                let message = (atoms::gpu_mat_owner_down(), firing.clone());
                let _ = OwnedEnv::new().send_and_clear(&pid, |_| message);
            }
        })?;
        drop(watch);
        env.monitor(&monitor, &pid);
        Ok(Plain(monitor))
    })
}

#[rustler::nif]
fn demonitor(monitor: Term<'_>) -> Atom {
    if let Ok(monitor) = monitor.decode::<ResourceArc<OwnerMonitor>>() {
        monitor.cancel();
    }
    ok()
}

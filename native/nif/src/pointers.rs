//! Functions that exchange bare pointers with other libraries, and pin a mat while one is in use.

use std::any::Any;

use gpu_mat_core::{Borrow, Foreign, Reason};
use parking_lot::Mutex;
use rustler::{Atom, Binary, Env, LocalPid, NifMap, OwnedBinary, OwnedEnv, Term};

use crate::call::{checked, later, now, soon};
use crate::resource::{self, MatResource};
use crate::runtime::node;
use crate::streams;
use crate::terms::{self, Plain, argument, atoms};

#[rustler::nif]
fn address<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    mat: Term<'a>,
    strided: bool,
    stream: Term<'a>,
) -> Term<'a> {
    checked(env, || {
        let (mat, stream) = (resource::mat(mat)?, streams::decode(stream)?);
        Ok(soon(tag, move |wait| node().address(&mat, strided, stream.as_ref(), wait).map(Plain)))
    })
}

#[rustler::nif]
fn ipc_handle<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    mat: Term<'a>,
    strided: bool,
    stream: Term<'a>,
) -> Term<'a> {
    checked(env, || {
        let (mat, stream) = (resource::mat(mat)?, streams::decode(stream)?);
        Ok(later(tag, move || {
            Ok(OwnedBinary::from_slice(&node().ipc_handle(&mat, strided, stream.as_ref())?))
        }))
    })
}

#[rustler::nif]
fn pin<'a>(env: Env<'a>, reference: Term<'a>, pid: LocalPid, stand_in: Term<'a>) -> Term<'a> {
    now(env, || {
        let stand_in = terms::present(stand_in).map(resource::reference).transpose()?;
        MatResource::pin(&resource::resource(reference)?, env, pid, stand_in)
    })
}

#[rustler::nif]
fn unpin<'a>(env: Env<'a>, reference: Term<'a>, pid: LocalPid) -> Atom {
    if let Ok(resource) = resource::resource(reference) {
        MatResource::unpin(&resource, env, pid);
    }
    rustler::types::atom::ok()
}

#[rustler::nif]
fn duplicate<'a>(env: Env<'a>, mat: Term<'a>) -> Term<'a> {
    now(env, || node().duplicate(&resource::mat(mat)?))
}

#[rustler::nif]
fn locate(tag: Term<'_>, address: u64) -> Term<'_> {
    later(tag, move || gpu_mat_core::locate(address, 0))
}

#[derive(NifMap)]
struct Borrowing<'a> {
    device: Term<'a>,
    access: Atom,
    /// A list, which is empty if there is nothing to keep.
    keep_alive: Term<'a>,
    notify: Option<LocalPid>,
}

/// `pointer` is an address, 64 bytes or `{:named, name}`.
#[rustler::nif]
fn borrow<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    pointer: Term<'a>,
    layout: Term<'a>,
    how: Borrowing<'a>,
    stream: Term<'a>,
) -> Term<'a> {
    let Borrowing { device, access, keep_alive, notify } = how;
    checked(env, || {
        let pointer = if let Ok((_, name)) = pointer.decode::<(Atom, Binary)>() {
            Foreign::Named(name.to_vec())
        } else if let Ok(bytes) = pointer.decode::<Binary>() {
            let bytes = bytes[..].try_into();
            Foreign::Ipc(bytes.map_err(|_| Reason::Argument.because("expected 64 bytes"))?)
        } else {
            Foreign::Address(argument(pointer, "an address")?)
        };
        let device = terms::present(device).map(terms::device).transpose()?;
        let access = terms::present(access.to_term(env)).map(|_| terms::access(access));
        let borrow = Borrow {
            pointer,
            layout: terms::layout(layout)?,
            device,
            access,
            stream: streams::decode(stream)?,
        };
        let held = (notify.is_some() || !keep_alive.is_empty_list()).then(|| {
            let held = OwnedEnv::new();
            held.save(keep_alive);
            Mutex::new(held)
        });
        Ok(later(tag, move || {
            let keep_alive = |address| {
                held.map(|held| {
                    Box::new(KeepAlive { held, notify, address }) as Box<dyn Any + Send + Sync>
                })
            };
            // SAFETY: `GpuMat.from_pointer/4` asks its caller for memory that is meant for the mat
            // and stays valid while the mat is in use.
            unsafe { node().borrow(&borrow, keep_alive) }
        }))
    })
}

/// The core drops this on one of its own threads.
struct KeepAlive {
    held: Mutex<OwnedEnv>,
    notify: Option<LocalPid>,
    address: u64,
}

impl Drop for KeepAlive {
    fn drop(&mut self) {
        self.held.get_mut().clear();
        if let Some(pid) = &self.notify {
            let _ = self
                .held
                .get_mut()
                .send_and_clear(pid, |_| (atoms::gpu_mat_released(), self.address));
        }
    }
}

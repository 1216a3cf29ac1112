//! Functions that allocate buffers, copy bytes into and out of them, and release them.

use std::mem::MaybeUninit;

use gpu_mat_core::{Allocation, Reason, Result, Wait, check_host_room};
use rustler::{Atom, Binary, Env, NifTuple, OwnedBinary, Term};

use crate::call::{Orphan, checked, deadline, eventually, later_with, now, soon};
use crate::resource::{self, Maker};
use crate::runtime::node;
use crate::terms::{self, Plain};
use crate::{brief, streams};

#[derive(NifTuple)]
struct Wanted<'a> {
    layout: Term<'a>,
    bytes: Term<'a>,
    device: Term<'a>,
    memory: Atom,
    access: Atom,
    zero: bool,
    label: Option<Binary<'a>>,
}

impl Wanted<'_> {
    fn decode(self, env: Env<'_>) -> Result<Allocation> {
        Ok(Allocation {
            layout: terms::layout(self.layout)?,
            bytes: terms::size(self.bytes)?,
            device: terms::device(self.device)?,
            memory: terms::memory(self.memory),
            access: terms::access(self.access),
            zero: self.zero,
            note: Some(Maker::note(env.pid(), self.label.map(|label| label.to_vec()))),
        })
    }
}

#[rustler::nif]
fn set_memory_limit(limit: Option<u64>) -> Atom {
    node().set_memory_limit(limit);
    rustler::types::atom::ok()
}

#[rustler::nif]
fn allocate<'a>(env: Env<'a>, tag: Term<'a>, wanted: Wanted<'a>, stream: Term<'a>) -> Term<'a> {
    checked(env, || {
        let (wanted, stream) = (wanted.decode(env)?, streams::decode(stream)?);
        Ok(soon(tag, move |wait| Ok(node().allocate(&wanted, stream.as_ref(), wait)?.reference)))
    })
}

#[rustler::nif]
fn upload<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    wanted: Wanted<'a>,
    data: Term<'a>,
    stream: Term<'a>,
) -> Term<'a> {
    checked(env, || {
        let (wanted, stream) = (wanted.decode(env)?, streams::decode(stream)?);
        let is_brief = brief::to_make(&wanted);
        Ok(brief::or_later_with((tag, data), is_brief, move |bytes| {
            let mat = node().allocate(&wanted, stream.as_ref(), Wait::Yes)?;
            node().write(&mat, bytes, stream.as_ref()).map(|()| mat.reference)
        }))
    })
}

#[rustler::nif(name = "clone")]
fn clone_mat<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    wanted: Wanted<'a>,
    src: Term<'a>,
    stream: Term<'a>,
) -> Term<'a> {
    checked(env, || {
        let (src, wanted, stream) =
            (resource::mat(src)?, wanted.decode(env)?, streams::decode(stream)?);
        let is_brief = brief::to_copy([&src]) && brief::to_make(&wanted);
        Ok(brief::or_later(tag, is_brief, move || {
            Ok(node().clone_into_new(&src, &wanted, stream.as_ref())?.reference)
        }))
    })
}

#[rustler::nif]
fn write<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    dst: Term<'a>,
    data: Term<'a>,
    stream: Term<'a>,
) -> Term<'a> {
    checked(env, || {
        let (dst, stream) = (resource::mat(dst)?, streams::decode(stream)?);
        Ok(brief::or_later_with((tag, data), brief::to_copy([&dst]), move |bytes| {
            node().write(&dst, bytes, stream.as_ref())
        }))
    })
}

#[rustler::nif]
fn initialize<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    dst: Term<'a>,
    first: u64,
    data: Term<'a>,
) -> Term<'a> {
    checked(env, || {
        let dst = resource::reference(dst)?;
        Ok(later_with(tag, data, move |bytes| node().initialize(&dst, first, bytes)))
    })
}

/// Up to `most` bytes from byte number `first`, or all from there if `most` is nil.
#[rustler::nif]
fn download<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    src: Term<'a>,
    (first, most): (u64, Option<u64>),
    stream: Term<'a>,
) -> Term<'a> {
    checked(env, || {
        let (src, stream) = (resource::mat(src)?, streams::decode(stream)?);
        let len = src.layout.bytes().saturating_sub(first).min(most.unwrap_or(u64::MAX));
        Ok(brief::or_later(tag, brief::to_copy([&src]), move || {
            // A mat that is released or out of bounds costs no allocation.
            src.check()?;
            filled_binary(len, |out| node().read(&src, first, out, stream.as_ref()))
        }))
    })
}

/// Rustler's own constructor aborts the VM when memory is short.
pub fn filled_binary(
    len: u64,
    fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> Result<()>,
) -> Result<OwnedBinary> {
    check_host_room(len)?;
    let mut raw = MaybeUninit::uninit();
    // SAFETY: the pointer is to a local, which the call initialises if it succeeds.
    if unsafe { rustler::sys::enif_alloc_binary(len as usize, raw.as_mut_ptr()) } == 0 {
        return Err(Reason::OutOfMemory.because(format!("cannot allocate a binary of {len} bytes")));
    }
    // SAFETY: the binary is new and ours alone. It is returned only once all of it is written.
    unsafe {
        let raw = raw.assume_init();
        let (data, binary) = (raw.data, OwnedBinary::from_raw(raw));
        fill(std::slice::from_raw_parts_mut(data.cast(), len as usize)).map(|()| binary)
    }
}

#[rustler::nif]
fn fill<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    dst: Term<'a>,
    values: Term<'a>,
    stream: Term<'a>,
) -> Term<'a> {
    checked(env, || {
        let (dst, stream) = (resource::mat(dst)?, streams::decode(stream)?);
        // A value for each channel takes a pass for each.
        let is_brief =
            values.decode::<Binary>().is_ok_and(|it| it.len() as u64 == dst.layout.dtype().size())
                && brief::to_copy([&dst]);
        Ok(brief::or_later_with((tag, values), is_brief, move |values| {
            node().fill(&dst, values, stream.as_ref())
        }))
    })
}

#[rustler::nif]
fn copy<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    src: Term<'a>,
    dst: Term<'a>,
    stream: Term<'a>,
) -> Term<'a> {
    checked(env, || {
        let (src, dst, stream) =
            (resource::mat(src)?, resource::mat(dst)?, streams::decode(stream)?);
        Ok(brief::or_later(tag, brief::to_copy([&src, &dst]), move || {
            node().copy(&src, &dst, stream.as_ref())
        }))
    })
}

#[rustler::nif]
fn synchronize<'a>(env: Env<'a>, tag: Term<'a>, reference: Term<'a>, stream: Term<'a>) -> Term<'a> {
    checked(env, || {
        let (reference, stream) = (resource::reference(reference)?, streams::decode(stream)?);
        reference.give_work_a_moment();
        Ok(soon(tag, move |wait| node().synchronize(&reference, stream.as_ref(), wait)))
    })
}

/// Also checks the mat against its bounds.
#[rustler::nif]
fn device_of<'a>(env: Env<'a>, mat: Term<'a>) -> Term<'a> {
    now(env, || resource::mat(mat).and_then(|mat| mat.check().map(|()| mat.reference.device())))
}

#[rustler::nif]
fn has_remote_owner(reference: Term<'_>) -> bool {
    resource::reference(reference).is_ok_and(|it| node().has_remote_owner(&it))
}

#[rustler::nif]
fn is_made_by_caller(env: Env<'_>, reference: Term<'_>) -> bool {
    let note = resource::reference(reference).ok().and_then(|it| it.note());
    note.as_ref().and_then(Maker::of).is_some_and(|maker| maker.pid == env.pid())
}

#[rustler::nif]
fn keeps_much_more(mat: Term<'_>) -> bool {
    resource::mat(mat).is_ok_and(|mat| mat.keeps_much_more())
}

/// The bytes that the reference spanned, or nil if it was released already.
#[rustler::nif]
fn release<'a>(env: Env<'a>, tag: Term<'a>, reference: Term<'a>, stream: Term<'a>) -> Term<'a> {
    checked(env, || {
        let Some(resource) = resource::to_release(reference)? else {
            return Ok(now(env, || Ok(())));
        };
        let (bytes, stream) = (resource.reference.bytes(), streams::decode(stream)?);
        resource.reference.give_work_a_moment();
        Ok(eventually(tag, Orphan::Run, move |wait| {
            let released = node().release(&resource.reference, stream.as_ref(), wait)?;
            resource.unpin_all();
            Ok(released.map(move |_| Ok(Plain(bytes))))
        }))
    })
}

#[rustler::nif]
fn resume<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    reference: Term<'a>,
    timeout_ms: Option<u64>,
) -> Term<'a> {
    checked(env, || {
        let (reference, deadline) = (resource::reference(reference)?, deadline(timeout_ms));
        Ok(eventually(tag, Orphan::Drop, move |wait| node().resume(&reference, deadline, wait)))
    })
}

//! Functions that share a mat as a handle, and that open, inspect and revoke handles.

use std::ffi::OsStr;
use std::num::NonZeroU32;
use std::os::unix::ffi::OsStrExt;

use gpu_mat_core::{Device, Handle, OpenOptions, Promise, Result, ShareOptions, Site, Tag, Terms};
use rustler::types::atom;
use rustler::{Atom, Binary, Encoder, Env, NifRecord, NifTuple, Term};

use crate::call::{Orphan, charge, checked, deadline, eventually, later, now, promised};
use crate::runtime::node;
use crate::terms::{self, IntoTerm};
use crate::{resource, streams};

#[derive(NifTuple)]
pub struct Place<'a> {
    name: String,
    socket_dir: Option<Binary<'a>>,
}

impl From<Place<'_>> for Site {
    fn from(place: Place<'_>) -> Self {
        Self {
            name: place.name,
            socket_dir: place.socket_dir.map(|dir| OsStr::from_bytes(&dir).into()),
        }
    }
}

#[derive(NifRecord)]
#[tag = "terms"]
pub struct Offer<'a> {
    access: Atom,
    opens: Option<u32>,
    ttl_ms: Option<u64>,
    moved: bool,
    tags: Vec<Tag>,
    /// The kind of memory that foreign memory is copied to, or nil if it may not be.
    copy: Atom,
    stream: Term<'a>,
    timeout_ms: Option<u64>,
}

impl Offer<'_> {
    pub fn options(self, place: Place<'_>) -> Result<ShareOptions> {
        let Offer { access, opens, ttl_ms, moved, tags, copy, stream, timeout_ms } = self;
        let terms = Terms {
            access: terms::access(access),
            opens: opens.and_then(NonZeroU32::new),
            ttl_ms,
            moved,
            tags,
        };
        Ok(ShareOptions {
            terms,
            copy: (copy != atom::nil()).then(|| terms::memory(copy)),
            also_copy: |_| false,
            site: place.into(),
            stream: streams::decode(stream)?,
            deadline: deadline(timeout_ms),
        })
    }
}

/// Whether a handle has the `{type, shape, access}` that its struct says. Nil accepts any.
pub fn is_as_expected(handle: &Handle, expected: Term<'_>) -> bool {
    let Some(expected) = terms::present(expected) else { return true };
    let (env, layout) = (expected.get_env(), handle.layout());
    let (dtype, shape) = (layout.dtype().into_term(env), terms::tuple(env, layout.shape()));
    (dtype, shape, handle.access().into_term(env)).encode(env) == expected
}

/// A handle's bytes.
pub struct Token(pub Handle);

impl IntoTerm for Token {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        self.0.bytes().into_term(env)
    }
}

/// `{layout, access, moved, owner_name}`
impl IntoTerm for Handle {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        let fields = [
            ("layout", self.layout().into_term(env)),
            ("access", self.access().into_term(env)),
            ("moved?", self.moved().encode(env)),
            ("owner", self.owner_name().encode(env)),
        ];
        terms::map(env, &fields)
    }
}

#[rustler::nif]
fn share<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    mat: Term<'a>,
    offer: Offer<'a>,
    place: Place<'a>,
) -> Term<'a> {
    checked(env, || {
        let (mat, options) = (resource::mat(mat)?, offer.options(place)?);
        Ok(eventually(tag, Orphan::Drop, move |wait| {
            Ok(node().share(&mat, &options, wait)?.map(|handle| handle.map(Token)))
        }))
    })
}

#[rustler::nif]
fn describe_handle<'a>(env: Env<'a>, token: Binary<'a>) -> Term<'a> {
    now(env, || Handle::parse(&token))
}

/// The buffer's device if this node can see it, and the host if not.
#[rustler::nif]
fn nearest_device<'a>(env: Env<'a>, tag: Term<'a>, token: Binary<'a>) -> Term<'a> {
    checked(env, || {
        Handle::parse(&token)
            .map(|handle| later(tag, move || Ok(handle.device().unwrap_or(Device::Host))))
    })
}

#[rustler::nif]
fn open<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    token: Binary<'a>,
    (timeout_ms, provisional): (Option<u64>, bool),
    place: Place<'a>,
) -> Term<'a> {
    checked(env, || {
        let handle = Handle::parse(&token)?;
        let options =
            OpenOptions { deadline: deadline(timeout_ms), provisional, site: place.into() };
        Ok(promised(tag, node().open(handle, options)))
    })
}

/// `{made, layout}` if the handle opens at once and is as `expected`, which is nil or
/// `{type, shape, access}`. Otherwise nil.
#[rustler::nif]
fn claim<'a>(env: Env<'a>, token: Term<'a>, expected: Term<'a>) -> Term<'a> {
    let attempt = || {
        let handle = Handle::parse(&token.decode::<Binary>().ok()?).ok()?;
        if !is_as_expected(&handle, expected) {
            return None;
        }
        let reference = node().open_now(&handle, false).ok()?;
        Some((reference.into_term(env), handle.layout().into_term(env)))
    };
    charge(env);
    attempt().encode(env)
}

#[rustler::nif]
fn confirm<'a>(env: Env<'a>, reference: Term<'a>) -> Term<'a> {
    now(env, || node().confirm(&resource::reference(reference)?))
}

#[rustler::nif]
fn revoke_handle<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    token: Binary<'a>,
    timeout_ms: Option<u64>,
    place: Place<'a>,
) -> Term<'a> {
    checked(env, || {
        Ok(promised(tag, node().revoke(Handle::parse(&token)?, place.into(), deadline(timeout_ms))))
    })
}

#[rustler::nif]
fn revoke_mat<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    reference: Term<'a>,
    timeout_ms: Option<u64>,
) -> Term<'a> {
    checked(env, || {
        let (reference, deadline) = (resource::reference(reference)?, deadline(timeout_ms));
        Ok(eventually(tag, Orphan::Run, move |wait| {
            wait.allowed().and_then(|()| node().revoke_shared_from(&reference, deadline))
        }))
    })
}

#[rustler::nif]
fn revoke_tag(tag: Term<'_>, revoked: Tag) -> Term<'_> {
    eventually(tag, Orphan::Run, move |wait| {
        wait.allowed().map(|()| node().revoke_tag(revoked)).map(Promise::ready)
    })
}

//! Sharing, opening and revoking.

use std::ffi::OsStr;
use std::num::NonZeroU32;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use gpu_mat_core::{Device, Handle, OpenOptions, Result, ShareOptions, Site, Tag, Terms};
use rustler::{Atom, Binary, Encoder, Env, NifRecord, NifTuple, ResourceArc, Term};

use crate::call::{Caller, charge, checked, later, now, soon};
use crate::channel::ReturnsResource;
use crate::terms::{self, IntoTerm};
use crate::{node, resource, streams};

#[derive(NifTuple)]
struct Place<'a> {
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
struct Offer<'a> {
    access: Atom,
    opens: Option<u32>,
    ttl_ms: Option<u64>,
    moved: bool,
    tags: Vec<Tag>,
    copy: bool,
    stream: Term<'a>,
    /// `{returns, number}` or nil.
    receipt: Option<(ResourceArc<ReturnsResource>, u64)>,
}

/// A handle's bytes.
struct Token(Handle);

impl IntoTerm for Token {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        self.0.bytes().into_term(env)
    }
}

/// `{layout, access, moved, owner_name}`
impl IntoTerm for Handle {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        (
            self.layout().into_term(env),
            self.access().into_term(env),
            self.moved(),
            self.owner_name(),
        )
            .encode(env)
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
        let mat = resource::mat(mat)?;
        let Offer { access, opens, ttl_ms, moved, tags, copy, stream, receipt } = offer;
        let receipt = receipt.map(|(returns, number)| returns.0.receipt(number));
        let terms = Terms {
            access: terms::access(access),
            opens: opens.and_then(NonZeroU32::new),
            ttl_ms,
            moved,
            tags,
        };
        let options = ShareOptions {
            terms,
            copy,
            site: place.into(),
            stream: streams::decode(stream)?,
            receipt,
        };
        Ok(soon(tag, move |wait| node().share(&mat, &options, wait).map(Token)))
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
        let (caller, pending) = Caller::new(tag);
        let timeout = timeout_ms.map(Duration::from_millis);
        let options = OpenOptions { timeout, provisional, site: place.into() };
        node().open(handle, options, |opened: Result<_>| caller.reply(opened));
        Ok(pending)
    })
}

/// `{made, layout, bytes}` if the handle opens at once and is as `expected`, which is nil or
/// `{type, shape, access}`. Otherwise nil.
#[rustler::nif]
fn claim<'a>(env: Env<'a>, token: Term<'a>, expected: Term<'a>) -> Term<'a> {
    let attempt = || {
        let handle = Handle::parse(&token.decode::<Binary>().ok()?).ok()?;
        let layout = handle.layout().into_term(env);
        let (dtype, shape, _, _): (Term, Term, Term, Term) = layout.decode().ok()?;
        let actual = (dtype, shape, handle.access().into_term(env)).encode(env);
        if terms::present(expected).is_some_and(|expected| expected != actual) {
            return None;
        }
        let reference = node().open_now(&handle, false).ok()?;
        let bytes = reference.bytes();
        Some((reference.into_term(env), layout, bytes))
    };
    charge(env);
    attempt().encode(env)
}

#[rustler::nif]
fn confirm<'a>(env: Env<'a>, reference: Term<'a>) -> Term<'a> {
    now(env, || node().confirm(&resource::reference(reference)?))
}

#[rustler::nif]
fn revoke_handle<'a>(env: Env<'a>, tag: Term<'a>, token: Binary<'a>, place: Place<'a>) -> Term<'a> {
    checked(env, || {
        let (handle, site) = (Handle::parse(&token)?, place.into());
        Ok(soon(tag, move |wait| node().revoke(&handle, &site, wait)))
    })
}

#[rustler::nif]
fn revoke_mat<'a>(env: Env<'a>, tag: Term<'a>, reference: Term<'a>) -> Term<'a> {
    checked(env, || {
        resource::reference(reference).map(|it| later(tag, move || node().revoke_shared_from(&it)))
    })
}

#[rustler::nif]
fn revoke_tag(tag: Term<'_>, revoked: Tag) -> Term<'_> {
    later(tag, move || {
        node().revoke_tag(revoked);
        Ok(())
    })
}

//! Sharing, opening, releasing and revoking many mats in one call.
//!
//! Sharing and opening each take a second call, which makes the first final. If the caller is killed
//! between the two, the garbage collector takes the first back.

use gpu_mat_core::{Handle, OpenOptions, Promise, Reason, Result, Shares, Site, WORKERS};
use parking_lot::Mutex;
use rustler::{Binary, Encoder, Env, Resource, ResourceArc, Term};

use crate::call::{Orphan, checked, deadline, eventually};
use crate::handles::{Offer, Place, is_as_expected};
use crate::lists::with_list;
use crate::runtime::node;
use crate::terms::{IntoTerm, Plain, argument};
use crate::{resource, streams};

/// Handles that are revoked when this is collected, unless `commit_shares` has come first.
struct Uncommitted {
    shares: Mutex<Option<Shares>>,
    is_long: bool,
}

#[rustler::resource_impl]
impl Resource for Uncommitted {}

impl Drop for Uncommitted {
    fn drop(&mut self) {
        if let Some(shares) = self.shares.get_mut().take() {
            WORKERS.run(move || drop(shares));
        }
    }
}

/// `{uncommitted, [token]}`
impl IntoTerm for Shares {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        let tokens: Vec<_> = self.handles().iter().map(|it| it.bytes().into_term(env)).collect();
        let is_long = tokens.len() > gpu_mat_core::LONG_LIST;
        (ResourceArc::new(Uncommitted { shares: Mutex::new(Some(self)), is_long }), tokens)
            .encode(env)
    }
}

#[rustler::nif]
fn share_all<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    mats: Term<'a>,
    offer: Offer<'a>,
    place: Place<'a>,
) -> Term<'a> {
    checked(env, || {
        let options = offer.options(place)?;
        Ok(with_list((tag, Orphan::Drop), mats, resource::mat, move |mats, wait| {
            node().share_all(mats, &options, wait)
        }))
    })
}

/// `{made, layout}` for each mat.
#[rustler::nif]
fn freeze_all<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    mats: Term<'a>,
    offer: Offer<'a>,
    place: Place<'a>,
) -> Term<'a> {
    checked(env, || {
        let options = offer.options(place)?;
        Ok(with_list((tag, Orphan::Drop), mats, resource::mat, move |mats, wait| {
            Ok(node().freeze_all(mats, &options, wait)?.map(|frozen| {
                Ok(frozen?.into_iter().map(|it| (it.reference, it.layout)).collect::<Vec<_>>())
            }))
        }))
    })
}

#[rustler::nif]
fn commit_shares(tag: Term<'_>, uncommitted: ResourceArc<Uncommitted>) -> Term<'_> {
    eventually(tag, Orphan::Drop, move |wait| {
        if uncommitted.is_long {
            wait.allowed()?;
        }
        let mut slot = uncommitted.shares.lock();
        let outcome = slot.as_mut().map_or_else(|| Ok(Promise::ready(())), |it| it.commit(wait));
        if !outcome.as_ref().is_err_and(|error| error.reason == Reason::WouldBlock) {
            *slot = None;
        }
        outcome
    })
}

/// `{token, {type, shape, access}}`, or `{token, nil}` for a handle that came as bytes.
fn handle(term: Term<'_>) -> Result<Handle> {
    let edited = || {
        Reason::InvalidHandle.because(
            "the handle's fields were edited: open it as it came, and take a view of the mat",
        )
    };
    let (token, expected): (Binary, Term) = term.decode().map_err(|_| edited())?;
    let handle = Handle::parse(&token)?;
    if is_as_expected(&handle, expected) { Ok(handle) } else { Err(edited()) }
}

/// `{made, layout}` for each handle. The opens are provisional until `confirm_all`.
#[rustler::nif]
fn open_all<'a>(
    tag: Term<'a>,
    handles: Term<'a>,
    timeout_ms: Option<u64>,
    place: Place<'a>,
) -> Term<'a> {
    let options =
        OpenOptions { deadline: deadline(timeout_ms), provisional: true, site: place.into() };
    with_list((tag, Orphan::Drop), handles, handle, move |handles, _wait| {
        let layouts: Vec<_> = handles.iter().map(|handle| handle.layout().clone()).collect();
        let opened = node().open_all(handles, options.clone());
        Ok(opened.map(|opened| Ok(opened?.into_iter().zip(layouts).collect::<Vec<_>>())))
    })
}

#[rustler::nif]
fn confirm_all<'a>(tag: Term<'a>, references: Term<'a>) -> Term<'a> {
    with_list((tag, Orphan::Drop), references, resource::reference, |references, _wait| {
        references.iter().try_for_each(|reference| node().confirm(reference)).map(Promise::ready)
    })
}

/// Undoes `open_all`.
#[rustler::nif]
fn give_back<'a>(tag: Term<'a>, references: Term<'a>, timeout_ms: Option<u64>) -> Term<'a> {
    let deadline = deadline(timeout_ms);
    with_list((tag, Orphan::Run), references, resource::reference, move |references, _wait| {
        Ok(node().give_back(references, deadline))
    })
}

/// For each reference, the bytes that it spanned, or nil if it was released already.
#[rustler::nif]
fn release_all<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    references: Term<'a>,
    stream: Term<'a>,
) -> Term<'a> {
    let decode =
        |term: Term<'_>| Ok(resource::to_release(term)?.map(|it| (it.reference.bytes(), it)));
    checked(env, || {
        let stream = streams::decode(stream)?;
        Ok(with_list((tag, Orphan::Run), references, decode, move |mats, wait| {
            let references: Vec<_> =
                mats.iter().flatten().map(|(_, it)| it.reference.clone()).collect();
            let released = node().release_all(&references, stream.as_ref(), wait)?;
            mats.iter().flatten().for_each(|(_, resource)| resource.unpin_all());
            let bytes: Vec<_> = mats.iter().flatten().map(|(bytes, _)| *bytes).collect();
            Ok(released.map(|_| Ok(Plain(bytes))))
        }))
    })
}

/// A result for each handle.
#[rustler::nif]
fn revoke_all<'a>(
    tag: Term<'a>,
    tokens: Term<'a>,
    timeout_ms: Option<u64>,
    place: Place<'a>,
) -> Term<'a> {
    let (deadline, site) = (deadline(timeout_ms), Site::from(place));
    let decode = |term: Term<'_>| Handle::parse(&argument::<Binary>(term, "a handle's bytes")?);
    with_list((tag, Orphan::Run), tokens, decode, move |handles, _wait| {
        let revoke = |handle: &Handle| node().revoke(handle.clone(), site.clone(), deadline);
        Ok(Promise::all(handles.iter().map(revoke).collect()))
    })
}

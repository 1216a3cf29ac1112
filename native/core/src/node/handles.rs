//! Sharing, opening and revoking.

use std::time::Instant;

use super::buffers::Allocation;
use super::facade::Node;
use crate::buffer::{Forward, Mat, Origin, Reference, Source, Use};
use crate::holder::revoked;
use crate::owner::{Group, LOCAL, listen, open_locally};
use crate::{
    Access, Handle, OwnerWatch, Promise, Reason, Receipt, Result, Site, Stream, Tag, Terms,
    WORKERS, Wait,
};

/// How to share.
#[derive(Clone)]
pub struct ShareOptions {
    /// What the handle allows.
    pub terms: Terms,
    /// Whether foreign memory may be copied, which is the only way to share it.
    pub copy: bool,
    /// Where peers find this process.
    pub site: Site,
    /// Where any foreign work on the memory is.
    pub stream: Option<Stream>,
    /// Comes back when the handle, and all that is opened or forwarded from it, has ended.
    pub receipt: Option<Receipt>,
    /// When to stop waiting for the owner of a mat that is forwarded; `None` for never.
    pub deadline: Option<Instant>,
}

/// How to open.
#[derive(Clone, Default)]
pub struct OpenOptions {
    /// When to stop waiting for the owner; `None` for never.
    pub deadline: Option<Instant>,
    /// Whether dropping the reference gives the open back, until [`Node::confirm`].
    pub provisional: bool,
    /// Where to look for the owner.
    pub site: Site,
}

impl Node {
    /// A handle to a mat, once the writes made so far are done.
    pub fn share(
        &'static self,
        mat: &Mat,
        options: &ShareOptions,
        wait: Wait,
    ) -> Result<Promise<Handle>> {
        let (using, span) = mat.acquire()?;
        let buffer = using.buffer().clone();
        let mut terms = options.terms.clone();
        // `revoke_shared_from` finds these handles by this tag. An allocated mat needs none,
        // since its handles are found by their buffer.
        terms.tags.extend((using.origin != Origin::Allocated).then_some(using.id));
        if terms.access > using.access {
            return Err(
                Reason::ReadOnly.because("a read-only mat cannot be shared for writing, or moved")
            );
        }
        if terms.moved {
            check_sole(&using, wait)?;
        }
        let layout = mat.layout.at(span.address - buffer.address)?;
        if !matches!(buffer.source, Source::Mapped(_)) {
            listen(self.owner, &options.site, wait)?;
        }
        let stream = options.stream.as_ref();
        Stream::check(stream, &[buffer.device])?;
        buffer.finish_foreign(stream, wait)?;
        let receipt = options.receipt.as_ref().or_else(|| using.receipt());
        let handle = match (&buffer.source, using.lease()) {
            (_, Some(lease)) => {
                let (callers_tags, deadline) = (&options.terms.tags[..], options.deadline);
                let request =
                    Forward { buffer: &buffer, layout, terms: &terms, callers_tags, deadline };
                match lease.forward(request, wait)?.now() {
                    Ok(handle) => handle?,
                    Err(answer) => return Ok(self.finish_forward(answer, mat, options)),
                }
            }
            (Source::Own(_), None) => {
                self.owner.issue(&buffer, layout, &terms, (LOCAL, None), receipt, wait)?
            }
            _ if options.copy => {
                wait.allowed().and_then(|()| self.share_copy(mat, &terms, stream))?
            }
            _ => {
                return Err(Reason::NotExportable.because(
                    "borrowed memory can be shared only as a copy, since its real owner could free it",
                ));
            }
        };
        drop((using, buffer));
        if terms.moved {
            let released = self.release(&mat.reference, stream, wait);
            drop(released.inspect_err(|_| _ = self.owner.revoke(handle.ticket()))?);
        }
        Ok(Promise::ready(handle))
    }

    /// Completes a share once a remote owner has answered: a moved mat is released, and a handle
    /// that nobody waits for any more is revoked.
    fn finish_forward(
        &'static self,
        answer: Promise<Handle>,
        mat: &Mat,
        options: &ShareOptions,
    ) -> Promise<Handle> {
        let (resolver, promise) = Promise::pending();
        // Holding the reference keeps a garbage collector from ending the lease meanwhile.
        let (reference, stream) = (mat.reference.clone(), options.stream.clone());
        let moved = options.terms.moved;
        answer.then(move |answer| match answer {
            Ok(handle) if resolver.is_abandoned() => {
                self.holder.known(&handle).inspect(|session| drop(session.revoke(&handle, None)));
            }
            Ok(handle) if moved => {
                WORKERS.run(move || match self.release(&reference, stream.as_ref(), Wait::Yes) {
                    Ok(released) => match released.now() {
                        Ok(_) => resolver.resolve(Ok(handle)),
                        Err(released) => released.then(|_| resolver.resolve(Ok(handle))),
                    },
                    Err(error) => {
                        self.holder.known(&handle).inspect(|it| drop(it.revoke(&handle, None)));
                        resolver.resolve(Err(error));
                    }
                })
            }
            answer => resolver.resolve(answer),
        });
        promise
    }

    fn share_copy(&self, mat: &Mat, terms: &Terms, stream: Option<&Stream>) -> Result<Handle> {
        let copy = self.clone_into_new(
            mat,
            &Allocation::like(&mat.layout, mat.reference.device())?,
            stream,
        )?;
        let buffer = copy.reference.acquire()?.buffer().clone();
        copy.reference.release(Wait::Yes)?;
        self.owner.issue(&buffer, copy.layout, terms, (LOCAL, None), None, Wait::Yes)
    }

    /// Opens a handle if that needs no answer from another process. Otherwise fails with
    /// `WouldBlock`.
    pub fn open_now(&self, handle: &Handle, provisional: bool) -> Result<Reference> {
        let opened = if handle.body.owner == self.owner.id {
            Some(open_locally(self.owner, handle))
        } else {
            self.holder
                .known(handle)
                .filter(|_| !provisional)
                .and_then(|session| session.claim(handle))
        };
        self.finish_open(opened.ok_or_else(crate::Error::would_block)??, provisional)
    }

    /// Opens any handle. Never blocks.
    pub fn open(&'static self, handle: Handle, options: OpenOptions) -> Promise<Reference> {
        let OpenOptions { deadline, provisional, site } = options;
        if handle.body.owner == self.owner.id {
            return self.open_now(&handle, provisional).into();
        }
        let (resolver, promise) = Promise::pending();
        self.holder.with_session(handle, site, deadline, move |session, handle| match session {
            Ok(session) => session.open(handle, deadline, move |opened| {
                resolver.resolve(opened.and_then(|it| self.finish_open(it, provisional)))
            }),
            Err(error) => resolver.resolve(Err(error)),
        });
        promise
    }

    fn finish_open(&self, reference: Reference, provisional: bool) -> Result<Reference> {
        if !provisional {
            self.confirm(&reference)?;
        }
        Ok(reference)
    }

    /// Makes a provisional open final. Never blocks.
    pub fn confirm(&self, reference: &Reference) -> Result<()> {
        reference.acquire().map(|using| using.lease().into_iter().for_each(|lease| lease.confirm()))
    }

    /// Ends the opens that a handle has left. A dead owner's handle has none. Never blocks.
    pub fn revoke(&self, handle: Handle, site: Site, deadline: Option<Instant>) -> Promise<()> {
        if handle.body.owner == self.owner.id {
            return self.owner.revoke(handle.ticket()).into();
        }
        let (resolver, promise) = Promise::pending();
        self.holder.with_session(handle, site, deadline, move |session, handle| match session {
            Ok(session) => session.revoke(&handle, deadline).then(|it| resolver.resolve(it)),
            failed => resolver.resolve(revoked(failed)),
        });
        promise
    }

    /// Revokes every handle to a buffer, given the mat that allocated it. Given any other mat,
    /// revokes the handles that were made from it.
    pub fn revoke_shared_from(
        &self,
        reference: &Reference,
        deadline: Option<Instant>,
    ) -> Result<Promise<()>> {
        let using = reference.acquire()?;
        self.owner.revoke_all(match using.origin {
            Origin::Allocated => Group::Buffer(using.buffer().id),
            _ => Group::Tagged(LOCAL, using.id),
        });
        let lease = using.lease();
        Ok(lease.map_or_else(|| Promise::ready(()), |it| it.revoke_forwarded(using.id, deadline)))
    }

    /// Revokes the handles that this node shared or forwarded under a tag.
    pub fn revoke_tag(&self, tag: Tag) {
        self.holder.revoke_tag(tag);
        self.owner.revoke_all(Group::Tagged(LOCAL, tag));
    }

    /// Calls `callback`, on one of the library's threads, when the buffer's owner has died.
    /// `None` if the memory is not another process's. Never blocks.
    pub fn watch_owner(
        &self,
        reference: &Reference,
        callback: impl FnOnce() + Send + 'static,
    ) -> Result<Option<OwnerWatch>> {
        let using = reference.acquire()?;
        Ok(using
            .lease()
            .and_then(|lease| lease.remote_owner())
            .map(|owner| owner.watch(Box::new(callback))))
    }
}

/// The part of "sole, writable and unpinned" that this process can see. The ledger checks the rest.
fn check_sole(using: &Use, wait: Wait) -> Result<()> {
    debug_assert_eq!(using.access, Access::Write);
    let buffer = using.buffer();
    if !buffer.pins.lock().is_empty() {
        return Err(Reason::Shared.because("a pinned mat cannot be moved: unpin it first"));
    }
    if buffer.references() > 1 {
        wait.allowed()?;
        crate::os::threads::COLLECTOR.flush();
    }
    if buffer.references() > 1 {
        return Err(Reason::Shared
            .because("only the sole reference can be moved, and this node has another"));
    }
    Ok(())
}

//! Opening and revoking handles.

use std::collections::BTreeMap;
use std::time::Instant;

use super::facade::Node;
use crate::buffer::{Origin, Reference};
use crate::holder::revoked;
use crate::owner::{Group, LOCAL, open_locally};
use crate::wire::reference_tag;
use crate::{Error, Handle, OwnerWatch, Promise, Result, Site, Tag, Wait};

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
        self.finish_open(opened.ok_or_else(Error::would_block)??, provisional)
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

    /// Opens every handle, or none: after a failure each has the opens that it had before. It asks
    /// all the owners at the same time, and maps each block once. Never blocks, but takes time in
    /// proportion to the list.
    pub fn open_all(
        &'static self,
        handles: &[Handle],
        options: OpenOptions,
    ) -> Promise<Vec<Reference>> {
        let OpenOptions { deadline, provisional, site } = options;
        let (mut outcomes, mut to_ask) = (Vec::with_capacity(handles.len()), BTreeMap::new());
        for (index, handle) in handles.iter().enumerate() {
            let outcome = if handle.body.owner == self.owner.id {
                Some(open_locally(self.owner, handle))
            } else {
                self.holder.known(handle).and_then(|session| session.claim(handle))
            };
            if outcome.is_none() {
                let (indices, handles): &mut (Vec<_>, Vec<_>) =
                    to_ask.entry(handle.body.owner).or_default();
                indices.push(index);
                handles.push(handle.clone());
            }
            outcomes.push(outcome);
        }
        if to_ask.is_empty() {
            return self.all_or_none(
                outcomes.into_iter().flatten().collect(),
                provisional,
                deadline,
            );
        }
        let (indices, asked): (Vec<_>, Vec<_>) = (to_ask.into_values())
            .map(|(indices, handles)| (indices, self.ask_owner(handles, site.clone(), deadline)))
            .unzip();
        let (resolver, promise) = Promise::pending();
        Promise::all(asked).then(move |answers| {
            for (indices, answer) in indices.into_iter().zip(answers.into_iter().flatten()) {
                let answer = answer.unwrap_or_else(|error| vec![Err(error)]);
                indices.into_iter().zip(answer).for_each(|(at, it)| outcomes[at] = Some(it));
            }
            let outcomes =
                outcomes.into_iter().map(|it| it.unwrap_or_else(|| Err(Error::panicked())));
            resolver.follow(Ok(self.all_or_none(outcomes.collect(), provisional, deadline)));
        });
        promise
    }

    /// Opens handles of one other process, provisionally.
    fn ask_owner(
        &'static self,
        handles: Vec<Handle>,
        site: Site,
        deadline: Option<Instant>,
    ) -> Promise<Vec<Result<Reference>>> {
        let (resolver, promise) = Promise::pending();
        self.holder.with_session(handles[0].clone(), site, deadline, move |session, _| {
            resolver.follow(session.map(|session| session.open_all(handles, deadline)))
        });
        promise
    }

    /// The references if every open has succeeded. Otherwise gives the others back, and fails with
    /// the first error once their owners have them: the caller may try again at once.
    fn all_or_none(
        &self,
        outcomes: Vec<Result<Reference>>,
        provisional: bool,
        deadline: Option<Instant>,
    ) -> Promise<Vec<Reference>> {
        let Some(error) = outcomes.iter().find_map(|outcome| outcome.as_ref().err()).cloned()
        else {
            let finish = |outcome: Result<_>| self.finish_open(outcome?, provisional);
            return outcomes.into_iter().map(finish).collect::<Result<_>>().into();
        };
        let opened: Vec<_> = outcomes.into_iter().flatten().collect();
        self.give_back(&opened, deadline).map(|_| Err(error))
    }

    /// Releases provisional opens that nothing has used. Resolves when their owners have them back.
    pub fn give_back(&self, opened: &[Reference], deadline: Option<Instant>) -> Promise<()> {
        let owners = self.remote_owners(opened);
        opened.iter().for_each(|reference| _ = reference.release(Wait::No));
        Promise::all(owners.iter().map(|owner| owner.synced(deadline)).collect()).map(|_| Ok(()))
    }

    fn finish_open(&self, reference: Reference, provisional: bool) -> Result<Reference> {
        if !provisional {
            self.confirm(&reference)?;
        }
        Ok(reference)
    }

    /// Reads the owners' answers on the calling thread. A user's thread that waits for a promise
    /// can call this for a moment, to get its answer without two other threads being woken first.
    pub fn poll_owners(&self) {
        self.holder.poll();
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
            _ => Group::Tagged(LOCAL, reference_tag(using.id)),
        });
        let lease = using.lease();
        Ok(lease.map_or_else(
            || Promise::ready(()),
            |it| it.revoke_forwarded(reference_tag(using.id), deadline),
        ))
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

//! Making handles, for one mat or for many at once.
//!
//! Sharing has two steps, so that it can be all or nothing. [`Node::share_all`] makes the handles,
//! and [`Shares::commit`] keeps them and releases any mats that were moved.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::buffers::Allocation;
use super::facade::Node;
use crate::buffer::{Buffer, BufferId, Forward, Mat, Origin, Reference, Source, Use};
use crate::os::threads::{COLLECTOR, WORKERS};
use crate::owner::{Issue, LOCAL, listen};
use crate::wire::reference_tag;
use crate::{
    Access, Device, Handle, Layout, Memory, Promise, Reason, Result, Site, Stream, Terms, Wait,
};

/// How to share.
#[derive(Clone)]
pub struct ShareOptions {
    /// What the handle allows.
    pub terms: Terms,
    /// The kind of memory for what can be shared only as a copy: foreign memory, and a mat whose
    /// owner has died. `None` refuses those.
    pub copy: Option<Memory>,
    /// Chooses further mats to be shared as copies in that memory.
    pub also_copy: fn(&Mat) -> bool,
    /// Where peers find this process.
    pub site: Site,
    /// Where any foreign work on the memory is.
    pub stream: Option<Stream>,
    /// When to stop waiting for the owner of a mat that is forwarded; `None` for never.
    pub deadline: Option<Instant>,
}

/// New handles. Dropping this before [`Self::commit`] revokes them, and leaves the mats as they were.
pub struct Shares {
    node: &'static Node,
    handles: Vec<Handle>,
    /// The references to release at the commit.
    moved: Vec<Reference>,
    stream: Option<Stream>,
    committed: bool,
}

/// One mat that has passed its checks.
struct Item {
    using: Use,
    /// Its offset counts from the buffer's start.
    layout: Layout,
    /// What is shared in its place, if it goes as a copy.
    copy: Option<Mat>,
}

impl Shares {
    /// A handle for each mat, in order.
    pub fn handles(&self) -> &[Handle] {
        &self.handles
    }

    /// Keeps the handles, and releases the mats if they were moved. After an error it can be
    /// called again.
    pub fn commit(&mut self, wait: Wait) -> Result<Promise<()>> {
        let released = self.node.release_all(&self.moved, self.stream.as_ref(), wait)?;
        self.committed = true;
        Ok(released)
    }
}

impl Drop for Shares {
    fn drop(&mut self) {
        for handle in self.handles.drain(..).filter(|_| !self.committed) {
            drop(self.node.revoke(handle, Site::default(), None));
        }
    }
}

impl Node {
    /// A handle to a mat, once the writes made so far are done.
    pub fn share(
        &'static self,
        mat: &Mat,
        options: &ShareOptions,
        wait: Wait,
    ) -> Result<Promise<Handle>> {
        // Such a handle is final when it is made, so there is nothing to commit.
        if !options.terms.moved && mat.reference.origin() == Origin::Allocated {
            let item = self.prepare(mat, options, &mut Vec::new(), wait)?;
            return self.issue(item, options, Sibling::None, wait);
        }
        let finish = |mut shares: Shares, wait| {
            let released = shares.commit(wait)?;
            let handle = shares.handles.pop().expect("one for each mat");
            Ok(released.map(|_| Ok(handle)))
        };
        let forwarded = match self.share_all(std::slice::from_ref(mat), options, wait)?.now() {
            Ok(shares) => return finish(shares?, wait),
            Err(forwarded) => forwarded,
        };
        let (resolver, promise) = Promise::pending();
        forwarded.then(move |shares| match shares {
            // Dropping the shares revokes the handle that nobody would get.
            Ok(_) if resolver.is_abandoned() => {}
            Ok(shares) if !shares.moved.is_empty() => {
                WORKERS.run(move || resolver.follow(finish(shares, Wait::Yes)))
            }
            shares => resolver.follow(shares.and_then(|shares| finish(shares, Wait::No))),
        });
        Ok(promise)
    }

    /// A handle to each mat, or none at all. It waits for each GPU once, and asks the owners of
    /// forwarded mats all at the same time.
    pub fn share_all(
        &'static self,
        mats: &[Mat],
        options: &ShareOptions,
        wait: Wait,
    ) -> Result<Promise<Shares>> {
        let mut waited = Vec::new();
        let items = mats.iter().map(|mat| self.prepare(mat, options, &mut waited, wait));
        let items = items.collect::<Result<Vec<_>>>()?;
        let moved = options.terms.moved;
        let siblings = if moved { check_movable(&items, wait)? } else { BTreeMap::new() };
        // A retry after `WouldBlock` must not meet the forwards of the first attempt.
        if items.len() > 1 && items.iter().any(|item| is_remote(&item.using)) {
            wait.allowed()?;
        }
        let (mut issued, mut seen) = (Vec::with_capacity(items.len()), BTreeSet::new());
        for item in items {
            let buffer = item.using.buffer().id;
            let place = match siblings.get(&buffer) {
                Some(2..) if seen.insert(buffer) => Sibling::First,
                Some(2..) => Sibling::Later,
                _ => Sibling::None,
            };
            let handle = self.issue(item, options, place, wait);
            let failed = handle.is_err();
            issued.push(handle.unwrap_or_else(|error| Err(error).into()));
            if failed {
                break;
            }
        }
        // Holding the references also keeps a garbage collector from ending a lease meanwhile.
        let mut references: Vec<_> = mats.iter().map(|mat| mat.reference.clone()).collect();
        let stream = options.stream.clone();
        let shares = Promise::all(issued).map(move |outcomes| {
            references.retain(|_| moved);
            let handles = Vec::new();
            let mut shares =
                Shares { node: self, handles, moved: references, stream, committed: false };
            let mut failure = None;
            for outcome in outcomes? {
                outcome
                    .map(|it| shares.handles.push(it))
                    .unwrap_or_else(|it| _ = failure.get_or_insert(it));
            }
            failure.map_or(Ok(shares), Err)
        });
        // An error that is known at once may be `WouldBlock`, which the caller must see as such.
        shares.now().map_or_else(Ok, |shares| shares.map(Promise::ready))
    }

    /// Checks a mat, waits for foreign work on devices not yet `waited` for, and queues the mat's
    /// copy if it goes as one.
    fn prepare(
        &'static self,
        mat: &Mat,
        options: &ShareOptions,
        waited: &mut Vec<Device>,
        wait: Wait,
    ) -> Result<Item> {
        let stream = options.stream.as_ref();
        let (using, span) = mat.acquire()?;
        let buffer = using.buffer();
        if options.terms.access > using.access {
            return Err(
                Reason::ReadOnly.because("a read-only mat cannot be shared for writing, or moved")
            );
        }
        let is_foreign = matches!(buffer.source, Source::Borrowed(_));
        // A copy would lose the writes that a write handle is for.
        if is_foreign && options.terms.access == Access::Write && !options.terms.moved {
            return Err(Reason::NotExportable.because(
                "another library's memory can be shared only as a copy, which would lose the \
                 holder's writes: put the data into a mat of GpuMat's own, and share that",
            ));
        }
        let is_orphan = options.terms.access == Access::Read
            && using.lease().and_then(|it| it.remote_owner()).is_some_and(|it| it.is_down());
        let memory = options.copy.filter(|_| is_foreign || is_orphan || (options.also_copy)(mat));
        if memory.is_some() || !is_remote(&using) {
            listen(self.owner, &options.site, wait)?;
        }
        Stream::check(stream, &[buffer.device])?;
        buffer.finish_foreign_once(stream, waited, wait)?;
        let copy = match memory {
            None if !is_foreign => None,
            Some(memory) => {
                wait.allowed()?;
                let wanted = Allocation { memory, ..Allocation::like(&mat.layout, buffer.device)? };
                // A copy on a named stream does not wait for foreign work again, nor for itself.
                let own = Stream::of_device(buffer.device)?;
                let stream = Stream::on(stream, buffer.device).unwrap_or(&own);
                Some(self.clone_into_new(mat, &wanted, Some(stream))?)
            }
            None => {
                return Err(Reason::NotExportable.because(
                        "borrowed memory can be shared only as a copy, since its real owner could free it",
                    ));
            }
        };
        let layout = mat.layout.at(span.address - buffer.address)?;
        Ok(Item { using, layout, copy })
    }

    fn issue(
        &self,
        Item { using, layout, copy }: Item,
        options: &ShareOptions,
        sibling: Sibling,
        wait: Wait,
    ) -> Result<Promise<Handle>> {
        let mut terms = options.terms.clone();
        // `revoke_shared_from` finds these handles by this tag. An allocated mat needs none,
        // since its handles are found by their buffer.
        terms.tags.extend((using.origin != Origin::Allocated).then(|| reference_tag(using.id)));
        if let Some(lease) = using.lease().filter(|_| copy.is_none()) {
            // The owner would refuse to move one view while we hold the others.
            terms.moved &= sibling == Sibling::None;
            let (buffer, callers_tags) = (using.buffer(), &options.terms.tags[..]);
            let deadline = options.deadline;
            return lease
                .forward(Forward { buffer, layout, terms: &terms, callers_tags, deadline }, wait);
        }
        let (buffer, layout, receipt): (Arc<Buffer>, _, _) = match copy {
            None => (using.buffer().clone(), layout, using.receipt()),
            Some(copy) => {
                let buffer = copy.reference.acquire()?.buffer().clone();
                copy.reference.release(Wait::Yes)?;
                (buffer, copy.layout, None)
            }
        };
        let (by, has_moved_sibling) = ((LOCAL, None), sibling == Sibling::Later);
        let issue = Issue { layout, terms: &terms, by, receipt, has_moved_sibling };
        self.owner.issue(&buffer, issue, wait).map(Promise::ready)
    }
}

/// A mat's place among the views of one buffer that are moved together.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Sibling {
    None,
    First,
    Later,
}

fn is_remote(using: &Use) -> bool {
    matches!(using.buffer().source, Source::Mapped(_))
}

/// Checks that no buffer is pinned, and that this process has no reference to it but those that are
/// being moved. The ledger checks for other processes. Returns the number of mats of each buffer.
fn check_movable(items: &[Item], wait: Wait) -> Result<BTreeMap<BufferId, usize>> {
    let mut buffers = BTreeMap::new();
    for Item { using, .. } in items {
        let entry =
            buffers.entry(using.buffer().id).or_insert((using.buffer(), BTreeSet::new(), 0));
        entry.1.insert(using.id);
        entry.2 += 1;
    }
    for (buffer, references, _) in buffers.values() {
        if !buffer.pins.lock().is_empty() {
            return Err(Reason::Shared.because("a pinned mat cannot be moved: unpin it first"));
        }
        if buffer.references() > references.len() {
            // The others may be garbage whose release is still queued.
            wait.allowed()?;
            COLLECTOR.flush();
        }
        if buffer.references() > references.len() {
            return Err(Reason::Shared
                .because("only the sole reference can be moved, and this node has another"));
        }
    }
    Ok(buffers.into_iter().map(|(id, (_, _, mats))| (id, mats)).collect())
}

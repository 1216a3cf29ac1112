//! References, which users hold and release, and the uses that keep one alive during a call.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::grant::{Grant, Origin, finish_endings};
use super::heap::{Buffer, Note, Source};
use super::lease::Lease;
use crate::memory::{Device, Span};
use crate::os::fork;
use crate::os::locks::{Condvar, Mutex, MutexGuard};
use crate::os::threads::{COLLECTOR, WORKERS};
use crate::{Access, Handle, Layout, Reason, Result, Wait};

/// The largest buffer that a small part of it may keep alive.
const MOST_KEPT_BY_A_PART: u64 = 4 << 20;
const MOMENT: Duration = Duration::from_micros(20);
/// A release that has the workers to itself polls this long, since waking it would take longer than most work.
const POLL: Duration = Duration::from_micros(200);

/// The right to use a buffer. Clones are the same reference; dropping the last one releases it,
/// later and on another thread.
#[derive(Clone)]
pub struct Reference(Arc<Inner>);

struct Inner {
    device: Device,
    access: Access,
    origin: Origin,
    /// Tells the process that made it from a forked child.
    generation: u32,
    state: Mutex<State>,
    idle: Condvar,
}

struct State {
    /// `None` once released.
    grant: Option<Arc<Grant>>,
    /// Calls under way and queued GPU work.
    uses: usize,
}

/// A reference, seen through a layout that nobody has checked yet.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Mat {
    pub reference: Reference,
    pub layout: Layout,
}

impl Mat {
    /// Fails if the reference is released or the layout leaves its bounds. Never blocks.
    pub fn check(&self) -> Result<()> {
        self.acquire().map(drop)
    }

    /// The first element's address. It orders and keeps nothing, so it is only for a mat that the
    /// caller has made and nobody else has seen.
    pub fn address(&self) -> Result<u64> {
        self.acquire().map(|(_, span)| span.address)
    }

    /// Whether this is under half of a large buffer, all of which it keeps alive.
    pub fn keeps_much_more(&self) -> bool {
        let whole = self.reference.acquire().map_or(0, |using| using.buffer().len);
        whole > MOST_KEPT_BY_A_PART && self.layout.bytes() < whole / 2
    }

    /// A new grant on just this view, with the same access.
    pub(crate) fn regrant(&self) -> Result<Grant> {
        let using = self.reference.acquire()?;
        using.derive(using.base, &self.layout, using.access)
    }

    /// Keeps the memory for one call, and checks the layout against its bounds.
    pub(crate) fn acquire(&self) -> Result<(Use, Span)> {
        let using = self.reference.acquire()?;
        let span = using.span(&self.layout)?;
        Ok((using, span))
    }
}

impl Reference {
    pub(crate) fn new(grant: Grant) -> Self {
        let grant = Arc::new(grant);
        grant.list();
        grant.buffer().references.fetch_add(1, SeqCst);
        Self(Arc::new(Inner {
            device: grant.buffer().device,
            access: grant.access,
            origin: grant.origin,
            generation: fork::generation(),
            state: Mutex::new(State { grant: Some(grant), uses: 0 }),
            idle: Condvar::default(),
        }))
    }

    /// The reference for a handle that has been opened. Its bounds are those of the shared view.
    pub(crate) fn opened(
        buffer: Arc<Buffer>,
        handle: &Handle,
        lease: impl Lease + 'static,
    ) -> Result<Self> {
        let (extent, start) = (handle.layout().extent(), buffer.export_offset());
        if extent.start < start || extent.end - start > buffer.len {
            return Err(
                Reason::InvalidHandle.because("the handle's view does not fit into its buffer")
            );
        }
        if handle.access() == Access::Write && !handle.moved() {
            buffer.order.contend();
        }
        let extent = extent.start - start..extent.end - start;
        let mut grant = Grant::new(buffer, extent, handle.access(), Origin::Shared);
        grant.base -= start;
        Ok(Self::new(grant.with_lease(lease)))
    }

    /// Where the memory is.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// What this reference may do.
    pub fn access(&self) -> Access {
        self.0.access
    }

    /// How this reference came about.
    pub fn origin(&self) -> Origin {
        self.0.origin
    }

    /// The size of its bounds, unless it is released.
    pub fn bytes(&self) -> Option<u64> {
        self.state().ok()?.grant.as_ref().map(|grant| grant.window.end - grant.window.start)
    }

    /// Whether a write through the memory's address would fault. Only another process's memory is
    /// mapped that way, and the driver cannot do it for an IPC handle.
    pub fn is_write_protected(&self) -> bool {
        let protects = |buffer: &Buffer| {
            matches!(buffer.source, Source::Mapped(_)) && buffer.imported_as().is_none()
        };
        self.access() == Access::Read && self.acquire().is_ok_and(|using| protects(using.buffer()))
    }

    /// Whether this process has no other reference to the buffer.
    pub fn is_sole(&self) -> bool {
        self.acquire().is_ok_and(|using| using.buffer().references() == 1)
    }

    /// Notes that foreign code has no work that must end before this reference does.
    pub fn note_foreign_work_done(&self) {
        _ = self.acquire().map(|using| using.note_foreign_work_done());
    }

    /// What was noted when this process allocated the buffer.
    pub fn note(&self) -> Option<Note> {
        self.acquire().ok()?.buffer().note.clone()
    }

    /// Follows this reference and those that are derived from it, without keeping any of them.
    pub fn trace(&self) -> Result<Trace> {
        self.acquire().map(|using| Trace(Arc::downgrade(&using.grant)))
    }

    fn state(&self) -> Result<MutexGuard<'_, State>> {
        if self.0.generation != fork::generation() {
            return Err(Reason::WrongNode.because(
                "this mat belongs to the process that forked this one: share it there, and open the handle here",
            ));
        }
        Ok(self.0.state.lock())
    }

    pub(crate) fn acquire(&self) -> Result<Use> {
        let mut state = self.state()?;
        let grant = state.grant.clone().ok_or_else(released)?;
        state.uses += 1;
        Ok(Use { grant, _count: Count(self.clone()) })
    }

    /// Gives its calls and its GPU work a few µs to end. Small work ends sooner than another thread
    /// could take over the wait. It calls no driver, so a scheduler may do this.
    pub fn give_work_a_moment(&self) {
        let is_used = || self.device() != Device::Host && self.state().is_ok_and(|it| it.uses > 0);
        let mut end = None;
        while is_used() && Instant::now() < *end.get_or_insert_with(|| Instant::now() + MOMENT) {
            (0..8).for_each(|_| std::hint::spin_loop());
        }
    }

    /// Refuses new calls, waits for those under way and for their GPU work, and lets go.
    pub fn release(&self, wait: Wait) -> Result<()> {
        let mut state = self.state()?;
        let slow = state.grant.as_ref().is_some_and(|grant| grant.ends_slowly());
        if slow || state.uses > 0 {
            wait.allowed()?;
        }
        let grant = state.grant.take();
        if let Some(grant) = grant {
            // This counts as a use, so that a second release does not return before the first.
            state.uses += 1;
            MutexGuard::unlocked(&mut state, || end(grant));
            state.uses -= 1;
            self.0.idle.notify_all();
        }
        // With `Wait::No` there was no use at the check above, and none can have begun since.
        let mut polled = None;
        while state.uses > 0 && wait == Wait::Yes {
            if WORKERS.load() <= 1 && polled.get_or_insert_with(Instant::now).elapsed() < POLL {
                MutexGuard::unlocked(&mut state, std::thread::yield_now);
            } else {
                self.0.idle.wait(&mut state);
            }
        }
        drop(state);
        if slow {
            finish_endings();
        }
        Ok(())
    }

    /// Marks the buffer as pinned by `who`. The caller keeps the reference alive meanwhile.
    pub fn pin(&self, who: Note) -> Result<Pin> {
        let buffer = self.acquire()?.buffer().clone();
        let id = crate::unique_id();
        buffer.pins.lock().insert(id, who);
        Ok(Pin { buffer: Arc::downgrade(&buffer), id })
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        match self.state.get_mut().grant.take() {
            Some(grant) if self.generation == fork::generation() => {
                COLLECTOR.run(move || end(grant))
            }
            none_or_the_parents => std::mem::forget(none_or_the_parents),
        }
    }
}

fn end(grant: Arc<Grant>) {
    grant.buffer().references.fetch_sub(1, SeqCst);
}

fn released() -> crate::Error {
    Reason::Released.because("this mat was released, or moved to another process")
}

/// Holds a grant for one call or one piece of GPU work.
pub(crate) struct Use {
    // Declared first, so dropped first: once the count is zero, no use holds the grant.
    grant: Arc<Grant>,
    _count: Count,
}

struct Count(Reference);

impl std::ops::Deref for Use {
    type Target = Arc<Grant>;

    fn deref(&self) -> &Arc<Grant> {
        &self.grant
    }
}

impl Drop for Count {
    fn drop(&mut self) {
        let inner = &self.0.0;
        let mut state = inner.state.lock();
        state.uses -= 1;
        if state.uses == 0 {
            inner.idle.notify_all();
        }
    }
}

/// See [`Reference::trace`].
pub struct Trace(Weak<Grant>);

impl Trace {
    /// Whether the reference, its views and their GPU work have all ended.
    pub fn has_ended(&self) -> bool {
        self.0.strong_count() == 0
    }
}

/// While it exists, the buffer is listed as pinned and cannot be moved.
pub struct Pin {
    buffer: Weak<Buffer>,
    id: u64,
}

impl Drop for Pin {
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.upgrade() {
            buffer.pins.lock().remove(&self.id);
        }
    }
}

//! What one reference is entitled to, and what must happen when that ends.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::directory::{Directory, Key};
use super::heap::{Buffer, Source};
use super::lease::Lease;
use super::receipt::Receipt;
use crate::memory::Span;
use crate::memory::cuda::lane::WeakLane;
use crate::os::locks::Mutex;
use crate::os::threads::REAPER;
use crate::{Access, Lane, Layout, PerProcess, Reason, Result, unique_id};

/// How a reference came about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// This node allocated it.
    Allocated,
    /// From a bare pointer.
    Borrowed,
    /// A handle, opened in place.
    Shared,
}

/// Something of the caller's that must outlive a borrowed mat.
type KeepAlive = Box<dyn Any + Send + Sync>;

/// The grants whose memory foreign code may name to us.
static DIRECTORY: PerProcess<Directory<Grant>> = PerProcess::new();

pub(crate) struct Grant {
    pub id: u64,
    /// The address that a layout's offset counts from.
    pub base: u64,
    /// The addresses that may be touched.
    pub window: Range<u64>,
    pub access: Access,
    pub origin: Origin,
    /// `None` while foreign code cannot reach this memory.
    exposure: Mutex<Option<Exposure>>,
    /// Set once the caller has shown that foreign code has finished with it.
    foreign_work_done: AtomicBool,
    parts: Option<Parts>,
}

struct Exposure {
    /// The names under which foreign code knows the memory.
    keys: Vec<Key>,
    /// Where its work on the memory is. `None` is anywhere.
    lane: Option<WeakLane>,
}

/// Dropped in this order: the owner hears of a release only after we have let go of its memory.
struct Parts {
    buffer: Arc<Buffer>,
    /// The grant that this one was derived from, which it keeps alive.
    root: Option<Arc<Grant>>,
    /// For an opened handle.
    lease: Option<Box<dyn Lease>>,
    /// For a frame that a channel has lent.
    receipt: Option<Receipt>,
    keep_alive: Option<KeepAlive>,
}

impl Grant {
    /// `extent` counts from the buffer's start, and the caller has checked it against its length.
    pub fn new(buffer: Arc<Buffer>, extent: Range<u64>, access: Access, origin: Origin) -> Self {
        let base = buffer.address;
        Self {
            id: unique_id(),
            base,
            window: base + extent.start..base + extent.end,
            access,
            origin,
            exposure: Mutex::default(),
            foreign_work_done: AtomicBool::new(false),
            parts: Some(Parts { buffer, root: None, lease: None, receipt: None, keep_alive: None }),
        }
    }

    /// Another grant on part of this one's memory, with no wider access.
    pub fn derive(self: &Arc<Self>, base: u64, layout: &Layout, access: Access) -> Result<Self> {
        let window = self.place(base, layout)?;
        let root = Some(self.parts().root.as_ref().unwrap_or(self).clone());
        Ok(Self {
            id: unique_id(),
            base,
            window,
            access: access.min(self.access),
            origin: Origin::Borrowed,
            exposure: Mutex::default(),
            foreign_work_done: AtomicBool::new(false),
            parts: Some(Parts {
                buffer: self.buffer().clone(),
                root,
                lease: None,
                receipt: None,
                keep_alive: None,
            }),
        })
    }

    pub fn with_lease(mut self, lease: impl Lease + 'static) -> Self {
        self.parts.as_mut().expect("set until drop").lease = Some(Box::new(lease));
        self
    }

    pub fn with_receipt(mut self, receipt: Receipt) -> Self {
        self.parts.as_mut().expect("set until drop").receipt = Some(receipt);
        self
    }

    pub fn keeping_alive(mut self, keep_alive: Option<KeepAlive>) -> Self {
        self.parts.as_mut().expect("set until drop").keep_alive = keep_alive;
        self
    }

    pub fn buffer(&self) -> &Arc<Buffer> {
        &self.parts().buffer
    }

    /// The lease that protects this memory, if it came from a handle.
    pub fn lease(&self) -> Option<&dyn Lease> {
        self.parts().lease.as_deref().or_else(|| self.parts().root.as_ref()?.lease())
    }

    /// The receipt that goes with this memory, if a channel has lent it.
    pub fn receipt(&self) -> Option<&Receipt> {
        self.parts().receipt.as_ref().or_else(|| self.parts().root.as_ref()?.receipt())
    }

    /// The grants that contain an address or go by an IPC handle, widest access first.
    pub fn find(key: Key) -> Vec<Arc<Self>> {
        let mut found = DIRECTORY.get().candidates(key);
        if let Key::Address(address) = key {
            found.retain(|grant| grant.window.contains(&address) || grant.window.start == address);
        }
        found.sort_by_key(|grant| std::cmp::Reverse(grant.access));
        found
    }

    /// The grants whose memory foreign code may name.
    pub fn listed() -> Vec<Arc<Self>> {
        DIRECTORY.get().all()
    }

    fn list_under(self: &Arc<Self>, key: Key) {
        DIRECTORY.get().insert(key, self.id, self.window.end - self.window.start, self);
    }

    /// Checks a layout against the bounds.
    pub fn span(&self, layout: &Layout) -> Result<Span> {
        self.place(self.base, layout).map(|_| Span::new(self.base, layout))
    }

    fn place(&self, base: u64, layout: &Layout) -> Result<Range<u64>> {
        let extent = layout.extent();
        match base.checked_add(extent.end) {
            Some(end) if base + extent.start >= self.window.start && end <= self.window.end => {
                Ok(base + extent.start..end)
            }
            _ => Err(Reason::OutOfBounds.because(format!(
                "the layout needs bytes {extent:?}, but the mat has {}..{}",
                i128::from(self.window.start) - i128::from(base),
                i128::from(self.window.end) - i128::from(base)
            ))),
        }
    }

    /// Notes that foreign code can reach this memory, and by which name it may come back.
    pub fn expose(self: &Arc<Self>, key: Option<Key>) {
        let mut exposure = self.exposure.lock();
        let here = Lane::current().map(|lane| lane.downgrade());
        let Exposure { keys, lane } = exposure.get_or_insert_with(|| {
            self.buffer().expose();
            Exposure { keys: Vec::new(), lane: here.clone() }
        });
        *lane = lane.take().zip(here).map(|(before, here)| before.with(here));
        if let Some(key) = key.filter(|key| !keys.contains(key)) {
            keys.push(key);
            self.list_under(key);
        }
    }

    /// Makes an opened mat findable by the IPC handle that its owner may give out as well.
    pub(super) fn list(self: &Arc<Self>) {
        if let Some(handle) = self.buffer().imported_as().filter(|_| self.origin == Origin::Shared)
        {
            self.list_under(Key::Ipc(handle));
        }
    }

    /// Notes that foreign code has finished, so that ending this grant need not wait for the GPU.
    pub fn note_foreign_work_done(&self) {
        self.foreign_work_done.store(true, SeqCst);
    }

    /// Whether ending this grant may block, and is therefore left to the reaper thread.
    pub(super) fn ends_slowly(&self) -> bool {
        let parts = self.parts();
        self.awaits_foreign_work()
            || parts.keep_alive.is_some()
            || matches!(parts.buffer.source, Source::Borrowed(Some(_)))
            || parts.root.as_ref().is_some_and(|root| root.ends_slowly())
    }

    /// Whether foreign code may have GPU work on the memory, which must end before this grant does.
    pub fn awaits_foreign_work(&self) -> bool {
        self.buffer().device.defers_work()
            && self.exposure.lock().is_some()
            && !self.foreign_work_done.load(SeqCst)
    }

    fn parts(&self) -> &Parts {
        self.parts.as_ref().expect("set until drop")
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        let awaits_foreign_work = self.awaits_foreign_work();
        let exposure = self.exposure.get_mut().take();
        let Some(parts) = self.parts.take() else { return };
        let listed = parts.buffer.imported_as().map(Key::Ipc);
        for &key in exposure.iter().flat_map(|it| &it.keys).chain(&listed) {
            DIRECTORY.get().remove(key, self.id);
        }
        let lane = exposure.as_ref().and_then(|it| it.lane.clone());
        let end = move || {
            let Parts { buffer, root, lease, receipt, keep_alive } = parts;
            if awaits_foreign_work {
                let _ = buffer.finish_foreign(None, crate::Wait::Yes);
            }
            if exposure.is_some() {
                buffer.conceal();
            }
            drop((buffer, root, lease, receipt));
            if let Some(keep_alive) = keep_alive {
                // The drop above may have queued the closing of a mapping, which must come first.
                REAPER.run(move || drop(keep_alive));
            }
        };
        match lane {
            _ if !awaits_foreign_work => end(),
            Some(lane) => lane.upgrade().after_work(end),
            None => REAPER.run(end),
        }
    }
}

/// Waits until the grants that were dropped have ended. Inside a lane, those are the lane's own.
pub(crate) fn finish_endings() {
    // The reaper's first pass ends them; the second runs what that queued.
    Lane::current().map_or_else(|| REAPER.flush_twice(), |lane| lane.flush());
}

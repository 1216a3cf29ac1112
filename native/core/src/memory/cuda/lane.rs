//! Lanes: where one task has its foreign GPU work, in a process that runs many tasks at once.
//!
//! Outside a lane, a wait for foreign work covers the whole GPU. That would hold one task up for
//! another's work, and break any graph capture under way. Inside a lane it covers the default
//! stream and the side streams that the task has reported.

use std::cell::RefCell;
use std::sync::{Arc, Weak};
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult, CUstreamCaptureStatus as Capture};

use super::event::Event;
use super::gpu::{Gpu, gpu};
use super::library::status;
use super::stream::{LEGACY, Stream};
use crate::memory::Queue;
use crate::memory::fence::{Fence, Position};
use crate::os::locks::{Condvar, Mutex};
use crate::os::threads::WAITERS;
use crate::{PerProcess, Result, unique_id};

/// A GPU's ordinal, and the address of a stream there.
type Place = (u32, u64);

/// One task's streams. Clones are the same lane.
#[derive(Clone, Default)]
pub struct Lane(Arc<(Mutex<State>, Condvar)>);

#[derive(Default)]
struct State {
    /// The side streams that the task is on now.
    current: Vec<Place>,
    /// The end of its work on each side stream that it has left, the latest last.
    left: Vec<(Place, Fence)>,
    /// Whether it has work on a stream that we cannot follow.
    is_lost: bool,
    /// The jobs of `after_work` that have not finished.
    jobs: usize,
}

/// A lane that may have ended. Then it stands for all lanes, since any may have its memory now.
#[derive(Clone, Default)]
pub(crate) struct WeakLane(Weak<(Mutex<State>, Condvar)>);

thread_local!(static CURRENT: RefCell<Option<Lane>> = const { RefCell::new(None) });
static ALL: PerProcess<Lane> = PerProcess::new();

impl Lane {
    /// Runs `calls` inside a lane, or outside all.
    pub fn run<R>(lane: Option<Self>, calls: impl FnOnce() -> R) -> R {
        let outer = CURRENT.replace(lane);
        let result = calls();
        CURRENT.set(outer);
        result
    }

    pub(crate) fn current() -> Option<Self> {
        CURRENT.with_borrow(Clone::clone)
    }

    /// Notes that the task goes from one stream to another. `None` is the default stream.
    ///
    /// # Safety
    /// Both streams are in their GPU's primary context, and are never destroyed.
    pub unsafe fn switch(&self, from: Option<Place>, to: Option<Place>) -> Result<()> {
        let fence = from.map(mark).transpose()?.flatten();
        for lane in [self, ALL.get()] {
            let mut state = lane.0.0.lock();
            if let Some(index) = state.current.iter().position(|&it| Some(it) == from) {
                state.current.remove(index);
            }
            if let Some((from, fence)) = from.zip(fence.clone()) {
                state.left.retain(|(place, _)| *place != from);
                state.left.push((from, fence));
            }
            state.current.extend(to);
        }
        Ok(())
    }

    /// Notes that the task has work on a stream. Unless it is one that the lane follows, every
    /// wait covers the whole GPU from now on.
    pub fn expect_work_on(&self, place: Place) {
        if place.1 > LEGACY && !self.0.0.lock().current.contains(&place) {
            [self, ALL.get()].iter().for_each(|lane| lane.0.0.lock().is_lost = true);
        }
    }

    /// The stream that the task is on now.
    pub fn stream(&self, ordinal: u32) -> u64 {
        self.0.0.lock().current.iter().rfind(|it| it.0 == ordinal).map_or(LEGACY, |it| it.1)
    }

    /// Whether the task has been on a side stream that the lane follows.
    pub fn has_side_work(&self) -> bool {
        let state = self.0.0.lock();
        !(state.current.is_empty() && state.left.is_empty())
    }

    /// Waits for the work on those streams.
    pub fn finish_side_work(&self) -> Result<()> {
        self.side_fences(None)?.iter().try_for_each(|(_, fence)| fence.wait())
    }

    /// The task's last stream, made to follow all its work on a GPU, unless only a wait can do that.
    pub(crate) fn join(&self, gpu: &'static Gpu) -> Result<Option<Stream>> {
        let Some(fences) = self.fences(gpu)? else { return Ok(None) };
        let &((_, address), _) = fences.last().expect("the default stream has one");
        if is_capturing(gpu, address)? {
            return Ok(None);
        }
        let stream = Stream::wrap(gpu, address as usize, false);
        fences.iter().try_for_each(|(_, fence)| stream.after(fence)).map(|()| Some(stream))
    }

    /// Runs `job` inside this lane, on a thread where its wait for the GPU delays no other lane.
    pub(crate) fn after_work(self, job: impl FnOnce() + Send + 'static) {
        self.0.0.lock().jobs += 1;
        WAITERS.run(move || {
            Self::run(Some(self.clone()), job);
            self.0.0.lock().jobs -= 1;
            self.0.1.notify_all();
        });
    }

    /// Waits for those jobs.
    pub(crate) fn flush(&self) {
        let mut state = self.0.0.lock();
        while state.jobs > 0 {
            self.0.1.wait(&mut state);
        }
    }

    pub(crate) fn downgrade(&self) -> WeakLane {
        WeakLane(Arc::downgrade(&self.0))
    }

    /// The ends of all the task's work on a GPU, if they are known.
    fn fences(&self, gpu: &'static Gpu) -> Result<Option<Vec<(Place, Fence)>>> {
        if self.0.0.lock().is_lost {
            return Ok(None);
        }
        // The default stream cannot be used while a stream that it waits for is being captured.
        let default = loop {
            match mark((gpu.ordinal, LEGACY))? {
                Some(fence) => break ((gpu.ordinal, LEGACY), fence),
                None => std::thread::sleep(Duration::from_millis(1)),
            }
        };
        Ok(Some([vec![default], self.side_fences(Some(gpu.ordinal))?].concat()))
    }

    fn side_fences(&self, ordinal: Option<u32>) -> Result<Vec<(Place, Fence)>> {
        let state = self.0.0.lock();
        let (mut fences, current) = (state.left.clone(), state.current.clone());
        drop(state);
        for place in current {
            fences.extend(mark(place)?.map(|fence| (place, fence)));
        }
        fences.retain(|(place, _)| ordinal.is_none_or(|it| it == place.0));
        Ok(fences)
    }
}

impl WeakLane {
    pub fn upgrade(&self) -> Lane {
        self.0.upgrade().map_or_else(|| ALL.get().clone(), Lane)
    }

    /// The lane for memory that both have used.
    pub fn with(self, other: Self) -> Self {
        if self.0.ptr_eq(&other.0) { self } else { Self::default() }
    }
}

/// Waits for the foreign work of this thread's lane or, without one, for the whole GPU.
pub(super) fn finish(gpu: &'static Gpu) -> Result<()> {
    match Lane::current().map(|lane| lane.fences(gpu)).transpose()?.flatten() {
        Some(fences) => fences.iter().try_for_each(|(_, fence)| fence.wait()),
        None => gpu.wait_until_idle(),
    }
}

/// A fence for a stream's work so far. There is none during a capture, when nothing is queued.
fn mark((ordinal, address): Place) -> Result<Option<Fence>> {
    let gpu = gpu(ordinal)?;
    if is_capturing(gpu, address)? {
        return Ok(None);
    }
    // SAFETY: a lane's streams are never destroyed, and the context has just been bound.
    let event = unsafe { Event::record(gpu, address as sys::CUstream)? };
    // If a capture has begun meanwhile, it may have the event, and to wait for that would break it.
    let fence = Fence::new(Position { queue: unique_id(), sequence: 0 }, event);
    Ok((!is_capturing(gpu, address)?).then_some(fence))
}

fn is_capturing(gpu: &Gpu, address: u64) -> Result<bool> {
    gpu.bind()?;
    let mut capture = Capture::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: a lane's streams are never destroyed, and the pointer is to a local.
    let status = unsafe { status!(cuStreamIsCapturing(address as sys::CUstream, &mut capture)) };
    Ok(status == CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
        || capture != Capture::CU_STREAM_CAPTURE_STATUS_NONE)
}

//! The native side of `gpu_mat.Channel`: its two kinds of link, whose waits release the GIL.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gpu_mat_core::{Delivery, Handle, Mode, OpenOptions, Promise, Reason, Reference, Result, Role};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

use crate::handles::open_handle;
use crate::mat::Mat;
use crate::runtime::{
    self, OrRaise, deadline, node, resolve, site, soon, wait_for, with_room_until,
};
use crate::{message, protocols};

/// The least time that an exchange with the channel's process gets, whatever the caller's timeout.
const LEAST_MS: u64 = 100;

/// The shape and type of a whole buffer of the channel with this address.
#[pyfunction]
pub fn describe_channel<'py>(
    py: Python<'py>,
    address: &[u8],
) -> PyResult<(Bound<'py, PyTuple>, &'static str)> {
    let address = Handle::parse(address).or_raise()?;
    Ok((PyTuple::new(py, address.layout().shape())?, address.layout().dtype().python_name()))
}

#[pyclass(frozen, module = "gpu_mat._native")]
pub struct Publisher {
    link: gpu_mat_core::Publisher,
    socket_dir: Option<PathBuf>,
}

#[pymethods]
impl Publisher {
    #[new]
    fn new(
        py: Python<'_>,
        address: &[u8],
        timeout_ms: Option<u64>,
        socket_dir: Option<PathBuf>,
    ) -> PyResult<Self> {
        let (address, deadline) = (Handle::parse(address).or_raise()?, exchange(timeout_ms));
        let link = resolve(py, node()?.publisher(address, site(socket_dir.clone()), deadline))?;
        Ok(Self { link: link.or_raise()?, socket_dir })
    }

    /// The slot and its mat.
    fn loan(&self, py: Python<'_>, timeout_ms: Option<u64>) -> PyResult<(u32, Mat)> {
        let node = node()?;
        if let Some((slot, mat)) =
            self.link.take_spare(|it| node.open_now(it, false).ok()).or_raise()?
        {
            return Ok((slot, Mat::new(mat)));
        }
        // The channel answers at the timeout, so this one is only for a channel that is stopped.
        let limit = deadline(timeout_ms.map(|ms| ms + LEAST_MS));
        let mut request = self.link.request(timeout_ms).or_raise()?;
        let (slot, handle) =
            wait_for(py, limit, |until| request.wait(until))?.ok_or_else(silent).or_raise()?;
        let mat = open_handle(py, handle, at_least(limit), self.socket_dir.clone())?;
        request.keep(&mat.reference).or_raise()?;
        Ok((slot, Mat::new(mat)))
    }

    /// Gives the slot that was published, and whether the channel can read all of it yet.
    fn publish(
        &self,
        frame: &Bound<'_, PyAny>,
        meta: &Bound<'_, PyAny>,
        stream: Option<u64>,
        timeout_ms: Option<u64>,
    ) -> PyResult<(u32, bool)> {
        let (py, node, message) = (frame.py(), node()?, message::dump_plain(meta)?);
        let publish = |view: &gpu_mat_core::Mat| {
            let slot = self.link.slot_of(view).or_raise()?;
            let (stream, deadline) =
                (runtime::stream(py, stream, view.reference.device())?, exchange(timeout_ms));
            let finished =
                soon(py, |wait| node.finish_writing(view, stream.as_ref(), deadline, wait));
            resolve(py, finished.or_raise()?)?.or_raise()?;
            Ok((slot, self.link.publish(view, message).or_raise()?))
        };
        if let Ok(mat) = frame.cast::<Mat>() {
            return publish(&mat.get().anchor()?.0);
        }
        let array = protocols::import(frame, stream)?;
        let place = || (array.address, array.layout.clone());
        let device = array.device;
        // SAFETY: `array` keeps the memory until after the release below, and nothing writes to it.
        let borrow = |wait| unsafe { node.borrow_array(place(), device, wait) };
        let view = soon(py, borrow).or_raise()?;
        let published = publish(&view);
        let stream = runtime::stream(py, stream, array.device).unwrap_or(None);
        _ = soon(py, |wait| node.release(&view.reference, stream.as_ref(), wait).map(drop));
        published
    }

    /// Waits until the channel can read all that was published.
    fn flush(&self, py: Python<'_>, timeout_ms: Option<u64>) -> PyResult<()> {
        let flush = |until| self.link.flush(until).map(|done| done.then_some(()));
        wait_for(py, exchange(timeout_ms), flush)?.ok_or_else(silent).or_raise()
    }

    fn close(&self) {
        self.link.close();
    }
}

#[pyclass(frozen, module = "gpu_mat._native")]
pub struct Subscriber {
    link: gpu_mat_core::Subscriber,
    socket_dir: Option<PathBuf>,
    /// Locked only under the GIL, so never across a fork.
    arrival: Mutex<Arrival>,
}

/// A frame that has come and is not open yet. It waits here, where neither Ctrl-C nor a timeout can
/// lose it.
#[derive(Default)]
struct Arrival {
    frame: Option<Arc<Delivery>>,
    /// Set while the channel's node is being asked for it, and nobody waits for the answer.
    opening: Option<Promise<Reference>>,
}

impl Subscriber {
    fn arrival(&self) -> MutexGuard<'_, Arrival> {
        self.arrival.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Opens the frame's handle, or goes on with an open that an earlier call has begun.
    fn resume_open(
        &self,
        py: Python<'_>,
        handle: &Handle,
        deadline: Option<Instant>,
    ) -> PyResult<Result<Reference>> {
        let (node, mut opening) = (node()?, self.arrival().opening.take());
        if opening.is_none() {
            match node.open_now(handle, false) {
                Err(error) if error.reason == Reason::WouldBlock => {}
                opened => return Ok(opened),
            }
            let options =
                OpenOptions { site: site(self.socket_dir.clone()), ..OpenOptions::default() };
            opening = Some(node.open(handle.clone(), options));
        }
        let opened = wait_for(py, deadline, |until| {
            let outcome =
                opening.take().map(|it| it.wait_until(until.or_else(|| Some(Instant::now()))));
            Ok(outcome.and_then(|it| it.map_err(|unresolved| opening = Some(unresolved)).ok()))
        });
        self.arrival().opening = opening;
        Ok(opened?.unwrap_or_else(|| Err(silent())))
    }
}

/// A frame, its `seq` and `skipped`, and the message that is its `meta`.
type Opened<'py> = (Mat, u64, u64, Bound<'py, PyBytes>);

#[pymethods]
impl Subscriber {
    #[new]
    fn new(
        py: Python<'_>,
        address: &[u8],
        wanted: (bool, NonZeroU32),
        timeout_ms: Option<u64>,
        socket_dir: Option<PathBuf>,
    ) -> PyResult<Self> {
        let (is_latest, max_held) = wanted;
        let mode = if is_latest { Mode::Latest } else { Mode::Every };
        let (address, role) =
            (Handle::parse(address).or_raise()?, Role::Subscriber { mode, max_held });
        let attached =
            node()?.subscriber(address, role, site(socket_dir.clone()), exchange(timeout_ms));
        Ok(Self { link: resolve(py, attached)?.or_raise()?, socket_dir, arrival: Mutex::default() })
    }

    /// Whether a frame has come in time.
    fn wait(&self, py: Python<'_>, timeout_ms: Option<u64>) -> PyResult<bool> {
        self.link.check().or_raise()?;
        if self.arrival().frame.is_some() {
            return Ok(true);
        }
        let frame = wait_for(py, deadline(timeout_ms), |until| self.link.receive(until))?;
        Ok(frame.map(|frame| self.arrival().frame = Some(Arc::new(frame))).is_some())
    }

    /// Opens the frame that has come. After a failure it is still there.
    fn open<'py>(&self, py: Python<'py>, timeout_ms: Option<u64>) -> PyResult<Opened<'py>> {
        let gone = || Reason::Closed.because("this end of the channel has been closed");
        let frame = self.arrival().frame.clone().ok_or_else(gone).or_raise()?;
        let handle = Handle::parse(&frame.handle).or_raise()?;
        let deadline = exchange(timeout_ms);
        let reference = with_room_until(py, deadline, || self.resume_open(py, &handle, deadline))?;
        let mat = gpu_mat_core::Mat { reference, layout: handle.layout().clone() };
        self.arrival().frame = None;
        let message = frame.meta.message.as_ref().map_or(&[][..], |bytes| bytes);
        Ok((Mat::new(mat), frame.seq, frame.skipped, PyBytes::new(py, message)))
    }

    /// Revokes the frame that has come, or it would count against `max_held` for good.
    fn give_up(&self) -> PyResult<()> {
        let (node, frame) = (node()?, self.arrival().frame.take());
        if let Some(handle) = frame.and_then(|frame| Handle::parse(&frame.handle).ok()) {
            drop(node.revoke(handle, site(self.socket_dir.clone()), None));
        }
        Ok(())
    }

    /// Who holds the frames, if that is why none comes and the channel says so in time. Once it has
    /// answered, any frame that was asked for and was waiting has come.
    fn explain(&self, py: Python<'_>) -> PyResult<Option<String>> {
        Ok(resolve(py, self.link.explain(deadline(Some(LEAST_MS))).or_raise()?)?.unwrap_or(None))
    }

    fn close(&self) {
        *self.arrival() = Arrival::default();
        self.link.close();
    }
}

fn exchange(timeout_ms: Option<u64>) -> Option<Instant> {
    at_least(deadline(timeout_ms))
}

fn at_least(deadline: Option<Instant>) -> Option<Instant> {
    deadline.map(|it| it.max(Instant::now() + Duration::from_millis(LEAST_MS)))
}

fn silent() -> gpu_mat_core::Error {
    Reason::Timeout.because("the channel's node did not answer in time: it may be stopped")
}

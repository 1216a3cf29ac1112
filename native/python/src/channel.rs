//! The native side of `gpu_mat.Channel`: its two kinds of link, whose waits release the GIL.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gpu_mat_core::{Delivery, Handle, Mode, Reason, Role};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

use crate::handles::open_handle;
use crate::mat::Mat;
use crate::runtime::{self, OrRaise, deadline, node, resolve, site, soon, wait_for};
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
        // SAFETY: `array` keeps the memory until after the release below, and nothing writes to it.
        let view = unsafe { node.borrow_array(array.address, array.layout.clone(), array.device) }
            .or_raise()?;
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
    /// A frame that has come and is not open yet. It waits here, where Ctrl-C cannot lose it. Locked
    /// only under the GIL, so never across a fork.
    arrived: Mutex<Option<Arc<Delivery>>>,
}

impl Subscriber {
    fn arrived(&self) -> MutexGuard<'_, Option<Arc<Delivery>>> {
        self.arrived.lock().unwrap_or_else(PoisonError::into_inner)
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
        Ok(Self { link: resolve(py, attached)?.or_raise()?, socket_dir, arrived: Mutex::default() })
    }

    /// Whether a frame has come in time.
    fn wait(&self, py: Python<'_>, timeout_ms: Option<u64>) -> PyResult<bool> {
        if self.arrived().is_some() {
            return Ok(true);
        }
        let frame = wait_for(py, deadline(timeout_ms), |until| self.link.receive(until))?;
        Ok(frame.map(|frame| *self.arrived() = Some(Arc::new(frame))).is_some())
    }

    /// Opens the frame that has come. After a failure it is still there.
    fn open<'py>(&self, py: Python<'py>, timeout_ms: Option<u64>) -> PyResult<Opened<'py>> {
        let gone = || Reason::Closed.because("this end of the channel has been closed");
        let frame = self.arrived().clone().ok_or_else(gone).or_raise()?;
        let handle = Handle::parse(&frame.handle).or_raise()?;
        let mat = open_handle(py, handle, exchange(timeout_ms), self.socket_dir.clone())?;
        *self.arrived() = None;
        let message = frame.meta.message.as_ref().map_or(&[][..], |bytes| bytes);
        Ok((Mat::new(mat), frame.seq, frame.skipped, PyBytes::new(py, message)))
    }

    /// Revokes the frame that has come, or it would count against `max_held` for good.
    fn give_up(&self) -> PyResult<()> {
        let (node, frame) = (node()?, self.arrived().take());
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
        *self.arrived() = None;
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

//! The native side of `share`, `open` and `revoke`, which pass mats between processes as handles.

use std::path::PathBuf;
use std::time::Instant;

use gpu_mat_core::{Handle, OpenOptions, Reason};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::mat::Mat;
use crate::runtime::{OrRaise, deadline, node, resolve, site, with_room_until};
use crate::sharing::{Offer, Source, share_then};

#[pyfunction]
pub fn share<'py>(
    array: &Bound<'py, PyAny>,
    offer: Offer,
    socket_dir: Option<PathBuf>,
) -> PyResult<Bound<'py, PyBytes>> {
    let (py, source) = (array.py(), Source::of(array, &offer)?);
    share_then(py, &[source], &offer, socket_dir, |handles| {
        Ok(PyBytes::new(py, handles[0].bytes()))
    })
}

#[pyfunction]
pub fn open(
    py: Python<'_>,
    handle: &[u8],
    timeout_ms: Option<u64>,
    socket_dir: Option<PathBuf>,
) -> PyResult<Mat> {
    open_handle(py, Handle::parse(handle).or_raise()?, deadline(timeout_ms), socket_dir)
        .map(Mat::new)
}

pub fn open_handle(
    py: Python<'_>,
    handle: Handle,
    deadline: Option<Instant>,
    socket_dir: Option<PathBuf>,
) -> PyResult<gpu_mat_core::Mat> {
    let node = node()?;
    let reference = match node.open_now(&handle, false) {
        Err(error) if error.reason == Reason::WouldBlock => {
            // The open counts only once it is confirmed, so Ctrl-C does not use up the handle.
            let options = OpenOptions { deadline, provisional: true, site: site(socket_dir) };
            let attempt = || resolve(py, node.open(handle.clone(), options.clone()));
            let opened = with_room_until(py, deadline, attempt)?;
            node.confirm(&opened).map(|()| opened).or_raise()?
        }
        opened => opened.or_raise()?,
    };
    Ok(gpu_mat_core::Mat { reference, layout: handle.layout().clone() })
}

#[pyfunction]
pub fn revoke(
    py: Python<'_>,
    handle: &[u8],
    timeout_ms: Option<u64>,
    socket_dir: Option<PathBuf>,
) -> PyResult<()> {
    let handle = Handle::parse(handle).or_raise()?;
    resolve(py, node()?.revoke(handle, site(socket_dir), deadline(timeout_ms)))?.or_raise()
}

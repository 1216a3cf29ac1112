//! The native side of `share`, `open` and `revoke`, which pass mats between processes as handles.

use std::num::NonZeroU32;
use std::path::PathBuf;

use gpu_mat_core::{Access, Handle, Memory, OpenOptions, Reason, ShareOptions, Site, Terms};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::mat::{self, Mat};
use crate::protocols;
use crate::runtime::{self, OrRaise, deadline, node, resolve, soon, with_room_until};

/// The name has no `@`, so no BEAM takes it for a node's.
fn site(socket_dir: Option<PathBuf>) -> Site {
    Site { name: "python".into(), socket_dir }
}

#[pyfunction]
pub fn share<'py>(
    array: &Bound<'py, PyAny>,
    terms: (bool, Option<NonZeroU32>, Option<u64>, bool),
    stream: Option<u64>,
    timeout_ms: Option<u64>,
    socket_dir: Option<PathBuf>,
) -> PyResult<Bound<'py, PyBytes>> {
    let (py, node, (write, opens, ttl_ms, moved)) = (array.py(), node()?, terms);
    let access = if write { Access::Write } else { Access::Read };
    let deadline = deadline(timeout_ms);
    let issue = |mat: &gpu_mat_core::Mat| {
        let options = ShareOptions {
            terms: Terms { access, opens, ttl_ms, moved, tags: Vec::new() },
            copy: Some(Memory::Default),
            site: site(socket_dir.clone()),
            stream: runtime::stream(py, stream, mat.reference.device())?,
            receipt: None,
            deadline,
        };
        let attempt = || match soon(py, |wait| node.share(mat, &options, wait)) {
            Ok(promise) => resolve(py, promise),
            Err(error) => Ok(Err(error)),
        };
        with_room_until(py, deadline, attempt).map(|handle| (handle, options.stream))
    };
    let (handle, _) = match array.cast::<Mat>() {
        Ok(mat) if moved => mat.get().give_up(|anchor| issue(&anchor.0))?,
        Ok(mat) => issue(&mat.get().anchor()?.0)?,
        Err(_) => match protocols::import(array, stream)? {
            // An empty array may have a null address, so share a new empty mat instead.
            empty if empty.layout.bytes() == 0 => {
                issue(&mat::allocate(py, &empty.layout, empty.device, Memory::Default)?)?
            }
            array => {
                // SAFETY: `array` keeps the memory until after the release. Foreign memory is
                // only ever the source of a copy.
                let mat =
                    unsafe { node.borrow_array(array.address, array.layout.clone(), array.device) }
                        .or_raise()?;
                let issued = issue(&mat);
                let release =
                    |stream| soon(py, |wait| node.release(&mat.reference, stream, wait).map(drop));
                release(issued.as_ref().ok().and_then(|(_, stream)| stream.as_ref()))
                    .or_else(|_| release(None))
                    .or_raise()?;
                issued?
            }
        },
    };
    Ok(PyBytes::new(py, handle.bytes()))
}

#[pyfunction]
pub fn open(
    py: Python<'_>,
    handle: &[u8],
    timeout_ms: Option<u64>,
    socket_dir: Option<PathBuf>,
) -> PyResult<Mat> {
    let handle = Handle::parse(handle).or_raise()?;
    let node = node()?;
    let reference = match node.open_now(&handle, false) {
        Err(error) if error.reason == Reason::WouldBlock => {
            // The open counts only once it is confirmed, so Ctrl-C does not use up the handle.
            let (deadline, site) = (deadline(timeout_ms), site(socket_dir));
            let options = OpenOptions { deadline, provisional: true, site };
            let attempt = || resolve(py, node.open(handle.clone(), options.clone()));
            let opened = with_room_until(py, deadline, attempt)?;
            node.confirm(&opened).map(|()| opened).or_raise()?
        }
        opened => opened.or_raise()?,
    };
    Ok(Mat::new(gpu_mat_core::Mat { reference, layout: handle.layout().clone() }))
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

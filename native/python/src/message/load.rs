//! Reads a message: checks it, opens its handles provisionally, builds the value, and only then
//! makes the opens final.

use std::path::PathBuf;
use std::slice::Iter;

use gpu_mat_core::{Handle, OpenOptions};
use gpu_mat_message::{Reader, Token, duplicate_key, scan};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};

use crate::mat::Mat;
use crate::runtime::{OrRaise, deadline, node, resolve, site, with_room_until};

/// The value, and the mats in it.
#[pyfunction]
pub fn loads_with_mats<'py>(
    py: Python<'py>,
    data: &[u8],
    timeout_ms: Option<u64>,
    socket_dir: Option<PathBuf>,
) -> PyResult<(Bound<'py, PyAny>, Vec<Bound<'py, Mat>>)> {
    let handles = scan(data).or_raise()?.into_iter().map(Handle::parse);
    let handles = handles.collect::<Result<Vec<_>, _>>().or_raise()?;
    if handles.is_empty() {
        return Ok((build(py, &mut Reader(data), &mut [].iter())?, Vec::new()));
    }
    let (node, deadline) = (node()?, deadline(timeout_ms));
    let options = OpenOptions { deadline, provisional: true, site: site(socket_dir) };
    let attempt = || resolve(py, node.open_all(&handles, options.clone()));
    let opened = with_room_until(py, deadline, attempt)?;
    let mats = opened.iter().zip(&handles).map(|(reference, handle)| {
        let (reference, layout) = (reference.clone(), handle.layout().clone());
        Bound::new(py, Mat::new(gpu_mat_core::Mat { reference, layout }))
    });
    let mats = mats.collect::<PyResult<Vec<_>>>()?;
    let built = build(py, &mut Reader(data), &mut mats.iter());
    match built.and_then(|value| py.check_signals().map(|()| value)) {
        Ok(value) => {
            opened.iter().try_for_each(|reference| node.confirm(reference)).or_raise()?;
            Ok((value, mats))
        }
        Err(error) => resolve(py, node.give_back(&opened, deadline)).and(Err(error)),
    }
}

/// `scan` has passed the message, which bounds the recursion and the lengths.
fn build<'py>(
    py: Python<'py>,
    reader: &mut Reader<'_>,
    mats: &mut Iter<'_, Bound<'py, Mat>>,
) -> PyResult<Bound<'py, PyAny>> {
    let mut items = |reader: &mut Reader<'_>, len| {
        (0..len).map(|_| build(py, reader, mats)).collect::<PyResult<Vec<_>>>()
    };
    match reader.token().or_raise()? {
        Token::Nil => Ok(py.None().into_bound(py)),
        Token::Bool(value) => value.into_bound_py_any(py),
        Token::Signed(value) => value.into_bound_py_any(py),
        Token::Unsigned(value) => value.into_bound_py_any(py),
        Token::Float(value) => value.into_bound_py_any(py),
        Token::Text(value) => Ok(PyString::from_bytes(py, value)?.into_any()),
        Token::Bytes(value) => Ok(PyBytes::new(py, value).into_any()),
        Token::List(len) => Ok(PyList::new(py, items(reader, len)?)?.into_any()),
        Token::Tuple(len, mut inner) => Ok(PyTuple::new(py, items(&mut inner, len)?)?.into_any()),
        Token::Handle(_) => Ok(mats.next().expect("one for each handle").clone().into_any()),
        Token::Map(len) => {
            let dict = PyDict::new(py);
            for _ in 0..len {
                dict.set_item(build(py, reader, mats)?, build(py, reader, mats)?)?;
            }
            if dict.len() < len {
                return Err(duplicate_key()).or_raise();
            }
            Ok(dict.into_any())
        }
    }
}

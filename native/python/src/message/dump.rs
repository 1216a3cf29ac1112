//! Writes a message. The whole value is checked and written first, with gaps for the handles, so
//! that nothing is shared unless all of it can be sent.

use std::path::PathBuf;

use gpu_mat_core::Handle;
use gpu_mat_message::{BAD_KEY, HANDLE, HANDLE_BYTES, HEADER_BYTES, Limit, TUPLE};
use pyo3::exceptions::{PyBufferError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{
    PyBool, PyByteArray, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple,
};
use rmp::Marker;
use rmp::encode::{self, ByteBuf};

use crate::mat::Mat;
use crate::runtime::Error;
use crate::sharing::{Offer, Source, share_then};

const STEPS_IN_ERRORS: usize = 12;
const CHARACTERS_OF_A_STEP: usize = 40;
const NO_ARRAYS: &str = "a frame's meta goes to any number of subscribers, so it cannot hold an \
    array: send its tolist(), or the bytes of a handle from gpu_mat.share";

#[pyfunction]
pub fn dumps<'py>(
    value: &Bound<'py, PyAny>,
    offer: Offer,
    socket_dir: Option<PathBuf>,
) -> PyResult<Bound<'py, PyBytes>> {
    let Draft { outline, sources, .. } = Draft::of(value, &offer)?;
    outline.finish(value.py(), &sources, &offer, socket_dir)
}

/// The message for a value that has no arrays.
pub fn dump_plain(value: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
    let mut draft = Draft::default();
    match draft.value(value, Place { offer: None, depth: 0, is_key: false }) {
        Ok(()) if draft.outline.gaps.is_empty() => Ok(draft.outline.bytes.into_vec()),
        Ok(()) => Ok(draft.outline.fill(&[]).into_vec()),
        Err(error) => Err(locate(value.py(), error, &draft.failed_at)),
    }
}

/// What cannot be written before the handles are known. A tuple's header has its size in bytes.
enum Gap {
    Handle,
    TupleStart,
    TupleEnd,
}

/// A message without its handles. Writing to a `ByteBuf` cannot fail.
#[derive(Default)]
pub struct Outline {
    bytes: ByteBuf,
    /// Each with its position in `bytes`.
    gaps: Vec<(usize, Gap)>,
}

/// An outline that is being written, and the arrays for its gaps.
#[derive(Default)]
pub struct Draft<'py> {
    pub outline: Outline,
    pub sources: Vec<Source<'py>>,
    values: usize,
    /// At least the size of the finished message.
    size: usize,
    /// After an error, the keys and indices that lead to its cause, the last one first.
    failed_at: Vec<String>,
}

#[derive(Clone, Copy)]
struct Place<'a> {
    /// `None` where arrays cannot be sent.
    offer: Option<&'a Offer>,
    depth: usize,
    is_key: bool,
}

impl Place<'_> {
    fn inside(self) -> PyResult<Self> {
        check(Limit::Depth, self.depth + 1).map(|()| Self { depth: self.depth + 1, ..self })
    }
}

fn check(limit: Limit, amount: usize) -> PyResult<()> {
    limit.check(amount).map_err(PyValueError::new_err)
}

impl<'py> Draft<'py> {
    pub fn of(value: &Bound<'py, PyAny>, offer: &Offer) -> PyResult<Self> {
        let mut draft = Self::default();
        match draft.value(value, Place { offer: Some(offer), depth: 0, is_key: false }) {
            Ok(()) => Ok(draft),
            Err(error) => Err(locate(value.py(), error, &draft.failed_at)),
        }
    }

    fn value(&mut self, value: &Bound<'py, PyAny>, place: Place<'_>) -> PyResult<()> {
        static PLAIN: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        if self.scalar(value)? {
            return Ok(());
        }
        if let Ok(tuple) = value.cast::<PyTuple>() {
            check(Limit::Tuple, tuple.len())?;
            self.gap(Gap::TupleStart);
            self.items(tuple, place)?;
            self.gap(Gap::TupleEnd);
            return Ok(());
        }
        // Lists and dicts are copied, because an array's library may run code that changes them.
        if let Ok(list) = value.cast::<PyList>() {
            check(Limit::Values, list.len())?;
            return self.no_key(place)?.items(&list.to_tuple(), place);
        }
        if let Ok(dict) = value.cast_exact::<PyDict>() {
            return self.no_key(place)?.pairs(&dict.copy()?, place);
        }
        if value.is_instance_of::<Mat>() {
            return self.no_key(place)?.array(value, place);
        }
        let plain = PLAIN.import(value.py(), "gpu_mat._values", "plain")?;
        match plain.call1((value,))?.extract()? {
            (array, true) => self.no_key(place)?.array(&array, place),
            (other, false) => self.value(&other, place),
        }
    }

    /// Returns false if the value is no scalar.
    fn scalar(&mut self, value: &Bound<'py, PyAny>) -> PyResult<bool> {
        if let Ok(text) = value.cast::<PyString>() {
            let text = text.to_str().map_err(|_| {
                PyValueError::new_err("the str has a lone surrogate, which UTF-8 lacks: send bytes")
            })?;
            _ = encode::write_str(self.count(text.len())?, text);
        } else if value.is_none() {
            _ = encode::write_nil(self.count(0)?);
        } else if let Ok(flag) = value.cast::<PyBool>() {
            _ = encode::write_bool(self.count(0)?, flag.is_true());
        } else if value.is_instance_of::<PyInt>() {
            let too_big = |_| PyValueError::new_err("the integer has more than 64 bits");
            match value.extract() {
                Ok(number) => _ = encode::write_sint(self.count(0)?, number),
                Err(_) => _ = encode::write_uint(self.count(0)?, value.extract().map_err(too_big)?),
            }
        } else if let Ok(number) = value.cast::<PyFloat>() {
            _ = encode::write_f64(self.count(0)?, number.value());
        } else if let Ok(bytes) = value.cast::<PyBytes>() {
            _ = encode::write_bin(self.count(bytes.as_bytes().len())?, bytes.as_bytes());
        } else if let Ok(bytes) = value.cast::<PyByteArray>() {
            _ = encode::write_bin(self.count(bytes.len())?, &bytes.to_vec());
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn items(&mut self, items: &Bound<'py, PyTuple>, place: Place<'_>) -> PyResult<()> {
        let place = place.inside()?;
        _ = encode::write_array_len(self.count(0)?, items.len() as u32);
        items.iter().enumerate().try_for_each(|(index, item)| {
            self.value(&item, place).inspect_err(|_| {
                self.failed_at.extend((!place.is_key).then(|| index.to_string()));
            })
        })
    }

    fn pairs(&mut self, dict: &Bound<'py, PyDict>, place: Place<'_>) -> PyResult<()> {
        let place = place.inside()?;
        _ = encode::write_map_len(self.count(0)?, dict.len() as u32);
        dict.iter().try_for_each(|(key, value)| {
            self.value(&key, Place { is_key: true, ..place })?;
            self.value(&value, place).inspect_err(|_| {
                self.failed_at
                    .push(format!("{key:?}").chars().take(CHARACTERS_OF_A_STEP).collect());
            })
        })?;
        if !dict
            .iter()
            .all(|(key, _)| key.is_instance_of::<PyString>() || key.is_instance_of::<PyInt>())
        {
            dict.py().import("gpu_mat._values")?.call_method1("check_keys", (dict,))?;
        }
        Ok(())
    }

    fn array(&mut self, array: &Bound<'py, PyAny>, place: Place<'_>) -> PyResult<()> {
        self.count(HANDLE_BYTES)?;
        self.sources
            .push(Source::of(array, place.offer.ok_or_else(|| PyTypeError::new_err(NO_ARRAYS))?)?);
        self.gap(Gap::Handle);
        Ok(())
    }

    fn no_key(&mut self, place: Place<'_>) -> PyResult<&mut Self> {
        if place.is_key { Err(PyTypeError::new_err(BAD_KEY)) } else { Ok(self) }
    }

    /// Counts a value against the limits, and gives the buffer to write it to.
    fn count(&mut self, contents: usize) -> PyResult<&mut ByteBuf> {
        self.values += 1;
        self.size += HEADER_BYTES + contents;
        check(Limit::Values, self.values)?;
        check(Limit::Bytes, self.size).map(|()| &mut self.outline.bytes)
    }

    fn gap(&mut self, gap: Gap) {
        self.outline.gaps.push((self.outline.bytes.as_slice().len(), gap));
    }
}

impl Outline {
    /// Shares the arrays, and gives the message.
    pub fn finish<'py>(
        &self,
        py: Python<'py>,
        sources: &[Source<'py>],
        offer: &Offer,
        socket_dir: Option<PathBuf>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        share_then(py, sources, offer, socket_dir, |handles| {
            Ok(match self.gaps[..] {
                [] => PyBytes::new(py, self.bytes.as_slice()),
                _ => PyBytes::new(py, self.fill(handles).as_slice()),
            })
        })
    }

    fn fill(&self, handles: &[Handle]) -> ByteBuf {
        const TUPLE_HEADER: usize = 6;
        let (draft, mut handles) = (self.bytes.as_slice(), handles.iter());
        let mut message = ByteBuf::with_capacity(draft.len() + 256 * handles.len());
        let (mut copied, mut tuples) = (0, Vec::new());
        for (position, gap) in &self.gaps {
            let bytes = message.as_mut_vec();
            bytes.extend(&draft[std::mem::replace(&mut copied, *position)..*position]);
            match gap {
                Gap::Handle => {
                    let handle = handles.next().expect("one for each source").bytes();
                    _ = encode::write_ext_meta(&mut message, handle.len() as u32, HANDLE);
                    message.as_mut_vec().extend(handle);
                }
                Gap::TupleStart => {
                    tuples.push(bytes.len());
                    bytes.extend([Marker::Ext32.to_u8(), 0, 0, 0, 0, TUPLE as u8]);
                }
                Gap::TupleEnd => {
                    let start = tuples.pop().expect("an end follows its start");
                    let size = (bytes.len() - start - TUPLE_HEADER) as u32;
                    bytes[start + 1..start + 5].copy_from_slice(&size.to_be_bytes());
                }
            }
        }
        message.as_mut_vec().extend(&draft[copied..]);
        message
    }
}

/// Says where in the value an error arose. An exception of another library's own type gets a note,
/// since its arguments are unknown.
fn locate(py: Python<'_>, error: PyErr, path: &[String]) -> PyErr {
    let steps: String =
        path.iter().rev().take(STEPS_IN_ERRORS).map(|it| format!("[{it}]")).collect();
    let more = if path.len() > STEPS_IN_ERRORS { "..." } else { "" };
    let (place, cause) = (format!("cannot send value{steps}{more}"), error.value(py));
    let kind = cause.get_type();
    let plain = [
        py.get_type::<PyTypeError>(),
        py.get_type::<PyValueError>(),
        py.get_type::<PyBufferError>(),
    ];
    let located = || -> PyResult<Bound<'_, PyAny>> {
        if plain.iter().any(|it| it.is(&kind)) {
            kind.call1((format!("{place}: {cause}"),))
        } else if cause.is_instance_of::<Error>() {
            let message = format!("{place}: {}", cause.getattr("message")?);
            kind.call1((cause.getattr("reason")?, message, cause.getattr("cuda_code")?))
        } else {
            cause.call_method1("add_note", (&place,)).map(|_| cause.clone().into_any())
        }
    };
    located().map_or_else(|failure| failure, PyErr::from_value)
}

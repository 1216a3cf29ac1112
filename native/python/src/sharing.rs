//! Shares any number of mats and other libraries' arrays, all or nothing.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;

use gpu_mat_core::{
    Access, Device, Handle, Memory, Reason, Reference, ShareOptions, Stream, Terms, Wait,
};
use pyo3::prelude::*;

use crate::anchor::Anchor;
use crate::mat::Mat;
use crate::protocols::{self, Array};
use crate::runtime::{
    self, OrRaise, blocking, deadline, node, resolve, site, soon, with_room_until,
};

/// The options of `share` and `dumps`, as `_options.offer` gives them.
pub struct Offer {
    pub terms: Terms,
    pub memory: Memory,
    pub also_copy: fn(&gpu_mat_core::Mat) -> bool,
    pub stream: Option<u64>,
    pub timeout_ms: Option<u64>,
}

impl FromPyObject<'_, '_> for Offer {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (terms, vmm, stream, timeout_ms) = object.extract()?;
        let (write, opens, ttl_ms, moved): (bool, Option<NonZeroU32>, _, _) = terms;
        let access = if write { Access::Write } else { Access::Read };
        let terms = Terms { access, opens, ttl_ms, moved, tags: Vec::new() };
        Ok(Self {
            terms,
            memory: if vmm { Memory::Vmm } else { Memory::Default },
            also_copy: |_| false,
            stream,
            timeout_ms,
        })
    }
}

/// Something that can be shared.
pub enum Source<'py> {
    Mat(Bound<'py, Mat>),
    Array(Array),
}

impl<'py> Source<'py> {
    /// Fails for a released mat, and for an object that is no array.
    pub fn of(object: &Bound<'py, PyAny>, offer: &Offer) -> PyResult<Self> {
        match object.cast::<Mat>() {
            Ok(mat) => mat.get().anchor().map(|_| Self::Mat(mat.clone())),
            Err(_) => protocols::import(object, offer.stream).map(Self::Array),
        }
    }
}

/// Shares every source, and gives what `build` makes of their handles. The handles become final,
/// and moved mats are released, only after that. So an error or Ctrl-C leaves nothing changed.
pub fn share_then<'py, T>(
    py: Python<'py>,
    sources: &[Source<'py>],
    offer: &Offer,
    socket_dir: Option<PathBuf>,
    build: impl FnOnce(&[Handle]) -> PyResult<T>,
) -> PyResult<T> {
    if sources.is_empty() {
        return build(&[]);
    }
    let (node, deadline) = (node()?, deadline(offer.timeout_ms));
    let mut held =
        Held { py, anchors: Vec::new(), moving: HashMap::new(), own: Vec::new(), stream: None };
    let mats = sources.iter().map(|it| held.add(it, offer)).collect::<PyResult<Vec<_>>>()?;
    let gpu = mats.iter().map(|mat| mat.reference.device()).find(|&it| it != Device::Host);
    held.stream = runtime::stream(py, offer.stream, gpu.unwrap_or(Device::Host))?;
    let options = ShareOptions {
        terms: offer.terms.clone(),
        copy: Some(offer.memory),
        also_copy: offer.also_copy,
        site: site(socket_dir),
        stream: held.stream.clone(),
        deadline,
    };
    let attempt = || match soon(py, |wait| node.share_all(&mats, &options, wait)) {
        Ok(promise) => resolve(py, promise),
        Err(error) => Ok(Err(error)),
    };
    // An owner's death may be noticed only by asking it. The second attempt copies its mats.
    let mut shares = with_room_until(py, deadline, || match attempt()? {
        Err(error) if error.reason == Reason::OwnerDown => attempt(),
        outcome => Ok(outcome),
    })?;
    let built = build(shares.handles())?;
    // Ctrl-C during the wait for the GPU would otherwise be raised after the commit.
    py.check_signals()?;
    let committed = match shares.commit(Wait::No) {
        Err(error) if error.reason == Reason::WouldBlock => {
            blocking(py, || shares.commit(Wait::Yes))
        }
        committed => committed,
    };
    let released = committed.or_raise()?;
    held.moving.clear();
    // The handles are final, so nothing may fail now. This waits only until the releases are sent.
    if let Err(released) = released.now() {
        py.detach(|| drop(released.wait_until(deadline)));
    }
    Ok(built)
}

/// What keeps the sources' memory during the call. Dropping it puts back the mats that were to move.
struct Held<'a, 'py> {
    py: Python<'py>,
    anchors: Vec<Arc<Anchor>>,
    /// By the address of the object, since a message may have one mat twice.
    moving: HashMap<usize, (&'a Mat, Arc<Anchor>)>,
    /// The references that were made for this call.
    own: Vec<Reference>,
    stream: Option<Stream>,
}

impl<'a> Held<'a, '_> {
    fn add(&mut self, source: &'a Source<'_>, offer: &Offer) -> PyResult<gpu_mat_core::Mat> {
        let mat = match source {
            Source::Mat(mat) if offer.terms.moved => {
                let key = mat.as_ptr().addr();
                if let Some((_, anchor)) = self.moving.get(&key) {
                    return Ok(anchor.0.clone());
                }
                let anchor = mat.get().give_up()?;
                self.moving.insert(key, (mat.get(), anchor.clone()));
                return Ok(anchor.0.clone());
            }
            Source::Mat(mat) => {
                let anchor = mat.get().anchor()?;
                self.anchors.push(anchor.clone());
                return Ok(anchor.0.clone());
            }
            // SAFETY: the source outlives `self`, and so keeps the memory until after the release.
            // Foreign memory is only ever the source of a copy.
            Source::Array(array) => unsafe { array.borrow(self.py, offer.memory)? },
        };
        self.own.push(mat.reference.clone());
        Ok(mat)
    }
}

impl Drop for Held<'_, '_> {
    fn drop(&mut self) {
        self.moving.drain().for_each(|(_, (mat, anchor))| mat.restore(anchor));
        let (Ok(node), own) = (node(), &self.own) else { return };
        let release = |stream| soon(self.py, |wait| node.release_all(own, stream, wait).map(drop));
        // Only a stream can make a release fail.
        _ = release(self.stream.as_ref()).or_else(|_| release(None));
    }
}

//! A picture's way through decoding: queued, given a buffer when its turn comes, decoded, and turned
//! upright.
//!
//! Decoders write only to new buffers. A block is recycled only when all work on it has ended, so
//! no kernel can still be reading one; `into` is filled afterwards, in order like any copy.

use std::sync::Arc;

use gpu_mat_core::{Device, Error, Mat, Reason, Result, Stream, Tuple, WORKERS};

use super::backend::Backend;
use super::call::{Call, Decoded, Input};
use super::info::Info;
use crate::formats::Format;
use crate::jpeg::file::File;
use crate::jpeg::kernels;
use crate::orientation::Orientation;
use crate::picture::{Bytes, Window};

const MAX_SIDE: u64 = 65_535;

/// One picture. It has no buffer while it waits.
pub(super) struct Job {
    pub call: Arc<Call>,
    index: usize,
    pub source: Source,
    /// The height and the width, as stored.
    pub size: [u64; 2],
    /// The turn that its buffer needs once it is decoded.
    pub orientation: Orientation,
    into: Option<Mat>,
    pub window: Option<Window>,
    /// Its coefficients, between the two halves of [`Backend::Hybrid`].
    pub read: Option<kernels::Source>,
    pub device: Device,
    /// Why the last back end passed it on.
    pub refusal: Option<Error>,
}

/// Jobs, each with the back end that is to take it next.
pub(super) type HandedOn = Vec<(Backend, Job)>;

pub(super) enum Source {
    Jpeg(Arc<File>),
    Other(Format, Bytes),
}

impl Job {
    pub fn new(call: &Arc<Call>, index: usize, input: Input) -> Result<Self> {
        let Input { bytes, into, window } = input;
        let how = &call.how;
        let Info { format, size, orientation, jpeg } = Info::of((*bytes).as_ref(), how.only_jpeg)?;
        let [height, width] = size;
        if height.max(width) > MAX_SIDE || height * width > how.max_pixels {
            return Err(Reason::Limit.because(format!(
                "the {} claims {width} x {height} pixels; :max_pixels is {}, and the longest side \
                 {MAX_SIDE}",
                format.name(),
                how.max_pixels
            )));
        }
        let source = match jpeg {
            Some(header) => Source::Jpeg(File::new(bytes, header)?),
            None => Source::Other(format, bytes),
        };
        let orientation = if how.orient { Orientation(orientation) } else { Orientation::UPRIGHT };
        let [rows, columns] = orientation.arrange(size);
        let shape = [rows, columns, how.mode.channels()];
        if let Some(into) = into.as_ref().filter(|into| into.layout.shape() != shape) {
            return Err(Reason::OutOfBounds.because(format!(
                "the picture has shape {}, and :into has {}",
                Tuple(&shape),
                Tuple(into.layout.shape())
            )));
        }
        let device = into.as_ref().map_or(how.device, |into| into.reference.device());
        Stream::check(how.stream.as_ref(), &[device])?;
        let call = call.clone();
        Ok(Self {
            call,
            index,
            source,
            size,
            orientation,
            into,
            window,
            read: None,
            device,
            refusal: None,
        })
    }

    pub fn jpeg(&self) -> Option<&Arc<File>> {
        match &self.source {
            Source::Jpeg(file) => Some(file),
            Source::Other(..) => None,
        }
    }

    /// The file of a job that has been given to a GPU.
    pub fn file(&self) -> &Arc<File> {
        self.jpeg().expect("a GPU gets only JPEGs")
    }

    pub fn bytes(&self) -> &[u8] {
        match &self.source {
            Source::Jpeg(file) => file.bytes(),
            Source::Other(_, bytes) => (**bytes).as_ref(),
        }
    }

    /// Allocates a buffer for the picture. A short JPEG is verified first, so that a few damaged
    /// bytes cannot cause a huge allocation.
    pub fn target(&self, size: [u64; 2]) -> Result<Mat> {
        if let Some(file) = self.jpeg().filter(|file| file.is_short()) {
            file.verdict()?;
        }
        self.call.allocate(size, self.device)
    }

    /// Chooses its back end. If the caller has named one that cannot take it, answers so.
    pub fn with_first_backend(self) -> Option<(Backend, Self)> {
        let obstacle = match (self.call.how.backend, self.jpeg()) {
            (Some(Backend::Cpu), _) => return Some((Backend::Cpu, self)),
            (_, None) => "only the :cpu back end takes other files than JPEGs".into(),
            _ if self.device == Device::Host => {
                "only the :cpu back end decodes for the host".into()
            }
            (Some(Backend::Hardware), Some(file)) if file.header.oddity().is_some() => {
                format!("the engines are not used for {}", file.header.oddity()?)
            }
            (Some(named), _) => return Some((named, self)),
            (None, Some(file)) if file.header.is_sequential() => {
                return Some((Backend::Cuda, self));
            }
            (None, Some(_)) => return Some((Backend::Hybrid, self)),
        };
        self.refuse(Reason::Unavailable.because(obstacle), Backend::Cpu)
    }

    /// Hands it on to the `next` back end, unless the caller has named this one.
    pub fn refuse(mut self, refusal: Error, next: Backend) -> Option<(Backend, Self)> {
        if self.call.how.backend.is_some() {
            self.fail(refusal);
            return None;
        }
        // Each reason is logged once, so this one leaves out the figures, which vary.
        let is_shortage = refusal.reason == Reason::OutOfMemory;
        let shortage = || Reason::OutOfMemory.because("the GPU's decoder lacks working memory");
        self.refusal = Some(if is_shortage { shortage() } else { refusal });
        Some((next, self))
    }

    /// Answers with an error. If a JPEG is damaged, reports that instead, as the likely cause.
    pub fn fail(self, error: Error) {
        let damage = self.jpeg().and_then(|file| file.verdict().err());
        self.call.answer(self.index, Err(damage.unwrap_or(error)));
    }

    /// Delivers the decoded `target`. The back end has made sure that the file is complete.
    pub fn finish(self, target: Mat, backend: Backend) {
        self.jpeg().inspect(|_| backend.count_one());
        let at_once = self.orientation == Orientation::UPRIGHT && self.into.is_none();
        let deliver = move || {
            let on_gpu = backend == Backend::Cpu && self.device != Device::Host;
            let fallback = self.refusal.clone().filter(|_| on_gpu && self.jpeg().is_some());
            let placed = self.place(target);
            self.call.answer(self.index, placed.map(|mat| Decoded { mat, fallback }));
        };
        // A copy may have to wait for the GPU, so another thread makes it and the decoder goes on.
        if at_once { deliver() } else { WORKERS.run(deliver) }
    }

    fn place(&self, target: Mat) -> Result<Option<Mat>> {
        let dst = match &self.into {
            None if self.orientation == Orientation::UPRIGHT => return Ok(Some(target)),
            None => self.call.allocate(self.orientation.arrange(self.size), self.device)?,
            Some(into) => into.clone(),
        };
        self.orientation.copy(self.call.node, target, &dst, self.call.how.stream.as_ref())?;
        Ok(self.into.is_none().then_some(dst))
    }
}

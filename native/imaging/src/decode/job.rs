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
use super::orientation::Orientation;
use crate::formats::Format;
use crate::jpeg::file::File;
use crate::picture::{Bytes, Mode};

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
    pub device: Device,
    /// Why the last back end passed it on.
    pub refusal: Option<Error>,
}

pub(super) enum Source {
    Jpeg(Arc<File>),
    Other(Format, Bytes),
}

impl Job {
    pub fn new(call: &Arc<Call>, index: usize, Input { bytes, into }: Input) -> Result<Self> {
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
        Ok(Self { call, index, source, size, orientation, into, device, refusal: None })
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

    /// Fails if nvJPEG would refuse it, or not give libjpeg's picture.
    pub fn suits_nvjpeg(&self) -> Result<()> {
        let obstacle = match self.jpeg() {
            None => Some("other files than JPEGs, which only the :cpu back end takes"),
            Some(_) if self.device == Device::Host => Some("the host"),
            Some(file) => file.header.oddity(),
        };
        obstacle.map_or(Ok(()), |what| {
            Err(Reason::Unavailable.because(format!("nvJPEG is not used for {what}")))
        })
    }

    /// Whether only a decoder that interpolates colour will do. A caller who names a back end takes
    /// that back end's colours.
    pub fn needs_interpolation(&self) -> bool {
        let is_subsampled = self.file().header.subsampling().is_some_and(|it| it > (1, 1));
        is_subsampled && self.call.how.mode != Mode::Gray && self.call.how.backend.is_none()
    }

    /// Fails for a JPEG that is not complete. The other formats' readers find that out themselves.
    fn verify(&self) -> Result<()> {
        self.jpeg().map_or(Ok(()), |file| file.verdict().map(drop))
    }

    /// Answers with an error. If the file is damaged, reports that instead, as the likely cause.
    pub fn fail(self, error: Error) {
        self.call.answer(self.index, self.verify().and(Err(error)));
    }

    /// Delivers the decoded `target`, but only if the file has proved to be complete.
    pub fn finish(self, target: Mat, backend: Backend) {
        if let Err(damage) = self.verify() {
            drop(target);
            return self.fail(damage);
        }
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

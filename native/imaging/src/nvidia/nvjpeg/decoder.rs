//! nvJPEG's decoder for the GPU's JPEG engines.

use std::ffi::c_int;

use gpu_mat_core::{Device, Reason, Result};

use super::api::{Planes, Raw, format, nv};
use super::instance::{Instance, make};
use crate::picture::Mode;

const HARDWARE_BACKEND: c_int = 3;

pub struct Decoder {
    instance: Instance,
    engines: usize,
    /// The batch that the state is set up for.
    prepared: Option<(usize, Mode)>,
}

impl Decoder {
    pub fn new(device: Device) -> Result<Self> {
        let mut it = Instance::new(device, HARDWARE_BACKEND)?;
        let (mut engines, mut cores) = (0, 0);
        // SAFETY: the handle is valid, and the other pointers are to locals.
        unsafe {
            it.state = make!(it, nvjpegJpegStateCreate(it.handle; _), nvjpegJpegStateDestroy)?;
            it.extra = make!(it, nvjpegJpegStreamCreate(it.handle; _), nvjpegJpegStreamDestroy)?;
            // A failure is ignored, because the count only tunes the size of batches.
            let _ = nv!(it.api, nvjpegGetHardwareDecoderInfo(it.handle, &mut engines, &mut cores));
        }
        Ok(Self { instance: it, engines: (engines * cores).max(1) as usize, prepared: None })
    }

    /// How many pictures the hardware decodes at once.
    pub fn engines(&self) -> usize {
        self.engines
    }

    /// Fails unless nvJPEG accepts this JPEG and reads the same size from it as we did.
    pub fn admit(&mut self, bytes: &[u8], size: [u64; 2]) -> Result<()> {
        self.instance.stream.cuda()?;
        let Instance { api, handle, extra: parsed, .. } = self.instance;
        let (mut height, mut width, mut refused) = (0, 0, 0);
        // SAFETY: the objects are valid and ours alone, and the other pointers are to locals.
        unsafe {
            nv!(api, nvjpegJpegStreamParseHeader(handle, bytes.as_ptr(), bytes.len(), parsed))?;
            nv!(api, nvjpegJpegStreamGetFrameDimensions(parsed, &mut width, &mut height))?;
            nv!(api, nvjpegDecodeBatchedSupported(handle, parsed, &mut refused))?;
        }
        if refused != 0 || [height, width].map(u64::from) != size {
            return Err(Reason::Unavailable.because("nvJPEG refuses this kind of JPEG"));
        }
        Ok(())
    }

    /// Decodes each JPEG into its target. No GPU work is left running on return, even after a failure.
    /// Calls `meanwhile` while the engines work.
    ///
    /// # Safety
    /// Each JPEG has been admitted, and its target has room for that size and no work pending: the
    /// engines do not wait for any stream.
    pub unsafe fn decode(
        &mut self,
        jpegs: &[&[u8]],
        targets: &mut [Planes],
        mode: Mode,
        meanwhile: impl FnOnce(),
    ) -> Result<()> {
        let (stream, it) = (self.instance.stream.cuda()?, &self.instance);
        // `prepared` stays empty after a failure, so that the next batch sets the state up again.
        let (batch, before) = (Some((jpegs.len(), mode)), self.prepared.take());
        let fresh = (before != batch).then_some(mode);
        // SAFETY: the contract is the same.
        let queued = unsafe { it.queue_batch(jpegs, targets, fresh, stream.pointer()) };
        // A panic is caught, since it must not free the targets while the engines write to them.
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(meanwhile));
        queued.and(stream.synchronize()).map(|()| self.prepared = batch)
    }
}

impl Instance {
    /// Queues a batch. If `fresh` has a mode, first sets the state up for that mode and batch size.
    ///
    /// # Safety
    /// As for [`Decoder::decode`].
    unsafe fn queue_batch(
        &self,
        jpegs: &[&[u8]],
        targets: &mut [Planes],
        fresh: Option<Mode>,
        stream: Raw,
    ) -> Result<()> {
        let Self { api, handle, state, .. } = *self;
        let (data, lengths): (Vec<_>, Vec<_>) =
            jpegs.iter().map(|jpeg| (jpeg.as_ptr(), jpeg.len())).unzip();
        let (data, lengths, count) = (data.as_ptr(), lengths.as_ptr(), jpegs.len() as c_int);
        // SAFETY: the objects are valid and ours alone, the lists have one length, and the caller
        // vouches for the targets.
        unsafe {
            if let Some(mode) = fresh {
                nv!(api, nvjpegDecodeBatchedInitialize(handle, state, count, 1, format(mode)))?;
            }
            nv!(
                api,
                nvjpegDecodeBatched(handle, state, data, lengths, targets.as_mut_ptr(), stream)
            )
        }
    }
}

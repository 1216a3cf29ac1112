//! Encodes a picture that is in GPU memory, with nvJPEG.

use std::ffi::c_int;
use std::ptr::null_mut;

use gpu_mat_core::{Device, Result};

use super::api::{Planes, Raw, format, nv};
use super::instance::{Instance, make};
use crate::picture::{Encoding, Mode};

const DEFAULT_BACKEND: c_int = 0;
const CSS_444: c_int = 0;
const CSS_420: c_int = 2;
const CSS_GRAY: c_int = 6;

pub struct Encoder {
    instance: Instance,
}

impl Encoder {
    pub fn new(device: Device) -> Result<Self> {
        let mut it = Instance::new(device, DEFAULT_BACKEND)?;
        let raw = it.stream.address() as Raw;
        // SAFETY: the handle and the stream are valid.
        unsafe {
            it.state =
                make!(it, nvjpegEncoderStateCreate(it.handle; _, raw), nvjpegEncoderStateDestroy)?;
            it.extra = make!(it, nvjpegEncoderParamsCreate(it.handle; _, raw), nvjpegEncoderParamsDestroy)?;
        }
        Ok(Self { instance: it })
    }

    /// # Safety
    /// `source` is a picture of this size and mode, with no work pending.
    pub unsafe fn encode(
        &mut self,
        source: Planes,
        size: [u16; 2],
        encoding: Encoding,
    ) -> Result<Vec<u8>> {
        let stream = self.instance.stream.cuda()?;
        let (it, raw, [height, width]) = (&self.instance, stream.pointer(), size.map(c_int::from));
        let sampling = match (encoding.mode, encoding.subsample) {
            (Mode::Gray, _) => CSS_GRAY,
            (_, true) => CSS_420,
            (_, false) => CSS_444,
        };
        let mut bytes = Vec::new();
        // SAFETY: the objects are valid and ours alone, the caller vouches for the source, and the
        // output has the size that nvJPEG has asked for.
        let mut queue = || unsafe {
            nv!(it.api, nvjpegEncoderParamsSetQuality(it.extra, encoding.quality.into(), raw))?;
            nv!(it.api, nvjpegEncoderParamsSetSamplingFactors(it.extra, sampling, raw))?;
            match encoding.mode {
                Mode::Gray => nv!(
                    it.api,
                    nvjpegEncodeYUV(
                        it.handle, it.state, it.extra, &source, CSS_GRAY, width, height, raw
                    )
                )?,
                mode => nv!(
                    it.api,
                    nvjpegEncodeImage(
                        it.handle,
                        it.state,
                        it.extra,
                        &source,
                        format(mode),
                        width,
                        height,
                        raw
                    )
                )?,
            }
            stream.synchronize()?;
            let mut len = 0;
            nv!(
                it.api,
                nvjpegEncodeRetrieveBitstream(it.handle, it.state, null_mut(), &mut len, raw)
            )?;
            bytes.resize(len, 0);
            nv!(
                it.api,
                nvjpegEncodeRetrieveBitstream(
                    it.handle,
                    it.state,
                    bytes.as_mut_ptr(),
                    &mut len,
                    raw
                )
            )
            .map(|()| len)
        };
        let (len, idle) = (queue(), stream.synchronize());
        bytes.truncate(idle.and(len)?);
        Ok(bytes)
    }
}

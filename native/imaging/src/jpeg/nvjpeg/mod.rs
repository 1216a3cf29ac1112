//! nvJPEG's decoders and encoder. Each has a handle and a stream of its own, and lasts for the
//! life of the process.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;

use gpu_mat_core::{Device, Mat, Reason, Result, Stream};

use super::{Encoding, Mode};
use crate::library::functions;

type Raw = *mut c_void;

/// `nvjpegImage_t`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Planes {
    address: [u64; 4],
    pitch: [u64; 4],
}

impl Planes {
    /// Of a mat whose pixels are packed.
    pub fn of(mat: &Mat) -> Result<Self> {
        Ok(Self { address: [mat.address()?, 0, 0, 0], pitch: [mat.layout.strides()[0], 0, 0, 0] })
    }
}

functions! {
    Api in "nvjpeg" or "GPU_MAT_NVJPEG":
    nvjpegCreateEx(c_int, Raw, Raw, c_uint, *mut Raw);
    nvjpegGetHardwareDecoderInfo(Raw, *mut c_uint, *mut c_uint);
    nvjpegJpegStateCreate(Raw, *mut Raw);
    nvjpegJpegStreamCreate(Raw, *mut Raw);
    nvjpegJpegStreamParseHeader(Raw, *const u8, usize, Raw);
    nvjpegJpegStreamGetFrameDimensions(Raw, *mut c_uint, *mut c_uint);
    nvjpegDecodeBatchedSupported(Raw, Raw, *mut c_int);
    nvjpegDecodeBatchedInitialize(Raw, Raw, c_int, c_int, c_int);
    nvjpegDecodeBatched(Raw, Raw, *const *const u8, *const usize, *mut Planes, Raw);
    nvjpegDecode(Raw, Raw, *const u8, usize, c_int, *mut Planes, Raw);
    nvjpegEncoderStateCreate(Raw, *mut Raw, Raw);
    nvjpegEncoderParamsCreate(Raw, *mut Raw, Raw);
    nvjpegEncoderParamsSetQuality(Raw, c_int, Raw);
    nvjpegEncoderParamsSetSamplingFactors(Raw, c_int, Raw);
    nvjpegEncodeImage(Raw, Raw, Raw, *const Planes, c_int, c_int, c_int, Raw);
    nvjpegEncodeYUV(Raw, Raw, Raw, *const Planes, c_int, c_int, c_int, Raw);
    nvjpegEncodeRetrieveBitstream(Raw, Raw, *mut u8, *mut usize, Raw);
}

const DEFAULT_BACKEND: c_int = 0;
/// The default would give what it can to the first engine.
const HYBRID_BACKEND: c_int = 1;
const HARDWARE_BACKEND: c_int = 3;
/// Without it, colour edges differ from libjpeg's.
const INTERPOLATE_CHROMA: c_uint = 1 << 5;
const CSS_444: c_int = 0;
const CSS_420: c_int = 2;
const CSS_GRAY: c_int = 6;

/// Calls a function and checks its status. Needs an `unsafe` block around it.
macro_rules! nv {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        check(stringify!($function), ($api.$function)($($argument),*))
    };
}

fn check(call: &str, status: c_int) -> Result<()> {
    const NAMES: [&str; 10] = [
        "NOT_INITIALIZED",
        "INVALID_PARAMETER",
        "BAD_JPEG",
        "JPEG_NOT_SUPPORTED",
        "ALLOCATOR_FAILURE",
        "EXECUTION_FAILED",
        "ARCH_MISMATCH",
        "INTERNAL_ERROR",
        "IMPLEMENTATION_NOT_SUPPORTED",
        "INCOMPLETE_BITSTREAM",
    ];
    let Some(index) = (status as usize).checked_sub(1) else { return Ok(()) };
    Err(Reason::Unavailable
        .because(format!("{call} gave {}", NAMES.get(index).unwrap_or(&"an unknown status"))))
}

/// Both `nvjpegOutputFormat_t` and, for colour, `nvjpegInputFormat_t`.
fn format(mode: Mode) -> c_int {
    match mode {
        Mode::Gray => 2,
        Mode::Rgb => 5,
        Mode::Bgr => 6,
    }
}

/// A handle with two objects of its own. One thread uses it at a time.
struct Session {
    api: &'static Api,
    handle: Raw,
    state: Raw,
    /// A decoder's parsed header, or an encoder's parameters.
    extra: Raw,
}

// SAFETY: nvJPEG's objects may move between threads, and this is not `Sync`.
unsafe impl Send for Session {}

impl Session {
    fn new(device: Device, backend: c_int) -> Result<(Self, Stream)> {
        // Making the stream binds the GPU's context, which nvJPEG then takes for its own.
        let (api, stream, mut handle) = (Api::get()?, Stream::new(device)?, null_mut());
        // SAFETY: null asks for the default allocators, and the last pointer is to a local.
        unsafe {
            nv!(
                api,
                nvjpegCreateEx(backend, null_mut(), null_mut(), INTERPOLATE_CHROMA, &mut handle)
            )?
        };
        Ok((Self { api, handle, state: null_mut(), extra: null_mut() }, stream))
    }
}

pub struct Decoder {
    session: Session,
    stream: Stream,
    /// How many pictures the hardware decodes at once. 0 for the hybrid back end.
    pub engines: usize,
    /// The batch that the state is set up for.
    prepared: Option<(usize, Mode)>,
}

impl Decoder {
    pub fn new(device: Device, hardware: bool) -> Result<Self> {
        let (mut it, stream) =
            Session::new(device, if hardware { HARDWARE_BACKEND } else { HYBRID_BACKEND })?;
        let (mut engines, mut cores) = (0, 0);
        // SAFETY: the handle is valid, and the other pointers are to our fields and to locals.
        unsafe {
            nv!(it.api, nvjpegJpegStateCreate(it.handle, &mut it.state))?;
            nv!(it.api, nvjpegJpegStreamCreate(it.handle, &mut it.extra))?;
            if hardware {
                // It only tunes the batches.
                let _ =
                    nv!(it.api, nvjpegGetHardwareDecoderInfo(it.handle, &mut engines, &mut cores));
            }
        }
        let engines = (engines * cores).max(hardware.into()) as usize;
        Ok(Self { session: it, stream, engines, prepared: None })
    }

    /// Fails unless it takes this JPEG, and agrees about its size.
    pub fn admit(&mut self, bytes: &[u8], size: [u64; 2]) -> Result<()> {
        self.stream.cuda()?;
        let (it, mut height, mut width, mut refused) = (&self.session, 0, 0, 0);
        // SAFETY: the objects are valid and ours alone, and the other pointers are to locals.
        unsafe {
            nv!(
                it.api,
                nvjpegJpegStreamParseHeader(it.handle, bytes.as_ptr(), bytes.len(), it.extra)
            )?;
            nv!(it.api, nvjpegJpegStreamGetFrameDimensions(it.extra, &mut width, &mut height))?;
            if self.engines > 0 {
                nv!(it.api, nvjpegDecodeBatchedSupported(it.handle, it.extra, &mut refused))?;
            }
        }
        if refused != 0 || [height, width].map(u64::from) != size {
            return Err(Reason::Unavailable.because("nvJPEG refuses this kind of JPEG"));
        }
        Ok(())
    }

    /// Returns when the pixels have arrived, or nothing is under way any more.
    ///
    /// # Safety
    /// Each JPEG has been admitted, and its target has room for that size and no work pending: the
    /// engines do not wait for any stream.
    pub unsafe fn decode(
        &mut self,
        jpegs: &[&[u8]],
        targets: &mut [Planes],
        mode: Mode,
    ) -> Result<()> {
        let stream = self.stream.cuda()?;
        let (it, raw, count) = (&self.session, stream.pointer(), jpegs.len());
        let (data, lengths): (Vec<_>, Vec<_>) =
            jpegs.iter().map(|jpeg| (jpeg.as_ptr(), jpeg.len())).unzip();
        // Taken, since a failed batch needs setting up again too.
        let prepared = self.prepared.take() == Some((count, mode));
        // SAFETY: the objects are valid and ours alone, the lists have one length, and the caller
        // vouches for the targets.
        let mut queue = || unsafe {
            if self.engines == 0 {
                return (0..count).try_for_each(|n| {
                    nv!(
                        it.api,
                        nvjpegDecode(
                            it.handle,
                            it.state,
                            data[n],
                            lengths[n],
                            format(mode),
                            &mut targets[n],
                            raw
                        )
                    )
                });
            }
            if !prepared {
                nv!(
                    it.api,
                    nvjpegDecodeBatchedInitialize(
                        it.handle,
                        it.state,
                        count as c_int,
                        1,
                        format(mode)
                    )
                )?;
            }
            nv!(
                it.api,
                nvjpegDecodeBatched(
                    it.handle,
                    it.state,
                    data.as_ptr(),
                    lengths.as_ptr(),
                    targets.as_mut_ptr(),
                    raw
                )
            )
        };
        queue().and(stream.synchronize()).inspect(|()| self.prepared = Some((count, mode)))
    }
}

pub struct Encoder {
    session: Session,
    stream: Stream,
}

impl Encoder {
    pub fn new(device: Device) -> Result<Self> {
        let (mut it, stream) = Session::new(device, DEFAULT_BACKEND)?;
        let raw = stream.address() as Raw;
        // SAFETY: the handle and the stream are valid, and the other pointers are to our fields.
        unsafe {
            nv!(it.api, nvjpegEncoderStateCreate(it.handle, &mut it.state, raw))?;
            nv!(it.api, nvjpegEncoderParamsCreate(it.handle, &mut it.extra, raw))?;
        }
        Ok(Self { session: it, stream })
    }

    /// # Safety
    /// `source` is a picture of this size and mode, with no work pending.
    pub unsafe fn encode(
        &mut self,
        source: Planes,
        size: [u16; 2],
        encoding: Encoding,
    ) -> Result<Vec<u8>> {
        let stream = self.stream.cuda()?;
        let (it, raw, [height, width]) = (&self.session, stream.pointer(), size.map(c_int::from));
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

//! nvJPEG's C functions and types, and what its statuses mean.

use std::ffi::{c_int, c_uint, c_void};

use gpu_mat_core::{Error, Mat, Reason, Result};

use crate::nvidia::loader::functions;
use crate::picture::Mode;

pub type Raw = *mut c_void;

/// `nvjpegImage_t`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Planes {
    address: [u64; 4],
    pitch: [u64; 4],
}

impl Planes {
    /// Describes a mat whose pixels are packed, as a single plane.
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
    nvjpegEncoderStateCreate(Raw, *mut Raw, Raw);
    nvjpegEncoderParamsCreate(Raw, *mut Raw, Raw);
    nvjpegEncoderParamsSetQuality(Raw, c_int, Raw);
    nvjpegEncoderParamsSetSamplingFactors(Raw, c_int, Raw);
    nvjpegEncodeImage(Raw, Raw, Raw, *const Planes, c_int, c_int, c_int, Raw);
    nvjpegEncodeYUV(Raw, Raw, Raw, *const Planes, c_int, c_int, c_int, Raw);
    nvjpegEncodeRetrieveBitstream(Raw, Raw, *mut u8, *mut usize, Raw);
    nvjpegDestroy(Raw);
    nvjpegJpegStateDestroy(Raw);
    nvjpegJpegStreamDestroy(Raw);
    nvjpegEncoderStateDestroy(Raw);
    nvjpegEncoderParamsDestroy(Raw);
}

/// Calls a function and checks its status. Needs an `unsafe` block around it.
macro_rules! nv {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        $crate::nvidia::nvjpeg::api::check(stringify!($function), ($api.$function)($($argument),*))
    };
}
pub(super) use nv;

pub fn is_invalid_parameter(error: &Error) -> bool {
    has_status(error, &["INVALID_PARAMETER"])
}

/// Whether a call failed midway, so that its instance's buffers may be half made.
pub fn spoils_instance(error: &Error) -> bool {
    has_status(error, &["ALLOCATOR_FAILURE", "EXECUTION_FAILED", "INTERNAL_ERROR"])
}

fn has_status(error: &Error, names: &[&str]) -> bool {
    error.message.split_once(" gave ").is_some_and(|(_, name)| names.contains(&name))
}

pub fn check(call: &str, status: c_int) -> Result<()> {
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
pub fn format(mode: Mode) -> c_int {
    match mode {
        Mode::Gray => 2,
        Mode::Rgb => 5,
        Mode::Bgr => 6,
    }
}

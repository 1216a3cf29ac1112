//! Owns the nvJPEG objects of one decoder or encoder, and destroys them in the right order.

use std::ffi::{c_int, c_uint};
use std::ptr::null_mut;

use gpu_mat_core::{Device, Reason, Result, Stream, device_info};

use super::api::{Api, Raw, is_invalid_parameter, nv};

/// Without this flag, colour edges differ from libjpeg's. The first releases of version 12 refuse it.
const INTERPOLATE_CHROMA: c_uint = 1 << 5;

/// With too little free memory to start the engines, nvJPEG reports that the GPU has none.
const LEAST_FREE_BYTES: u64 = 64 << 20;

/// Makes an object that an instance will destroy. `_` stands for where the function puts it. Needs an
/// `unsafe` block around it.
macro_rules! make {
    ($instance:ident, $create:ident($($before:expr),*; _ $(, $after:expr)*), $destroy:ident) => {{
        let mut made = std::ptr::null_mut();
        nv!($instance.api, $create($($before,)* &mut made $(, $after)*)).map(|()| {
            $instance.objects.push((made, $instance.api.$destroy));
            made
        })
    }};
}
pub(super) use make;

/// An nvJPEG handle with its stream and objects. One thread uses it at a time.
pub struct Instance {
    pub api: &'static Api,
    pub handle: Raw,
    pub state: Raw,
    /// A decoder's parsed header, or an encoder's parameters.
    pub extra: Raw,
    pub stream: Stream,
    /// All that has been made, in order, each with the function that destroys it.
    pub objects: Vec<(Raw, unsafe extern "C" fn(Raw) -> c_int)>,
}

// SAFETY: nvJPEG's objects may move between threads, and this is not `Sync`.
unsafe impl Send for Instance {}

impl Instance {
    pub fn new(device: Device, backend: c_int) -> Result<Self> {
        // Making the stream binds the GPU's context, which nvJPEG then takes for its own.
        let (api, stream, null) = (Api::get()?, Stream::new(device)?, null_mut());
        if device_info(device).is_ok_and(|info| info.free_bytes < LEAST_FREE_BYTES) {
            return Err(
                Reason::Unavailable.because("the GPU has too little free memory to start nvJPEG")
            );
        }
        let mut it =
            Self { api, handle: null, state: null, extra: null, stream, objects: Vec::new() };
        // SAFETY: null asks for the default allocators.
        let mut create = |flags| unsafe {
            make!(it, nvjpegCreateEx(backend, null, null, flags; _), nvjpegDestroy)
        };
        it.handle = match create(INTERPOLATE_CHROMA) {
            Err(error) if is_invalid_parameter(&error) => create(0)?,
            made => made?,
        };
        Ok(it)
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // This also makes the context current. If it fails, CUDA is broken and nothing can be freed.
        if self.stream.cuda().and_then(|stream| stream.synchronize()).is_ok() {
            for (object, destroy) in self.objects.drain(..).rev() {
                // SAFETY: it is ours and idle, and goes before the objects that it was made from.
                unsafe { destroy(object) };
            }
        }
    }
}

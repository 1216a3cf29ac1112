//! The GPUs that this process can see, and the context in which each is used.

use std::ffi::CStr;

use cudarc::driver::sys;
use once_cell::race::OnceBox;
use once_cell::sync::{Lazy, OnceCell};

use super::context;
use super::driver::{check, cu};
use super::library::{self, status};
use crate::memory::Device;
use crate::os::{environment, fork};
use crate::{Reason, Result};

const OLDEST_DRIVER: i32 = 12_000;
/// The variables that the driver reads as it starts.
const DRIVER_VARIABLES: &[&str] = &[
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "CUDA_CACHE_DISABLE",
    "CUDA_CACHE_MAXSIZE",
    "CUDA_CACHE_PATH",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_DISABLE_PTX_JIT",
    "CUDA_FORCE_PTX_JIT",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_MODULE_LOADING",
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
    "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT",
    "CUDA_MPS_PIPE_DIRECTORY",
];

/// One GPU. Its context is made when first needed, and is the primary one, so that pointers can
/// be exchanged with other libraries in this process.
pub(crate) struct Gpu {
    pub(super) ordinal: u32,
    /// How many GPUs the process sees, this one included.
    count: u32,
    pub(super) raw: sys::CUdevice,
    pub(super) name: String,
    pub uuid: [u8; 16],
    pub(super) total_bytes: u64,
    pub(super) context: OnceCell<usize>,
}

/// Every GPU that this process can see: at least one.
pub(crate) fn gpus() -> Result<&'static [Gpu]> {
    // The fork generation of the process that first asked for a GPU.
    static FIRST_USER: OnceBox<u32> = OnceBox::new();
    static GPUS: Lazy<Result<Vec<Gpu>>> =
        Lazy::new(|| discover().map_err(|error| error.recast(Reason::NoCuda)));
    fork::watch();
    let inherited = *FIRST_USER.get_or_init(|| Box::new(fork::generation())) != fork::generation();
    if inherited && !matches!(Lazy::get(&GPUS), Some(Err(_))) {
        return Err(Reason::NoCuda.because(
            "CUDA does not work in a child that was forked after its parent used it: spawn the child instead",
        ));
    }
    GPUS.as_deref().map_err(Clone::clone)
}

pub(crate) fn gpu(ordinal: u32) -> Result<&'static Gpu> {
    let gpus = gpus()?;
    gpus.get(ordinal as usize).ok_or_else(|| {
        Reason::NoCuda
            .because(format!("there is no GPU {ordinal}: this process sees {}", gpus.len()))
    })
}

/// The newest CUDA version that the driver supports, such as 12040 for 12.4, and each GPU's name
/// and size in bytes. Makes no context.
pub fn driver_info() -> Result<(i32, Vec<(String, u64)>)> {
    let gpus = gpus()?.iter().map(|gpu| (gpu.name.clone(), gpu.total_bytes)).collect();
    Ok((driver_version()?, gpus))
}

fn driver_version() -> Result<i32> {
    let Some(path) = library::path() else {
        return Err(Reason::NoCuda.because("the NVIDIA driver (libcuda.so.1) was not found"));
    };
    let mut version = 0;
    // SAFETY: the pointer is to a local.
    match unsafe { status!(cuDriverGetVersion(&mut version)) } {
        sys::CUresult::CUDA_ERROR_STUB_LIBRARY => Err(Reason::NoCuda.because(format!(
            "{path} is the CUDA toolkit's stub, and not the NVIDIA driver: take its folder off \
             LD_LIBRARY_PATH"
        ))),
        status => check("cuDriverGetVersion", status).map(|()| version),
    }
}

fn discover() -> Result<Vec<Gpu>> {
    let (version, mut count) = (driver_version()?, 0);
    if version < OLDEST_DRIVER {
        return Err(Reason::NoCuda.because(format!(
            "the NVIDIA driver supports CUDA {version}; {OLDEST_DRIVER} is needed"
        )));
    }
    // SAFETY: the library has answered, and the pointer is to a local.
    unsafe {
        if status!(cuDeviceGetCount(&mut count)) == sys::CUresult::CUDA_ERROR_NOT_INITIALIZED {
            environment::export(DRIVER_VARIABLES);
        }
        cu!(cuInit(0)).and_then(|()| cu!(cuDeviceGetCount(&mut count)))?;
    }
    if count == 0 {
        return Err(Reason::NoCuda.because("the NVIDIA driver sees no GPU"));
    }
    (0..count as u32).map(|ordinal| Gpu::describe(ordinal, count as u32)).collect()
}

impl Gpu {
    fn describe(ordinal: u32, count: u32) -> Result<Self> {
        let (mut raw, mut total) = (0, 0);
        let mut name = [0u8; 256];
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: every pointer is to a local, and the name's length leaves a final zero.
        unsafe {
            cu!(cuDeviceGet(&mut raw, ordinal as i32))?;
            cu!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, raw))?;
            cu!(cuDeviceGetUuid_v2(&mut uuid, raw))?;
            cu!(cuDeviceTotalMem_v2(&mut total, raw))?;
        }
        Ok(Self {
            ordinal,
            count,
            raw,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            uuid: uuid.bytes.map(|byte| byte.to_ne_bytes()[0]),
            total_bytes: total as u64,
            context: OnceCell::new(),
        })
    }

    pub fn device(&self) -> Device {
        Device::Cuda(self.ordinal)
    }

    fn primary_context(&self) -> Result<sys::CUcontext> {
        let retain = || {
            let mut context = std::ptr::null_mut();
            // SAFETY: the device is valid. The context is never released.
            unsafe { cu!(cuDevicePrimaryCtxRetain(&mut context, self.raw)) }
                .map(|()| context as usize)
        };
        self.context.get_or_try_init(retain).map(|&context| context as sys::CUcontext)
    }

    /// The primary context, if any library in this process has made it.
    pub(super) fn active_context(&self) -> Result<Option<sys::CUcontext>> {
        let (mut flags, mut active) = (0, self.context.get().is_some().into());
        if active == 0 {
            // SAFETY: the device is valid, and the pointers are to locals.
            unsafe { cu!(cuDevicePrimaryCtxGetState(self.raw, &mut flags, &mut active))? };
        }
        (active != 0).then(|| self.primary_context()).transpose()
    }

    /// Makes this GPU's context current on the calling thread, as every other call needs.
    pub(super) fn bind(&self) -> Result<()> {
        let context = self.primary_context()?;
        context::prepare();
        // SAFETY: the context has been retained.
        unsafe { cu!(cuCtxSetCurrent(context)) }
    }

    /// Waits for everything that this process has queued on the GPU, on any stream.
    pub(super) fn wait_until_idle(&self) -> Result<()> {
        self.bind()?;
        // SAFETY: a context is current.
        unsafe { cu!(cuCtxSynchronize()) }
    }

    pub(super) fn attribute(&self, attribute: sys::CUdevice_attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the device is valid, and the pointer is to a local.
        unsafe { cu!(cuDeviceGetAttribute(&mut value, attribute, self.raw)) }.map(|()| value)
    }
}

/// One `T` for each GPU, for a module to keep in a `static`. Each starts as `T::default()`.
pub(super) struct PerGpu<T>(OnceCell<Box<[T]>>);

impl<T: Default> PerGpu<T> {
    pub const fn new() -> Self {
        Self(OnceCell::new())
    }

    pub fn get(&self, gpu: &Gpu) -> &T {
        let all = self.0.get_or_init(|| (0..gpu.count).map(|_| T::default()).collect());
        &all[gpu.ordinal as usize]
    }
}

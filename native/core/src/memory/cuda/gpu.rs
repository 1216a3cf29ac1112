//! The CUDA back end, on the driver API. `libcuda` is loaded at run time.

mod context;
mod driver;
mod fence;
pub(crate) mod foreign;
mod kernels;
pub(crate) mod module;
mod plain;
mod raw_stream;
mod staging;
mod stream;
mod vmm;

use std::ffi::CStr;
use std::sync::Arc;

use cudarc::driver::sys;
use once_cell::race::OnceBox;
use once_cell::sync::{Lazy, OnceCell};

use super::{Access, Backend, Device, DeviceInfo, Export, Memory, Queue, Region, Span};
use crate::os::fork;
use crate::{Reason, Result};
pub use context::keeping_context;
use driver::cu;
pub(crate) use fence::Fence;
pub(crate) use stream::Stream;

const OLDEST_DRIVER: i32 = 12_000;

/// One GPU. Its context is made when first needed, and is the primary one, so that pointers can
/// be exchanged with other libraries in this process.
pub(crate) struct Gpu {
    ordinal: u32,
    raw: sys::CUdevice,
    name: String,
    pub uuid: [u8; 16],
    total_bytes: u64,
    context: OnceCell<usize>,
    stream: OnceCell<Arc<Stream>>,
    kernels: OnceCell<kernels::Kernels>,
    events: fence::Events,
    lanes: staging::Lanes,
}

/// Every GPU that this process can see: at least one.
pub(crate) fn gpus() -> Result<&'static [Gpu]> {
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

/// The newest CUDA that the driver runs, such as 12040, and each GPU's name and bytes. Makes no
/// context.
pub fn driver_info() -> Result<(i32, Vec<(String, u64)>)> {
    let gpus = gpus()?.iter().map(|gpu| (gpu.name.clone(), gpu.total_bytes)).collect();
    Ok((driver_version()?, gpus))
}

fn driver_version() -> Result<i32> {
    // SAFETY: this only tries to load the driver's library.
    if !unsafe { sys::is_culib_present() } {
        return Err(Reason::NoCuda.because("the NVIDIA driver (libcuda.so.1) was not found"));
    }
    let mut version = 0;
    // SAFETY: the library is present, and the pointer is to a local.
    unsafe { cu!(cuDriverGetVersion(&mut version)) }.map(|()| version)
}

fn discover() -> Result<Vec<Gpu>> {
    let (version, mut count) = (driver_version()?, 0);
    if version < OLDEST_DRIVER {
        return Err(Reason::NoCuda.because(format!(
            "the NVIDIA driver supports CUDA {version}; {OLDEST_DRIVER} is needed"
        )));
    }
    // SAFETY: the library has answered, and the pointer is to a local.
    unsafe { cu!(cuInit(0)).and_then(|()| cu!(cuDeviceGetCount(&mut count)))? };
    if count == 0 {
        return Err(Reason::NoCuda.because("the NVIDIA driver sees no GPU"));
    }
    (0..count as u32).map(Gpu::describe).collect()
}

impl Gpu {
    fn describe(ordinal: u32) -> Result<Self> {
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
            raw,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            uuid: uuid.bytes.map(|byte| byte.to_ne_bytes()[0]),
            total_bytes: total as u64,
            context: OnceCell::new(),
            stream: OnceCell::new(),
            kernels: OnceCell::new(),
            events: fence::Events::default(),
            lanes: staging::Lanes::default(),
        })
    }

    pub fn device(&self) -> Device {
        Device::Cuda(self.ordinal)
    }

    /// Makes this GPU's context current on the calling thread, as every other call needs.
    fn bind(&self) -> Result<()> {
        let context = self.context.get_or_try_init(|| {
            let mut context = std::ptr::null_mut();
            // SAFETY: the device is valid. The context is never released.
            unsafe { cu!(cuDevicePrimaryCtxRetain(&mut context, self.raw)) }
                .map(|()| context as usize)
        })?;
        context::save();
        // SAFETY: the context was retained above.
        unsafe { cu!(cuCtxSetCurrent(*context as sys::CUcontext)) }
    }

    fn attribute(&self, attribute: sys::CUdevice_attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the device is valid, and the pointer is to a local.
        unsafe { cu!(cuDeviceGetAttribute(&mut value, attribute, self.raw)) }.map(|()| value)
    }
}

impl Backend for Gpu {
    fn info(&self) -> Result<DeviceInfo> {
        self.bind()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: a context is current, and the pointers are to locals.
        unsafe { cu!(cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok(DeviceInfo {
            device: self.device(),
            name: self.name.clone(),
            uuid: Some(self.uuid),
            total_bytes: total as u64,
            free_bytes: free as u64,
        })
    }

    fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    fn granularity(&self, memory: Memory) -> Result<u64> {
        match memory {
            Memory::Default => Ok(512),
            Memory::Vmm => vmm::granularity(self),
        }
    }

    fn allocate(&'static self, len: u64, memory: Memory) -> Result<Box<dyn Region>> {
        self.bind()?;
        Ok(match memory {
            Memory::Default => Box::new(plain::Allocation::new(self, len)?),
            Memory::Vmm => Box::new(vmm::Mapping::allocate(self, len)?),
        })
    }

    fn import(&'static self, export: &Export, len: u64, access: Access) -> Result<Box<dyn Region>> {
        self.bind()?;
        Ok(match export {
            Export::Ipc(handle) => Box::new(plain::Import::new(self, handle, len)?),
            Export::Descriptor(file) => Box::new(vmm::Mapping::import(self, file, len, access)?),
        })
    }

    fn queue(&'static self) -> Result<Arc<dyn Queue>> {
        Ok(self.stream.get_or_try_init(|| Stream::new(self).map(Arc::new))?.clone())
    }

    fn synchronize(&self) -> Result<()> {
        self.bind()?;
        // SAFETY: a context is current.
        unsafe { cu!(cuCtxSynchronize()) }
    }

    unsafe fn upload(&'static self, dst: &Span, src: &Span) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { staging::upload(self, dst, src) }
    }

    unsafe fn download(&'static self, dst: &Span, src: &Span, first: u64, len: u64) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { staging::download(self, dst, src, first, len) }
    }
}

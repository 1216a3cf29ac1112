//! Loads compiled code onto a GPU, and launches its kernels.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use miniz_oxide::inflate::decompress_to_vec_zlib;

use super::driver::cu;
use super::gpu::{Gpu, gpu};
pub use super::raw_stream::RawStream;
use crate::os::locks::Mutex;
use crate::os::threads::REAPER;
use crate::{Device, Reason, Result};

/// A kernel that needs more shared memory than this must ask the driver for it before its launch.
const DEFAULT_SHARED_BYTES: u32 = 48 << 10;

/// The threads of one launch.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Grid {
    pub blocks: [u32; 3],
    pub threads: [u32; 3],
    pub shared_bytes: u32,
}

impl Grid {
    /// A row of blocks.
    pub fn linear(blocks: u32, threads: u32) -> Self {
        Self { blocks: [blocks, 1, 1], threads: [threads, 1, 1], shared_bytes: 0 }
    }
}

/// Code on one GPU. It is unloaded after its last function is dropped and the GPU is idle.
pub struct Module {
    gpu: &'static Gpu,
    raw: usize,
}

/// A kernel.
pub struct Function {
    module: Arc<Module>,
    raw: usize,
}

impl Module {
    /// Loads code onto a GPU.
    ///
    /// # Safety
    /// `image` is a whole cubin, or PTX that ends in a zero.
    pub unsafe fn load(device: Device, image: &[u8]) -> Result<Arc<Self>> {
        let (gpu, mut raw) = (gpu_of(device)?, null_mut());
        gpu.bind()?;
        // SAFETY: a context is current, and the caller vouches for the image.
        unsafe { cu!(cuModuleLoadData(&mut raw, image.as_ptr().cast()))? };
        Ok(Arc::new(Self { gpu, raw: raw as usize }))
    }

    /// The kernel of this name, as the linker knows it.
    pub fn function(self: &Arc<Self>, name: &CStr) -> Result<Function> {
        let mut raw = null_mut();
        self.gpu.bind()?;
        // SAFETY: the module is loaded, and the pointer is to a local.
        unsafe { cu!(cuModuleGetFunction(&mut raw, self.raw as sys::CUmodule, name.as_ptr()))? };
        Ok(Function { module: self.clone(), raw: raw as usize })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        let (gpu, raw) = (self.gpu, self.raw);
        REAPER.run(move || {
            // SAFETY: nothing can launch its kernels any more, and none is still running.
            let _ = gpu
                .wait_until_idle()
                .and_then(|()| unsafe { cu!(cuModuleUnload(raw as sys::CUmodule)) });
        });
    }
}

impl Function {
    /// Where it runs.
    pub fn device(&self) -> Device {
        self.module.gpu.device()
    }

    /// Queues one run of the kernel.
    ///
    /// # Safety
    /// The stream is on this device. Each argument points to a value of its parameter's size, and
    /// the memory that the kernel touches stays valid until it is done.
    pub unsafe fn launch(
        &self,
        stream: RawStream<'_>,
        grid: Grid,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let Grid { blocks: [x, y, z], threads: [i, j, k], shared_bytes } = grid;
        let (raw, arguments) = (self.raw as sys::CUfunction, arguments.as_mut_ptr());
        // SAFETY: the module is loaded, and the driver copies the arguments during the call.
        unsafe {
            if shared_bytes > DEFAULT_SHARED_BYTES {
                let most =
                    sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                cu!(cuFuncSetAttribute(raw, most, shared_bytes.try_into().unwrap_or(i32::MAX)))?;
            }
            cu!(cuLaunchKernel(
                raw,
                x,
                y,
                z,
                i,
                j,
                k,
                shared_bytes,
                stream.raw(),
                arguments,
                null_mut()
            ))
        }
    }
}

/// Built-in kernels, which are loaded on each GPU at their first use there.
pub struct Kernels {
    archive: &'static [u8],
    modules: Mutex<BTreeMap<Device, Loaded>>,
}

/// A module, and the kernels that have been looked up in it.
type Loaded = (Arc<Module>, BTreeMap<CString, usize>);

impl Kernels {
    /// Takes a `.gpu` file, which `bin/kernels` makes and describes.
    ///
    /// # Panics
    /// Unless it starts as such a file does.
    pub const fn new(archive: &'static [u8]) -> Self {
        assert!(matches!(archive, [b'G', b'M', b'K', b'1', ..]), "expected a file of bin/kernels");
        Self { archive, modules: Mutex::new(BTreeMap::new()) }
    }

    /// Loads the machine code for this GPU if there is any that the driver takes. Otherwise the driver
    /// compiles the PTX, which can take seconds.
    fn load(&self, device: Device) -> Result<Arc<Module>> {
        let (own, mut rest) = (capability(device)?, &self.archive[4..]);
        loop {
            let (&[target, a, b, c], images) = rest.split_first_chunk().expect("PTX comes last");
            let packed;
            (packed, rest) = images.split_at(u32::from_le_bytes([a, b, c, 0]) as usize);
            // Machine code also runs on the later GPUs of its major version.
            if target == 0 || (i32::from(target)..=i32::from(target) / 10 * 10 + 9).contains(&own) {
                let image = decompress_to_vec_zlib(packed).expect("an image with its checksum");
                // SAFETY: `bin/kernels` has packed a whole cubin, or PTX that ends in a zero.
                match unsafe { Module::load(device, &image) } {
                    Err(_) if target != 0 => {}
                    loaded => return loaded,
                }
            }
        }
    }

    /// One of its kernels.
    pub fn function(&self, device: Device, name: &CStr) -> Result<Function> {
        let mut modules = self.modules.lock();
        let (module, found) = match modules.entry(device) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert((self.load(device)?, BTreeMap::new())),
        };
        if let Some(&raw) = found.get(name) {
            return Ok(Function { module: module.clone(), raw });
        }
        module.function(name).inspect(|it| _ = found.insert(name.into(), it.raw))
    }
}

/// The GPU's compute capability, such as 90 for 9.0.
pub fn capability(device: Device) -> Result<i32> {
    let gpu = gpu_of(device)?;
    let major = gpu.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    Ok(major * 10 + gpu.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
}

pub(super) fn gpu_of(device: Device) -> Result<&'static Gpu> {
    match device {
        Device::Cuda(ordinal) => gpu(ordinal),
        Device::Host => {
            Err(Reason::NoCuda.because("CUDA kernels need a GPU, and the device is the host"))
        }
    }
}

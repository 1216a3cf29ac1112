//! What the driver can tell about an address that someone else allocated.

use std::ops::Range;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUpointer_attribute as Attribute};

use super::driver::cu;
use super::gpu::{Gpu, gpu, gpus};
use super::library::status;
use super::{context, lane};
use crate::memory::IpcHandle;
use crate::{Error, Reason, Result, Wait};

/// Finds the GPU that holds `address`, and checks that `len` bytes from there are mapped.
pub(crate) fn probe(address: u64, len: u64) -> Result<&'static Gpu> {
    gpus()?;
    let (mut kind, mut ordinal, mut start, mut size) = (0u32, 0i32, 0u64, 0u64);
    let mut attributes = [
        Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    ];
    let mut values = [
        (&raw mut kind).cast(),
        (&raw mut ordinal).cast(),
        (&raw mut start).cast(),
        (&raw mut size).cast(),
    ];
    // SAFETY: each value points to a local of its attribute's type. An address that the driver
    // does not know leaves them zero.
    unsafe {
        cu!(cuPointerGetAttributes(4, attributes.as_mut_ptr(), values.as_mut_ptr(), address))?
    };
    if kind != sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32 {
        return Err(Reason::InvalidPointer.because(format!("{address:#x} is not GPU memory")));
    }
    let gpu = gpu(ordinal as u32)?;

    // Virtual memory may fill one reserved range with several mappings, end to end.
    let mut reached = allocation(gpu, address)?.end;
    while reached - address < len && reached < start + size {
        let Ok(next) = allocation(gpu, reached) else { break };
        reached = next.end;
    }
    if reached - address < len {
        return Err(Reason::OutOfBounds.because(format!(
            "the layout needs {len} bytes at {address:#x}, but the allocation ends after {}",
            reached - address
        )));
    }
    Ok(gpu)
}

/// Waits for the work on another library's memory that a wait for its own GPU would miss: a copy to
/// pinned or managed memory, which any context may have queued, and work in a context other than the
/// primary one. Returns whether this is GPU memory of such a context, which our kernels cannot reach.
///
/// It never starts CUDA: if nobody has, nothing can be pending.
pub(crate) fn finish_elsewhere(address: u64, wait: Wait) -> Result<bool> {
    let (mut kind, mut managed) = (0u32, 0u32);
    let [mut owner, mut current]: [sys::CUcontext; 2] = [null_mut(); 2];
    let mut attributes = [
        Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
        Attribute::CU_POINTER_ATTRIBUTE_CONTEXT,
    ];
    let mut values = [(&raw mut kind).cast(), (&raw mut managed).cast(), (&raw mut owner).cast()];
    // SAFETY: each value points to a local of its attribute's type. These two calls only fail in a
    // process that has not started the driver.
    unsafe {
        status!(cuPointerGetAttributes(3, attributes.as_mut_ptr(), values.as_mut_ptr(), address));
        if kind == 0 {
            return Ok(false);
        }
        status!(cuCtxGetCurrent(&mut current));
    }
    wait.allowed()?;
    let is_on_gpu = kind == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32 && managed == 0;
    let mut primary = Vec::new();
    for gpu in gpus()? {
        let Some(context) = gpu.active_context()? else { continue };
        primary.push(context);
        if !is_on_gpu {
            lane::finish(gpu)?;
        }
    }
    let is_other = |context: &sys::CUcontext| !context.is_null() && !primary.contains(context);
    for context in [owner, current].into_iter().filter(is_other) {
        context::prepare();
        // SAFETY: the context has live memory, or is the thread's own.
        unsafe { cu!(cuCtxSetCurrent(context)).and_then(|()| cu!(cuCtxSynchronize()))? };
    }
    Ok(is_on_gpu && is_other(&owner))
}

/// The allocation or mapping around an address.
pub(crate) fn allocation(gpu: &Gpu, address: u64) -> Result<Range<u64>> {
    gpu.bind()?;
    let (mut start, mut size) = (0, 0);
    // SAFETY: a context is current, and the pointers are to locals.
    unsafe { cu!(cuMemGetAddressRange_v2(&mut start, &mut size, address)) }
        .map_err(|error| error.recast(Reason::InvalidPointer))?;
    Ok(start..start + size as u64)
}

/// The IPC handle of the allocation around an address. It does not carry the offset.
pub(crate) fn ipc_handle(gpu: &Gpu, address: u64) -> Result<IpcHandle> {
    gpu.bind()?;
    let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
    // SAFETY: a context is current, and the pointer is to a local.
    unsafe { cu!(cuIpcGetMemHandle(&mut handle, address)) }.map_err(|error| {
        let why = if error.cuda_code == Some(sys::CUresult::CUDA_ERROR_NOT_SUPPORTED as u32) {
            "the driver may have no CUDA IPC, as on Jetson. `share` works without it"
        } else {
            "memory from a pool or from the virtual memory API never has one, so clone it first"
        };
        let message = format!("this memory has no IPC handle ({error}): {why}");
        Error { cuda_code: error.cuda_code, ..Reason::NotExportable.because(message) }
    })?;
    Ok(handle.reserved.map(|byte| byte.to_ne_bytes()[0]))
}

/// Repairs a handle from another process that the driver has refused as this process's own.
/// Returns a copy with another pid in it, or `None` if `refusal` has a different cause.
///
/// A handle holds its maker's pid, and the driver refuses one with the caller's own. Processes in
/// two PID namespaces can have the same pid: in containers, both are often 1. The driver has been
/// seen to use the field for nothing else. Its place is not documented, hence the checks.
pub(crate) fn disown(handle: &IpcHandle, refusal: &Error) -> Option<IpcHandle> {
    const PID: Range<usize> = 8..12;
    let as_own = refusal.cuda_code == Some(sys::CUresult::CUDA_ERROR_INVALID_CONTEXT as u32);
    (as_own && handle[PID] == std::process::id().to_le_bytes()).then(|| {
        let mut other = *handle;
        other[PID].copy_from_slice(&i32::MAX.to_le_bytes());
        other
    })
}

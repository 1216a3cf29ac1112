//! Exports and imports host and GPU memory through DLPack.

use std::sync::Arc;

use dlpark::ffi::{
    DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned,
};
use dlpark::metadata::Dynamic;
use dlpark::python::{CudaStreamRequest, ExportAbi, ExportRequest, ImportRequest};
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use gpu_mat_core::{Access, Device, Reason, gpu_count};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::array::{self, Array};
use crate::anchor::{Anchor, Axes};
use crate::runtime::{OrRaise, blocking};
use crate::{lane, read_only, types};

pub fn device(device: Device) -> DLDevice {
    match device {
        Device::Host => DLDevice::CPU,
        Device::Cuda(ordinal) => DLDevice::cuda(ordinal as i32),
    }
}

fn our_device(device: DLDevice) -> Option<Device> {
    match device.device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST => Some(Device::Host),
        DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED => {
            device.device_id.try_into().ok().map(Device::Cuda)
        }
        _ => None,
    }
}

/// The device that `dl_device` names. Pinned and managed memory can be read, but not made.
fn requested(wanted: DLDevice) -> PyResult<Device> {
    our_device(wanted).filter(|&it| device(it) == wanted).ok_or_else(impossible_device)
}

/// For a `dl_device` that names no device that a mat can be on.
pub fn impossible_device() -> PyErr {
    PyBufferError::new_err("dl_device must be the CPU or a CUDA device")
}

/// Makes a capsule. It waits for pending writes first, so the consumer may read on any stream.
pub fn export<'py>(
    py: Python<'py>,
    anchor: Arc<Anchor>,
    request: &ExportRequest<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let source = anchor.0.reference.device();
    let target = request.device().map_or(Ok(source), requested)?;
    let protects = request.copy().is_none() && target == source && read_only::needs_copy(&anchor.0);
    if protects {
        read_only::note_copy(py, &anchor.0)?;
    }
    let copied = protects || request.copy() == Some(true) || target != source;
    if copied && request.copy() == Some(false) {
        return Err(PyBufferError::new_err(format!(
            "the mat is on {source}, and cannot reach {target} with copy=False"
        )));
    }
    if source != Device::Host && !matches!(request.cuda_stream(), Ok(CudaStreamRequest::NoSync)) {
        anchor.await_writes(py)?;
    }
    if let Device::Cuda(ordinal) = target
        && target != source
    {
        let gpus = blocking(py, gpu_count).unwrap_or(0);
        if ordinal >= gpus {
            let why = format!("dl_device is cuda:{ordinal}, and this process sees {gpus} GPU(s)");
            return Err(PyBufferError::new_err(why));
        }
    }
    if let (Device::Cuda(ordinal), Some(lane)) = (target, lane::current(py))
        && let Some(Ok(stream)) = request.stream().map(|it| it.extract())
    {
        lane.expect_work_on((ordinal, stream));
    }
    let anchor = if copied { anchor.copy(py, target)? } else { anchor };
    let mut flags = DlpackFlags::empty();
    flags.set(DlpackFlags::IS_COPIED, copied);
    flags.set(DlpackFlags::READ_ONLY, protects || anchor.0.reference.access() == Access::Read);
    match request.abi() {
        ExportAbi::Versioned => {
            tensor::<DLManagedTensorVersioned>(py, anchor, flags)?.into_pyobject(py)
        }
        // The old format cannot say "read-only". NumPy refuses to export in that case, but we do
        // not, because JAX asks for this format.
        ExportAbi::Legacy => tensor::<DLManagedTensor>(py, anchor, flags)?.into_pyobject(py),
    }
}

fn tensor<M: ManagedTensorBase>(
    py: Python<'_>,
    anchor: Arc<Anchor>,
    flags: DlpackFlags,
) -> PyResult<Managed<M>> {
    let (dtype, place) = (anchor.0.layout.dtype(), device(anchor.0.reference.device()));
    let (Axes { shape, strides }, address, size) =
        (anchor.axes()?, anchor.address(py)?, dtype.size() as isize);
    if strides.iter().chain(&[address as isize]).any(|bytes| bytes % size != 0) {
        return Err(PyBufferError::new_err(format!(
            "DLPack needs whole, aligned elements, and this {} mat has byte strides {} \
             and offset {}: pass copy=True",
            dtype.python_name(),
            gpu_mat_core::Tuple(&strides),
            anchor.0.layout.offset()
        )));
    }
    let shape: Vec<_> = shape.iter().map(|&length| length as i64).collect();
    let strides: Vec<_> = strides.iter().map(|bytes| (bytes / size) as i64).collect();
    let mut tensor = Dynamic::new(shape, strides).initialize_as::<M>(anchor).map_err(malformed)?;
    tensor.set_data(address as *mut _).set_device(place).set_dtype(types::dlpack(dtype));
    // SAFETY: the tensor owns the anchor, which keeps this layout's memory. The flags allow no more
    // than the anchor's reference does, and a copy has no other user.
    unsafe {
        tensor.set_flags_unchecked(flags);
        Ok(tensor.finish())
    }
}

pub fn import(object: &Bound<'_, PyAny>, stream: Option<u64>) -> PyResult<Array> {
    let py = object.py();
    let (kind, device_id) = object.call_method0(intern!(py, "__dlpack_device__"))?.extract()?;
    let device =
        our_device(DLDevice { device_type: DLDeviceType(kind), device_id }).ok_or_else(|| {
            Reason::WrongDevice.because(format!(
                "the array is on a device of DLPack type {kind}: GpuMat has the host and CUDA"
            ))
        });
    let (device, options) = (device.or_raise()?, PyDict::new(py));
    // A library that is told of the lane's stream makes that wait for its own.
    if let Device::Cuda(ordinal) = device
        && let Some(stream) = stream.or_else(|| Some(lane::current(py)?.stream(ordinal)))
    {
        // DLPack calls the default stream 1.
        options.set_item("stream", stream.max(1))?;
    }
    let ask = || object.call_method(intern!(py, "__dlpack__"), (), Some(&options));
    options.set_item("max_version", (1, 0))?;
    let capsule = match ask() {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            options.del_item("max_version").and_then(|()| ask())
        }
        capsule => capsule,
    }?;
    let managed = ImportRequest::new(capsule.as_borrowed())?.import(None, None)?;
    let tensor = managed.validate().map_err(malformed)?;
    let dtype = types::find(|it| types::dlpack(it) == tensor.dtype(), || describe(tensor.dtype()))?;
    // CuPy divides a negative stride as if it were unsigned, and wrapping undoes that.
    let times = |values: &[i64], unit: u64| {
        values.iter().map(|it| it.wrapping_mul(unit as i64).into()).collect()
    };
    let strides = tensor.strides().map(|strides| times(strides, dtype.size()));
    let (layout, flipped) = array::layout(dtype, times(tensor.shape(), 1), strides)?;
    Ok(Array {
        address: (tensor.data_ptr() as u64).wrapping_add(tensor.byte_offset()),
        layout,
        flipped,
        device,
        _keep: Box::new(managed),
    })
}

fn describe(DLDataType { code, bits, lanes }: DLDataType) -> String {
    match code {
        DLDataTypeCode::COMPLEX if lanes == 1 => format!("complex{bits}"),
        _ => format!("with DLPack code {}, {bits} bits and {lanes} lane(s)", code.0),
    }
}

fn malformed(error: impl ToString) -> PyErr {
    PyBufferError::new_err(error.to_string())
}

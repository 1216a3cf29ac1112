//! Element types and devices, as Python's protocols name them.

use std::ffi::CStr;

use dlpark::ffi::{DLDataType, DLDataTypeCode as Code};
use gpu_mat_core::{Access, DType, Device, Kind};
use pyo3::PyErr;
use pyo3::exceptions::PyTypeError;

// Evaluated by the compiler, so a new element type does not build until `spelling` has an arm for it.
const _: () = {
    let mut index = 0;
    while index < DType::ALL.len() {
        spelling(DType::ALL[index]);
        index += 1;
    }
};

/// DLPack's code, and the `struct` module's format if Python has the type.
const fn spelling(dtype: DType) -> (Code, Option<&'static CStr>) {
    match (dtype.kind(), dtype.bits(), dtype.exponent_bits()) {
        (Kind::Unsigned, 8, _) => (Code::UINT, Some(c"B")),
        (Kind::Unsigned, 16, _) => (Code::UINT, Some(c"H")),
        (Kind::Unsigned, 32, _) => (Code::UINT, Some(c"I")),
        (Kind::Unsigned, 64, _) => (Code::UINT, Some(c"L")),
        (Kind::Signed, 8, _) => (Code::INT, Some(c"b")),
        (Kind::Signed, 16, _) => (Code::INT, Some(c"h")),
        (Kind::Signed, 32, _) => (Code::INT, Some(c"i")),
        (Kind::Signed, 64, _) => (Code::INT, Some(c"l")),
        (Kind::Float, 16, 5) => (Code::FLOAT, Some(c"e")),
        (Kind::Float, 32, 8) => (Code::FLOAT, Some(c"f")),
        (Kind::Float, 64, 11) => (Code::FLOAT, Some(c"d")),
        (Kind::Float, 16, 8) => (Code::BFLOAT, None),
        (Kind::Float, 8, 5) => (Code::FLOAT8_E5M2, None),
        (Kind::FiniteFloat, 8, 4) => (Code::FLOAT8_E4M3FN, None),
        (Kind::Complex, 64, 8) => (Code::COMPLEX, Some(c"Zf")),
        (Kind::Complex, 128, 11) => (Code::COMPLEX, Some(c"Zd")),
        (Kind::Bool, 8, _) => (Code::BOOL, Some(c"?")),
        _ => panic!("the new element type needs a DLPack code and a format"),
    }
}

pub fn dlpack(dtype: DType) -> DLDataType {
    DLDataType::scalar(spelling(dtype).0, dtype.bits() as u8)
}

/// The buffer protocol's format, or `None` for a type that Python lacks, such as bfloat16.
pub fn format(dtype: DType) -> Option<&'static CStr> {
    spelling(dtype).1
}

/// The array interface's `typestr`. The types that have no `format` have none.
pub fn typestr(dtype: DType) -> Option<String> {
    let order = if dtype.size() == 1 { '|' } else { '<' };
    let kind = match dtype.kind() {
        Kind::Unsigned => 'u',
        Kind::Signed => 'i',
        Kind::Float | Kind::FiniteFloat => 'f',
        Kind::Complex => 'c',
        Kind::Bool => 'b',
    };
    format(dtype).map(|_| format!("{order}{kind}{}", dtype.size()))
}

/// The type that passes a test, or an error that shows `given`.
pub fn find(
    matches: impl Fn(DType) -> bool,
    given: impl FnOnce() -> String,
) -> Result<DType, PyErr> {
    DType::ALL.into_iter().find(|&dtype| matches(dtype)).ok_or_else(|| {
        let known = DType::ALL.map(DType::python_name).join(", ");
        PyTypeError::new_err(format!(
            "GpuMat has no dtype {}; it has little-endian {known}",
            given()
        ))
    })
}

pub fn device_name(device: Device) -> String {
    match device {
        Device::Host => "host".into(),
        Device::Cuda(ordinal) => format!("cuda:{ordinal}"),
    }
}

pub fn access_name(access: Access) -> &'static str {
    if access == Access::Write { "write" } else { "read" }
}

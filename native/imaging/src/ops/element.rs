//! Reads and writes one element of any type in host memory, with the rounding of `convert.cu`.
//!
//! No `match` here has a catch-all arm, so a new element type does not compile until it is handled.

use gpu_mat_core::{DType, Kind};
use half::{bf16, f16};

use super::float8::{E4M3FN, E5M2};

pub fn is_integer(dtype: DType) -> bool {
    match dtype.kind() {
        Kind::Unsigned | Kind::Signed => true,
        Kind::Float | Kind::FiniteFloat | Kind::Complex | Kind::Bool => false,
    }
}

/// Runs an expression with `$int` as the Rust type of an integer `DType`.
macro_rules! with_integer {
    ($dtype:expr, $int:ident => $body:expr) => {
        with_integer!($dtype, $int => $body; U8 u8, U16 u16, U32 u32, U64 u64, S8 i8, S16 i16, S32 i32, S64 i64)
    };
    ($dtype:expr, $int:ident => $body:expr; $($variant:ident $rust:ty),*) => {
        match $dtype {
            $(DType::$variant => { type $int = $rust; $body })*
            DType::F16 | DType::BF16 | DType::F32 | DType::F64 | DType::BOOL
            | DType::F8 | DType::F8_E4M3FN | DType::C64 | DType::C128 => {
                unreachable!("the caller has found it to be an integer")
            }
        }
    };
}

/// Reads an integer exactly.
///
/// # Safety
/// `at` is the address of a valid, aligned element of this type.
pub unsafe fn load_integer(at: u64, dtype: DType) -> i128 {
    // SAFETY: the caller's promise.
    with_integer!(dtype, Int => unsafe { (at as *const Int).read() }.into())
}

/// Writes an integer, clamped to the type's range.
///
/// # Safety
/// `at` is the address of a valid, aligned element of this type.
pub unsafe fn store_integer(at: u64, dtype: DType, value: i128) {
    // SAFETY: the caller's promise.
    with_integer!(dtype, Int => unsafe { (at as *mut Int).write(value.clamp(Int::MIN.into(), Int::MAX.into()) as Int) })
}

/// Reads any element as a double. Of a complex one, it reads only the part that is at `at`.
///
/// # Safety
/// `at` is the address of a valid, aligned element of this type.
pub unsafe fn load(at: u64, dtype: DType) -> f64 {
    // SAFETY: the caller's promise.
    unsafe {
        match dtype {
            DType::BOOL => ((at as *const u8).read() != 0).into(),
            DType::F8 => E5M2.widen((at as *const u8).read()),
            DType::F8_E4M3FN => E4M3FN.widen((at as *const u8).read()),
            DType::F16 => (at as *const f16).read().into(),
            DType::BF16 => (at as *const bf16).read().into(),
            DType::F32 | DType::C64 => (at as *const f32).read().into(),
            DType::F64 | DType::C128 => (at as *const f64).read(),
            DType::U8
            | DType::U16
            | DType::U32
            | DType::U64
            | DType::S8
            | DType::S16
            | DType::S32
            | DType::S64 => with_integer!(dtype, Int => (at as *const Int).read() as f64),
        }
    }
}

/// Writes the nearest value of the type. An integer saturates, and NaN becomes 0. Of a complex
/// element, it writes only the part that is at `at`.
///
/// # Safety
/// `at` is the address of a valid, aligned element of this type.
pub unsafe fn store(at: u64, dtype: DType, value: f64) {
    // SAFETY: the caller's promise.
    unsafe {
        match dtype {
            DType::BOOL => (at as *mut u8).write((value != 0.0).into()),
            DType::F8 => (at as *mut u8).write(E5M2.narrow(value)),
            DType::F8_E4M3FN => (at as *mut u8).write(E4M3FN.narrow(value)),
            DType::F16 => (at as *mut f16).write(f16::from_f32(round_to_odd(value))),
            DType::BF16 => (at as *mut bf16).write(bf16::from_f32(round_to_odd(value))),
            DType::F32 | DType::C64 => (at as *mut f32).write(value as f32),
            DType::F64 | DType::C128 => (at as *mut f64).write(value),
            DType::U8
            | DType::U16
            | DType::U32
            | DType::U64
            | DType::S8
            | DType::S16
            | DType::S32
            | DType::S64 => {
                with_integer!(dtype, Int => (at as *mut Int).write(value.round_ties_even() as Int))
            }
        }
    }
}

/// Narrows to `f32`, and sets the lowest bit if that lost anything. Rounding the result to 16 bits
/// then gives the same value as rounding the double directly would.
fn round_to_odd(value: f64) -> f32 {
    let near = value as f32;
    let (too_far, inexact) = (f64::from(near).abs() > value.abs(), f64::from(near) != value);
    f32::from_bits((near.to_bits() - u32::from(too_far)) | u32::from(inexact))
}

//! Reads and writes elements of any type in host memory, with the rounding of `convert.cu`.
//!
//! No `match` here has a catch-all arm, so a new element type does not compile until it is handled.

use gpu_mat_core::{DType, Kind};

use super::float8::{E4M3FN, E5M2};
use super::float16::{from_f16, to_bf16, to_f16};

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

/// Reads any element as a double. Of a complex one, it reads only the part that is at `at`.
///
/// # Safety
/// `at` is the address of a valid, aligned element of this type.
#[inline(always)]
pub unsafe fn load(at: *const u8, dtype: DType) -> f64 {
    // SAFETY: the caller's promise.
    unsafe {
        match dtype {
            DType::BOOL => (at.read() != 0).into(),
            DType::F8 => E5M2.widen(at.read()),
            DType::F8_E4M3FN => E4M3FN.widen(at.read()),
            DType::F16 => from_f16((at as *const u16).read()).into(),
            DType::BF16 => f32::from_bits(u32::from((at as *const u16).read()) << 16).into(),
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
#[inline(always)]
pub unsafe fn store(at: *mut u8, dtype: DType, wide: impl Wide) {
    let value: f64 = wide.into();
    // SAFETY: the caller's promise.
    unsafe {
        match dtype {
            DType::BOOL => at.write((value != 0.0).into()),
            DType::F8 => at.write(E5M2.narrow(value)),
            DType::F8_E4M3FN => at.write(E4M3FN.narrow(value)),
            DType::F16 => (at as *mut u16).write(to_f16(wide.for_half())),
            DType::BF16 => (at as *mut u16).write(to_bf16(wide.for_half())),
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
                with_integer!(dtype, Int => (at as *mut Int).write(match value.round_ties_even() {
                    // This is `as`, in a form that is vectorised. The least value is exact as a double,
                    // and the largest is exact or rounded up.
                    whole if whole.is_nan() => 0,
                    whole if whole >= Int::MAX as f64 => Int::MAX,
                    whole => whole.max(Int::MIN as f64).to_int_unchecked(),
                }))
            }
        }
    }
}

/// A float in which many elements are held between their two types.
pub trait Wide: Copy + Default + Into<f64> {
    fn nearest(value: f64) -> Self;

    /// A float that gives the same 16-bit float as this one.
    fn for_half(self) -> f32;
}

impl Wide for f32 {
    #[inline(always)]
    fn nearest(value: f64) -> Self {
        value as f32
    }

    #[inline(always)]
    fn for_half(self) -> f32 {
        self
    }
}

impl Wide for f64 {
    #[inline(always)]
    fn nearest(value: f64) -> Self {
        value
    }

    #[inline(always)]
    fn for_half(self) -> f32 {
        round_to_odd(self)
    }
}

/// Runs an expression with the variable `$dtype` as a constant, unless it is complex.
macro_rules! as_constant {
    ($dtype:ident => $body:expr) => {
        as_constant!($dtype => $body; U8 U16 U32 U64 S8 S16 S32 S64 F8 F8_E4M3FN F16 BF16 F32 F64 BOOL)
    };
    ($dtype:ident => $body:expr; $($variant:ident)*) => {
        match $dtype {
            $(DType::$variant => { let $dtype = DType::$variant; $body })*
            _ => $body,
        }
    };
}

gpu_mat_core::vectorised! {
    /// Converts `count` dense integers exactly, and clamps them to the new type's range.
    ///
    /// # Safety
    /// Both sides have that many valid, aligned elements.
    #[allow(clippy::useless_conversion, clippy::unnecessary_fallible_conversions)]
    pub unsafe fn clamp((src, from): (u64, DType), (dst, to): (u64, DType), count: usize) {
        with_integer!(from, From => with_integer!(to, To => for index in 0..count {
            // SAFETY: the caller's promise.
            unsafe {
                let value = (src as *const From).add(index).read();
                let nearest = if value > 0 { To::MAX } else { To::MIN };
                (dst as *mut To).add(index).write(To::try_from(value).unwrap_or(nearest));
            }
        }));
    }

    /// Like `load`, for `count` dense elements.
    ///
    /// # Safety
    /// Both sides have that many valid, aligned elements.
    pub unsafe fn widen<W: Wide>(src: u64, dtype: DType, dst: *mut W, count: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            as_constant!(dtype => for index in 0..count {
                let at = (src as *const u8).add(index.wrapping_mul(dtype.size() as usize));
                dst.add(index).write(W::nearest(load(at, dtype)));
            });
        }
    }

    /// Like `store`, for `count` dense elements.
    ///
    /// # Safety
    /// Both sides have that many valid, aligned elements.
    pub unsafe fn narrow<W: Wide>(src: *const W, dst: u64, dtype: DType, count: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if dtype == DType::F16 && is_x86_feature_detected!("f16c") {
                return super::float16::to_f16s(|index| src.add(index).read().for_half(), dst as _, count);
            }
            as_constant!(dtype => for index in 0..count {
                let at = (dst as *mut u8).add(index.wrapping_mul(dtype.size() as usize));
                store(at, dtype, src.add(index).read());
            });
        }
    }
}

/// Narrows to `f32`, and sets the lowest bit if that lost anything. Rounding the result to 16 bits
/// then gives the same value as rounding the double directly would.
#[inline(always)]
fn round_to_odd(value: f64) -> f32 {
    let near = value as f32;
    let (too_far, inexact) = (f64::from(near).abs() > value.abs(), f64::from(near) != value);
    f32::from_bits(near.to_bits().wrapping_sub(too_far.into()) | u32::from(inexact))
}

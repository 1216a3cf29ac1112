//! The two 16-bit floats. The `half` crate gives the same values, but a loop over its functions is not
//! vectorised. These work out every case and then choose, and all their arithmetic wraps.

const INFINITY: u32 = 0x7f80_0000;
/// The least normal f16, and the least float that is past the largest.
const LEAST_NORMAL: u32 = 0x3880_0000;
const TOO_LARGE: u32 = 0x4780_0000;
/// The difference between the two exponents' biases, at a float's exponent.
const BIAS: u32 = (127 - 15) << 23;

/// Drops the lowest bits, with ties to even.
#[inline(always)]
fn rounded(bits: u32, dropped: u32) -> u32 {
    bits.wrapping_add(u32::MAX >> (33 - dropped)).wrapping_add(bits >> dropped & 1) >> dropped
}

#[inline(always)]
pub fn to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    (if value.is_nan() { bits >> 16 | 0x40 } else { rounded(bits, 16) }) as u16
}

#[inline(always)]
pub fn to_f16(value: f32) -> u16 {
    let bits = value.abs().to_bits();
    let magnitude = match bits {
        // Beside 0.5, a float's last place is worth as much as a subnormal f16's.
        ..LEAST_NORMAL => (value.abs() + 0.5).to_bits() & 0x7ff,
        LEAST_NORMAL..TOO_LARGE => rounded(bits.wrapping_sub(BIAS), 13),
        TOO_LARGE..=INFINITY => 0x7c00,
        _ => 0x7e00 | (bits >> 13 & 0x3ff),
    };
    (value.to_bits() >> 16 & 0x8000 | magnitude) as u16
}

/// Stores `to_f16` of each value, with the CPU's own instruction.
///
/// # Safety
/// The CPU has F16C, and `dst` has room for `count` elements.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "f16c")]
#[inline]
pub unsafe fn to_f16s(value: impl Fn(usize) -> f32, dst: *mut u16, count: usize) {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm_storeu_si128, _mm256_cvtps_ph};
    let whole = count / 8 * 8;
    for first in (0..whole).step_by(8) {
        let floats: [f32; 8] = std::array::from_fn(|at| value(first.wrapping_add(at)));
        let halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(bytemuck::cast(floats));
        // SAFETY: the caller's promise, and these eight are within the count.
        unsafe { _mm_storeu_si128(dst.add(first).cast(), halves) };
    }
    // SAFETY: the caller's promise.
    (whole..count).for_each(|index| unsafe { dst.add(index).write(to_f16(value(index))) });
}

#[inline(always)]
pub fn from_f16(bits: u16) -> f32 {
    let code = u32::from(bits & 0x7fff);
    let magnitude = match code {
        ..0x400 => (code.cast_signed() as f32 / (1 << 24) as f32).to_bits(),
        0x400..0x7c00 => (code << 13).wrapping_add(BIAS),
        _ => code << 13 | INFINITY,
    };
    f32::from_bits(u32::from(bits & 0x8000) << 16 | magnitude)
}

#[cfg(test)]
mod tests {
    use gpu_mat_core::DType;
    use half::{bf16, f16};

    use super::*;
    use crate::ops::element::narrow;

    fn ties() -> impl Iterator<Item = u32> {
        (0..=u32::MAX).step_by(1 << 12).flat_map(|it| [it.wrapping_sub(1), it, it + 1])
    }

    #[test]
    fn every_f16_is_widened_as_the_half_crate_does_it() {
        for bits in 0..=u16::MAX {
            let (ours, theirs) = (from_f16(bits), f16::from_bits(bits).to_f32());
            assert!(
                ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan(),
                "{bits:#x}"
            );
        }
    }

    #[test]
    fn every_tie_and_its_neighbours_are_narrowed_as_it_does() {
        for bits in ties() {
            let value = f32::from_bits(bits);
            assert_eq!(to_f16(value), f16::from_f32(value).to_bits(), "{bits:#x}");
            assert_eq!(to_bf16(value), bf16::from_f32(value).to_bits(), "{bits:#x}");
        }
    }

    #[test]
    fn a_run_of_any_length_is_narrowed_as_its_elements_are() {
        let values: Vec<_> = ties().map(f32::from_bits).collect();
        for count in (0..20).chain([values.len()]) {
            let (run, mut halves) = (&values[values.len() - count..], vec![7u16; count + 1]);
            // SAFETY: both sides have that many elements.
            unsafe { narrow(run.as_ptr(), halves.as_mut_ptr() as u64, DType::F16, count) };
            assert!(halves.into_iter().eq(run.iter().map(|&it| to_f16(it)).chain([7])));
        }
    }
}

//! The two 8-bit floats, as `convert.cu` has them too.

/// A sign bit, and 7 bits that count the magnitudes in rising order.
pub struct Float8 {
    fraction_bits: i32,
    /// The exponent of the least normal value.
    least_exponent: i32,
    /// What a magnitude that is too large becomes. The codes above it are NaN.
    top: u8,
    top_is_infinity: bool,
}

pub const E5M2: Float8 =
    Float8 { fraction_bits: 2, least_exponent: -14, top: 0x7c, top_is_infinity: true };
pub const E4M3FN: Float8 =
    Float8 { fraction_bits: 3, least_exponent: -6, top: 0x7e, top_is_infinity: false };

/// Too large for either.
const HUGE: f64 = 131_072.0;

// The arithmetic wraps, so that a loop over it is vectorised.
impl Float8 {
    #[inline(always)]
    pub fn widen(&self, byte: u8) -> f64 {
        let code = byte & 0x7f;
        let binade = (i32::from(code) >> self.fraction_bits).max(1).wrapping_sub(1);
        let steps = i32::from(code).wrapping_sub(binade << self.fraction_bits);
        let magnitude = if code > self.top {
            f64::NAN
        } else if code == self.top && self.top_is_infinity {
            f64::INFINITY
        } else {
            f64::from(steps)
                * power_of_two(binade.wrapping_add(self.least_exponent - self.fraction_bits))
        };
        if byte == code { magnitude } else { -magnitude }
    }

    /// Rounds to the nearest, with ties to even.
    #[inline(always)]
    pub fn narrow(&self, value: f64) -> u8 {
        let magnitude = value.abs().min(HUGE);
        let exponent =
            ((magnitude.to_bits() >> 52) as i32).wrapping_sub(1023).max(self.least_exponent);
        // Beside 2^52, a double's last place is worth 1, so the sum's low bits are the rounded steps.
        let steps =
            magnitude * power_of_two(self.fraction_bits.wrapping_sub(exponent)) + power_of_two(52);
        let code = (exponent.wrapping_sub(self.least_exponent) << self.fraction_bits)
            .wrapping_add(steps.to_bits() as i32);
        let byte = code.min(self.top.into()) as u8 | u8::from(value.is_sign_negative()) << 7;
        if value.is_nan() { 0x7f } else { byte }
    }
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits((exponent.wrapping_add(1023) as u64) << 52)
}

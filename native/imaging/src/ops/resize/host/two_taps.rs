//! OpenCV's first pass, which mixes each pixel of a line with the next. The compiler does not find the
//! shuffles that this needs, so they are written out for AVX2.

use super::super::taps::Taps;
use super::prefetch;

pub struct TwoTaps {
    /// For each output pixel, the weights of its first source pixel and of the next.
    weights: Vec<[u16; 2]>,
    /// For each channel, its byte in the first pixel and in the next.
    bytes: Vec<[u8; 2]>,
}

impl TwoTaps {
    /// A pixel takes `step` bytes, four at most, and each channel starts at one of the `shifts`, in bits.
    pub fn new(taps: &Taps, step: usize, shifts: &[u32]) -> Self {
        // At an edge, the first pixel has both weights.
        let weigh = |(index, (&a, &b)): (usize, (&i32, &i32))| match taps.sources(index).len() {
            1 => [(a + b) as u16, 0],
            _ => [a as u16, b as u16],
        };
        Self {
            weights: taps.weights(0).iter().zip(taps.weights(1)).enumerate().map(weigh).collect(),
            bytes: shifts.iter().map(|it| [*it as u8 / 8, *it as u8 / 8 + step as u8]).collect(),
        }
    }

    /// Fills a plane of `out` for each channel, and starts to load the line that is `ahead` bytes on.
    ///
    /// # Safety
    /// The line has eight bytes at each of the `starts`, of which there is one for each output pixel.
    pub unsafe fn mix(&self, line: *const u8, ahead: usize, starts: &[u32], out: &mut [u16]) {
        assert!(starts.len() == self.weights.len() && out.len() == starts.len() * self.bytes.len());
        #[cfg(target_arch = "x86_64")]
        if starts.len() >= 8 && is_x86_feature_detected!("avx2") {
            // SAFETY: the caller's promise, and the checks above.
            return unsafe { self.mix_eights(line, ahead, starts, out) };
        }
        for (out, bytes) in out.chunks_exact_mut(starts.len()).zip(&self.bytes) {
            for (out, (&start, weights)) in out.iter_mut().zip(starts.iter().zip(&self.weights)) {
                let at = line.wrapping_add(start as usize);
                prefetch(at.wrapping_add(ahead));
                // SAFETY: the caller's promise, and each byte is one of the first eight.
                let level = |tap: usize| unsafe { at.add(bytes[tap].into()).read() };
                let part = |tap: usize| u32::from(level(tap)) * u32::from(weights[tap]);
                *out = ((part(0) + part(1)) >> 4) as u16;
            }
        }
    }

    /// # Safety
    /// As for `mix`, with its checks.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    unsafe fn mix_eights(&self, line: *const u8, ahead: usize, starts: &[u32], out: &mut [u16]) {
        use std::arch::x86_64::*;
        // A vector's half has the bytes of two pixels. These widen a channel's four, to either end of it.
        let mut picks = [[_mm256_setzero_si256(); 2]; 4];
        for (pick, &[a, b]) in picks.iter_mut().zip(&self.bytes) {
            let four = i64::from_le_bytes([a, 128, b, 128, a + 8, 128, b + 8, 128]);
            *pick = [_mm256_set_epi64x(-1, four, -1, four), _mm256_set_epi64x(four, -1, four, -1)];
        }
        let (width, picks, ahead) =
            (starts.len(), &picks[..self.bytes.len()], line.wrapping_add(ahead));
        // The last eight overlap those before.
        for first in (0..width).step_by(8).map(|it| it.min(width - 8)) {
            // SAFETY: the eight pixels are within the starts, the weights and each plane.
            unsafe {
                let load = |index: usize| {
                    let start = *starts.get_unchecked(first.wrapping_add(index)) as usize;
                    if index.is_multiple_of(4) {
                        prefetch(ahead.wrapping_add(start));
                    }
                    line.add(start).cast::<i64>().read_unaligned()
                };
                let low = _mm256_set_epi64x(load(5), load(4), load(1), load(0));
                let high = _mm256_set_epi64x(load(7), load(6), load(3), load(2));
                let weights = _mm256_loadu_si256(self.weights.as_ptr().add(first).cast());
                let mut to = out.as_mut_ptr().add(first);
                for pick in picks {
                    let pairs = _mm256_or_si256(
                        _mm256_shuffle_epi8(low, pick[0]),
                        _mm256_shuffle_epi8(high, pick[1]),
                    );
                    let sums = _mm256_srli_epi32::<4>(_mm256_madd_epi16(pairs, weights));
                    let halves =
                        (_mm256_castsi256_si128(sums), _mm256_extracti128_si256::<1>(sums));
                    _mm_storeu_si128(to.cast(), _mm_packus_epi32(halves.0, halves.1));
                    to = to.wrapping_add(width);
                }
            }
        }
    }
}

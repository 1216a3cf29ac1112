//! Where a YUV frame has each pixel's samples, and the red, green and blue that they stand for.
//! `common.cuh` has the same arithmetic.
//!
//! Each chroma sample serves its two or four pixels unchanged, as in OpenCV.

/// How a frame's samples are arranged. `common.cuh` has these in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Format {
    /// `{rows, w, 1}`: the luma rows, then half as many in which U and V alternate.
    Nv12,
    /// `{rows, w, 1}`: the luma rows, then the U plane and the V plane. Each of the mat's rows
    /// holds two of theirs.
    I420,
    /// `{h, w, 2}`: luma in the first channel, and U and V alternating in the second.
    Yuyv,
}

/// The standard whose weights make luma from red, green and blue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Matrix {
    Bt601,
    Bt709,
}

/// A frame's format, and weights with 16 bits after the point. This is `struct Yuv` of `common.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Yuv {
    format: Format,
    luma: i32,
    red_v: i32,
    green_u: i32,
    green_v: i32,
    blue_u: i32,
    /// For each colour: the offsets of luma and chroma, and a half for rounding.
    bias: [i32; 3],
}

/// How to read one picture or frame. This is `struct Picture` of `common.cuh`, without its address.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Picture {
    /// The bytes from one row, one column and one channel to the next. A grey picture's last is 0.
    pub row: u64,
    pub column: u64,
    pub channel: u64,
    /// In pixels, so a frame's chroma rows do not count.
    pub height: u32,
    pub width: u32,
}

impl Yuv {
    /// Limited range has luma from 16 to 235 and chroma from 16 to 240. Full range has 0 to 255.
    pub fn new(format: Format, matrix: Matrix, full_range: bool) -> Self {
        let (red, blue) = match matrix {
            Matrix::Bt601 => (0.299, 0.114),
            Matrix::Bt709 => (0.2126, 0.0722),
        };
        let (black, luma, chroma) =
            if full_range { (0, 1.0, 1.0) } else { (16, 255.0 / 219.0, 255.0 / 224.0) };
        let (v, u) = (2.0 * (1.0 - red) * chroma, 2.0 * (1.0 - blue) * chroma);
        let green = 1.0 - red - blue;
        let [luma, red_v, green_u, green_v, blue_u] =
            [luma, v, -u * blue / green, -v * red / green, u]
                .map(|weight: f64| (weight * 65_536.0).round() as i32);
        let bias = [red_v, green_u + green_v, blue_u].map(|sum| 32_768 - black * luma - 128 * sum);
        Self { format, luma, red_v, green_u, green_v, blue_u, bias }
    }

    /// The height and width of the frame in a mat of this shape, if it can hold one.
    pub(super) fn size(&self, shape: &[u64]) -> Option<[u64; 2]> {
        let size = match (self.format, shape) {
            (Format::Yuyv, &[h, w, 2]) => [h, w],
            // An odd number of luma rows has a chroma row for the last one alone.
            (Format::Nv12 | Format::I420, &[rows, w, 1]) if rows % 3 != 1 => {
                [rows - rows.div_ceil(3), w]
            }
            _ => return None,
        };
        size[1].is_multiple_of(2).then_some(size)
    }

    /// Where a row of pixels starts among the Y, the U and the V samples.
    fn line(&self, frame: &Picture, row: u64) -> [u64; 3] {
        let (height, width) = (u64::from(frame.height), u64::from(frame.width));
        let at = |row: u64, column: u64| row * frame.row + column * frame.column;
        let half = |index: u64| at(height + index / 2, index % 2 * (width / 2));
        let [u, v] = match self.format {
            Format::Nv12 => [0, 1].map(|column| at(height + row / 2, column)),
            Format::I420 => [0, height.div_ceil(2)].map(|plane| half(plane + row / 2)),
            Format::Yuyv => [0, 1].map(|column| at(row, column) + frame.channel),
        };
        [at(row, 0), u, v]
    }

    /// Fills planes of red, green and blue with a row's pixels, from the even column `first` on.
    ///
    /// # Safety
    /// Those pixels are whole pairs of the frame, which is in host memory at `data`.
    pub(super) unsafe fn read(
        &self,
        (data, frame): (u64, &Picture),
        row: u64,
        first: u64,
        planes: [&mut [u8]; 3],
    ) {
        let (luma, [y, u, v]) = (frame.column as usize, self.line(frame, row));
        let chroma = if self.format == Format::I420 { luma } else { 2 * luma };
        let starts = [(y, 2 * luma), (u, chroma), (v, chroma)]
            .map(|(line, step)| (data + line + first / 2 * step as u64) as *const u8);
        let planes = planes.map(|it| it.as_chunks_mut().0);
        // SAFETY: the caller's promise, and those are the steps between the pixels' samples.
        unsafe { convert(self, starts, [luma, chroma], planes) }
    }

    #[inline(always)]
    fn rgb(&self, y: u8, u: u8, v: u8) -> [u8; 3] {
        let times = |sample: u8, weight: i32| weight.wrapping_mul(sample.into());
        let green = times(u, self.green_u).wrapping_add(times(v, self.green_v));
        let level = |chroma: i32, bias: i32| {
            (times(y, self.luma).wrapping_add(chroma.wrapping_add(bias)) >> 16).clamp(0, 255) as u8
        };
        [
            level(times(v, self.red_v), self.bias[0]),
            level(green, self.bias[1]),
            level(times(u, self.blue_u), self.bias[2]),
        ]
    }

    /// # Safety
    /// As for `convert`.
    #[inline(always)]
    unsafe fn pairs(
        self,
        [y, u, v]: [*const u8; 3],
        [luma, chroma]: [usize; 2],
        planes: [&mut [[u8; 2]]; 3],
    ) {
        let [red, green, blue] = planes;
        let (green, blue) = (&mut green[..red.len()], &mut blue[..red.len()]);
        for pair in 0..red.len() {
            let (at, shared) = (pair.wrapping_mul(2).wrapping_mul(luma), pair.wrapping_mul(chroma));
            // SAFETY: the caller's promise.
            let (a, b, u, v) =
                unsafe { (*y.add(at), *y.add(at).add(luma), *u.add(shared), *v.add(shared)) };
            let (a, b) = (self.rgb(a, u, v), self.rgb(b, u, v));
            (red[pair], green[pair], blue[pair]) = ([a[0], b[0]], [a[1], b[1]], [a[2], b[2]]);
        }
    }
}

gpu_mat_core::vectorised! {
    /// `steps` are the bytes from one luma sample to the next, and from one chroma sample to the next.
    ///
    /// # Safety
    /// From the `starts` of Y, U and V, there are samples for each pair of the planes.
    unsafe fn convert(yuv: &Yuv, starts: [*const u8; 3], steps: [usize; 2], planes: [&mut [[u8; 2]]; 3]) {
        // SAFETY: the caller's promise. Only a loop with constant steps is vectorised.
        unsafe {
            match steps {
                [1, 1] => yuv.pairs(starts, [1, 1], planes),
                [1, 2] => yuv.pairs(starts, [1, 2], planes),
                [2, 4] => yuv.pairs(starts, [2, 4], planes),
                _ => yuv.pairs(starts, steps, planes),
            }
        }
    }
}

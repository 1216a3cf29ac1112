//! Where a YUV frame has each pixel's samples, and the red, green and blue that they stand for.
//! `common.cuh` has the same arithmetic.
//!
//! Each chroma sample serves its two or four pixels unchanged, as in OpenCV.

use std::ops::Range;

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
    /// `{rows, w, 2}`: like NV12, with two bytes for each sample. Its 10 bits are the high ones.
    P010,
    /// `{3 * h, w, 1}`: the Y, the U and the V plane, all of one size.
    I444,
}

/// How a stored frame becomes the upright picture. `common.cuh` has the same bits.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Turn(u32);

impl Turn {
    const TRANSPOSES: u32 = 1;
    /// The stored rows, and the stored columns, are taken backwards.
    const FLIPS: [u32; 2] = [2, 4];

    /// Mirrors left and right if asked to, and then rotates clockwise.
    pub fn new(quarters: u32, mirror: bool) -> Self {
        let [rows, columns] = Self::FLIPS;
        let rotation = [0, Self::TRANSPOSES | rows, rows | columns, Self::TRANSPOSES | columns];
        Self(rotation[quarters as usize % 4] ^ if mirror { columns } else { 0 })
    }

    /// Puts a pair, such as a height and a width, in the other picture's order.
    pub(super) fn arrange<T>(self, [first, second]: [T; 2]) -> [T; 2] {
        if self.0 & Self::TRANSPOSES != 0 { [second, first] } else { [first, second] }
    }

    pub(super) fn flips(self) -> [bool; 2] {
        Self::FLIPS.map(|bit| self.0 & bit != 0)
    }
}

/// The standard whose weights make luma from red, green and blue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Matrix {
    Bt601,
    Bt709,
    Bt2020,
}

/// A frame's format, and weights with 16 bits after the point. This is `struct Yuv` of `common.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Yuv {
    format: Format,
    pub(super) turn: Turn,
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
    pub fn new(format: Format, matrix: Matrix, full_range: bool, turn: Turn) -> Self {
        let (red, blue) = match matrix {
            Matrix::Bt601 => (0.299, 0.114),
            Matrix::Bt709 => (0.2126, 0.0722),
            Matrix::Bt2020 => (0.2627, 0.0593),
        };
        // A level of 8 bits is this many of the samples' own.
        let unit = if format == Format::P010 { 4 } else { 1 };
        let (black, spans) = if full_range {
            (0, [256 * unit - 1; 2])
        } else {
            (16 * unit, [219 * unit, 224 * unit])
        };
        let [luma, chroma] = spans.map(|span| 255.0 / f64::from(span));
        let (v, u) = (2.0 * (1.0 - red) * chroma, 2.0 * (1.0 - blue) * chroma);
        let green = 1.0 - red - blue;
        let [luma, red_v, green_u, green_v, blue_u] =
            [luma, v, -u * blue / green, -v * red / green, u]
                .map(|weight: f64| (weight * 65_536.0).round() as i32);
        let bias =
            [red_v, green_u + green_v, blue_u].map(|sum| 32_768 - black * luma - 128 * unit * sum);
        Self { format, turn, luma, red_v, green_u, green_v, blue_u, bias }
    }

    /// The height and width of the frame in a mat of this shape, if it can hold one.
    pub(super) fn size(&self, shape: &[u64]) -> Option<[u64; 2]> {
        let size = match (self.format, shape) {
            (Format::Yuyv, &[h, w, 2]) => [h, w],
            (Format::I444, &[rows, w, 1]) if rows % 3 == 0 => [rows / 3, w],
            // An odd number of luma rows has a chroma row for the last one alone.
            (Format::Nv12 | Format::I420, &[rows, w, 1]) | (Format::P010, &[rows, w, 2])
                if rows % 3 != 1 =>
            {
                [rows - rows.div_ceil(3), w]
            }
            _ => return None,
        };
        size[1].is_multiple_of(2).then_some(size)
    }

    /// Where a stored row of pixels starts among the Y, the U and the V samples.
    fn row(&self, frame: &Picture, row: u64) -> [u64; 3] {
        let (height, width) = (u64::from(frame.height), u64::from(frame.width));
        let at = |row: u64, column: u64| row * frame.row + column * frame.column;
        let half = |index: u64| at(height + index / 2, index % 2 * (width / 2));
        let [u, v] = match self.format {
            Format::Nv12 | Format::P010 => [0, 1].map(|column| at(height + row / 2, column)),
            Format::I420 => [0, height.div_ceil(2)].map(|plane| half(plane + row / 2)),
            Format::Yuyv => [0, 1].map(|column| at(row, column) + frame.channel),
            Format::I444 => [1, 2].map(|plane| at(plane * height + row, 0)),
        };
        [at(row, 0), u, v]
    }

    /// How far a stored column's Y, U and V are from a row's start.
    fn column(&self, frame: &Picture, column: u64) -> [u64; 3] {
        let shared = match self.format {
            Format::I420 => column / 2,
            Format::I444 => column,
            Format::Nv12 | Format::P010 | Format::Yuyv => column & !1,
        };
        [column, shared, shared].map(|it| it * frame.column)
    }

    /// The same for a row of the upright picture, with an `axis` of 0, or for a column.
    fn upright(&self, frame: &Picture, axis: usize, index: u64) -> [u64; 3] {
        let axis = self.turn.arrange([0, 1])[axis];
        let last = u64::from([frame.height, frame.width][axis]) - 1;
        let index = if self.turn.flips()[axis] { last - index } else { index };
        if axis == 0 { self.row(frame, index) } else { self.column(frame, index) }
    }

    /// The columns to read, so as to have those that are `wanted`.
    pub(super) fn columns(&self, frame: &Picture, wanted: Range<usize>) -> Columns {
        if self.turn == Turn::default() && self.format != Format::I444 {
            return Columns {
                range: wanted.start & !1..wanted.end.next_multiple_of(2),
                places: Vec::new(),
            };
        }
        let places = wanted.clone().map(|column| self.upright(frame, 1, column as u64)).collect();
        Columns { range: wanted, places }
    }

    /// Converts these columns of an upright row.
    ///
    /// # Safety
    /// Those pixels are in the frame, which is in host memory at `data`, and `out` has room for them.
    pub(super) unsafe fn read(
        &self,
        (data, frame): (u64, &Picture),
        row: u64,
        columns: &Columns,
        out: Pixels,
    ) {
        let (line, high) = (self.upright(frame, 0, row), frame.channel as usize);
        let samples = |column: [u64; 3]| {
            [0, 1, 2].map(|it| data.wrapping_add(line[it]).wrapping_add(column[it]) as *const u8)
        };
        if columns.places.is_empty() {
            let [luma, chroma, _] = self.column(frame, 2).map(|it| it as usize);
            let starts = samples(self.column(frame, columns.range.start as u64));
            // SAFETY: the caller's promise, and those are the steps between the pixels' samples.
            return unsafe {
                convert(self, starts, [luma / 2, chroma, high], columns.range.len() / 2, out)
            };
        }
        let Pixels::Planes([red, green, blue]) = out else { unreachable!("only pairs are packed") };
        for (index, &column) in columns.places.iter().enumerate() {
            // SAFETY: the caller's promise, and those are one pixel's samples.
            let [y, u, v] =
                samples(column).map(|at| unsafe { sample(at, self.format == Format::P010, high) });
            [red[index], green[index], blue[index]] = self.rgb(y, u, v).map(|it| (it >> 16) as u8);
        }
    }

    /// Each level has 16 bits after the point.
    #[inline(always)]
    fn rgb(&self, y: i32, u: i32, v: i32) -> [u32; 3] {
        let green = u.wrapping_mul(self.green_u).wrapping_add(v.wrapping_mul(self.green_v));
        let level = |chroma: i32, bias: i32| {
            y.wrapping_mul(self.luma).wrapping_add(chroma.wrapping_add(bias)).clamp(0, 0xff_ffff)
                as u32
        };
        [
            level(v.wrapping_mul(self.red_v), self.bias[0]),
            level(green, self.bias[1]),
            level(u.wrapping_mul(self.blue_u), self.bias[2]),
        ]
    }

    /// # Safety
    /// As for `convert`.
    #[inline(always)]
    unsafe fn pairs(
        self,
        starts: [*const u8; 3],
        is_deep: bool,
        steps: [usize; 3],
        count: usize,
        out: Pixels,
    ) {
        // Two levels, which have 16 bits after the point.
        let both = |a: u32, b: u32| ((a >> 16 | (b >> 8 & 0xff00)) as u16).to_le_bytes();
        // SAFETY: the caller's promise.
        unsafe {
            match out {
                Pixels::Planes(planes) => {
                    let [red, green, blue] = planes.map(|it| it.as_mut_ptr().cast::<[u8; 2]>());
                    self.each_pair(starts, is_deep, steps, count, |pair, a, b| {
                        red.add(pair).write(both(a[0], b[0]));
                        green.add(pair).write(both(a[1], b[1]));
                        blue.add(pair).write(both(a[2], b[2]));
                    });
                }
                Pixels::Packed(row, is_bgr) => {
                    self.each_pair(starts, is_deep, steps, count, |pair, a, b| {
                        let order =
                            |[r, g, b]: [u32; 3]| if is_bgr { [b, g, r] } else { [r, g, b] };
                        let (a, b, at) =
                            (order(a), order(b), row.cast::<[u8; 2]>().add(pair.wrapping_mul(3)));
                        at.write(both(a[0], a[1]));
                        at.add(1).write(both(a[2], b[0]));
                        at.add(2).write(both(b[1], b[2]));
                    })
                }
            }
        }
    }

    /// # Safety
    /// As for `convert`.
    #[inline(always)]
    unsafe fn each_pair(
        self,
        [y, u, v]: [*const u8; 3],
        is_deep: bool,
        [luma, chroma, high]: [usize; 3],
        count: usize,
        put: impl Fn(usize, [u32; 3], [u32; 3]),
    ) {
        for pair in 0..count {
            let (at, shared) = (pair.wrapping_mul(2).wrapping_mul(luma), pair.wrapping_mul(chroma));
            // SAFETY: the caller's promise. Neighbouring bytes are read and written as one, which saves shuffles.
            let ([a, b], u, v) = unsafe {
                let read = |at: *const u8| sample(at, is_deep, high);
                let lumas = match luma {
                    1 if !is_deep => {
                        let both =
                            i32::from(u16::from_le(y.add(at).cast::<u16>().read_unaligned()));
                        [both & 255, both >> 8]
                    }
                    _ => [read(y.add(at)), read(y.add(at).add(luma))],
                };
                (lumas, read(u.add(shared)), read(v.add(shared)))
            };
            put(pair, self.rgb(a, u, v), self.rgb(b, u, v));
        }
    }
}

/// Neighbouring columns of the upright picture.
pub(super) struct Columns {
    pub range: Range<usize>,
    /// Where each one's samples are. It is empty if they are whole pairs of stored columns, in order.
    places: Vec<[u64; 3]>,
}

impl Columns {
    /// Whether they are exactly these, and whole pairs.
    pub fn are_pairs_of(&self, wanted: Range<usize>) -> bool {
        self.places.is_empty() && self.range == wanted
    }
}

/// Where a row's colours go.
pub(super) enum Pixels<'a> {
    /// Red, green and blue.
    Planes([&'a mut [u8]; 3]),
    /// Three bytes for each pixel, and whether blue comes first. The columns must be whole pairs.
    Packed(*mut u8, bool),
}

/// # Safety
/// `at` is a sample. One of P010 has its second byte `high` bytes later.
#[inline(always)]
unsafe fn sample(at: *const u8, is_deep: bool, high: usize) -> i32 {
    // SAFETY: the caller's promise.
    unsafe {
        if is_deep { i32::from(*at.add(high)) << 2 | i32::from(*at >> 6) } else { (*at).into() }
    }
}

gpu_mat_core::vectorised! {
    /// `steps` are the bytes to the next luma sample, to the next chroma sample, and to a sample's high byte.
    ///
    /// # Safety
    /// From the `starts` of Y, U and V, there are samples for `count` pairs of pixels, and `out` has room for them.
    unsafe fn convert(yuv: &Yuv, starts: [*const u8; 3], steps: [usize; 3], count: usize, out: Pixels) {
        // SAFETY: the caller's promise. Only a loop with constant steps is vectorised.
        unsafe {
            match (yuv.format == Format::P010, steps) {
                (false, [1, 1, _]) => yuv.pairs(starts, false, [1, 1, 0], count, out),
                (false, [1, 2, _]) => yuv.pairs(starts, false, [1, 2, 0], count, out),
                (false, [2, 4, _]) => yuv.pairs(starts, false, [2, 4, 0], count, out),
                (true, [2, 4, 1]) => yuv.pairs(starts, true, [2, 4, 1], count, out),
                (is_deep, _) => yuv.pairs(starts, is_deep, steps, count, out),
            }
        }
    }
}

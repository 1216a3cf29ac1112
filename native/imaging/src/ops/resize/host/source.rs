//! Reads a picture's rows, and resizes them across.
//!
//! A *line* is a row in which the four bytes from a pixel's start hold all its channels, so that one
//! load fetches a pixel. Most rows are lines as they are. Any other is copied to one first.

use std::ops::Range;

use gpu_mat_core::{Result, vectorised};

use super::super::plan::Plan;
use super::super::taps::{Filter, Taps};
use super::super::yuv::{Columns, Picture, Pixels, Yuv};
use super::two_taps::TwoTaps;
use super::{HALF, finish};
use crate::scratch;

pub struct Source<'a> {
    picture: &'a Picture,
    data: u64,
    yuv: Option<(&'a Yuv, Columns)>,
    taps: &'a Taps,
    /// The columns that are read.
    columns: Range<usize>,
    /// The picture's channel for each of the output's.
    channels: &'a [u64],
    /// Whether the picture's own bytes make a line.
    is_packed: bool,
    line: Vec<u8>,
    /// The current line: that one, or the picture's own bytes.
    current: *const u8,
    /// The bytes from one pixel of the line to the next, and the bit at which each channel starts.
    step: usize,
    shifts: Vec<u32>,
    /// Where each output pixel's first source pixel is in the line.
    starts: Vec<u32>,
    two_taps: Option<TwoTaps>,
    /// The bytes from the current row to one that is needed soon.
    ahead: usize,
    pixels: Vec<u32>,
    sums: Vec<i32>,
    /// A YUV row as red, green and blue.
    planes: [Vec<u8>; 3],
}

impl<'a> Source<'a> {
    /// # Safety
    /// The picture is in host memory at `data`, and has the taps' columns and each row that is asked for.
    pub unsafe fn new(
        plan: &'a Plan,
        picture: &'a Picture,
        data: u64,
        taps: &'a Taps,
    ) -> Result<Self> {
        let (yuv, width) = (plan.recipe.yuv.as_ref(), taps.visible.len());
        let channels = &plan.recipe.channels[..plan.shape[1] as usize];
        let (first, end) = (taps.sources(0).start, taps.sources(width - 1).end);
        let yuv = yuv.map(|yuv| (yuv, yuv.columns(picture, first..end)));
        let columns = yuv.as_ref().map_or(first..end, |(_, it)| it.range.clone());
        let bytes = channels.iter().map(|c| c * picture.channel);
        let is_packed = yuv.is_none() && picture.column <= 4 && bytes.clone().all(|byte| byte < 4);
        let (step, shifts): (_, Vec<u64>) = match yuv {
            _ if is_packed => (picture.column as usize, bytes.collect()),
            Some(_) => (4, channels.to_vec()),
            None => (4, (0..channels.len() as u64).collect()),
        };
        let place = |column: usize| ((column - columns.start) * step) as u32;
        let shifts: Vec<_> = shifts.iter().map(|&byte| 8 * byte as u32).collect();
        let planes = || scratch::zeroed(if yuv.is_some() { columns.len() } else { 0 });
        Ok(Self {
            // The taps that a pixel lacks have no weight, but are read too.
            line: scratch::zeroed((columns.len() + taps.most()) * step + 8)?,
            current: std::ptr::null(),
            starts: (0..width).map(|index| place(taps.sources(index).start)).collect(),
            two_taps: (plan.recipe.filter == Filter::Linear)
                .then(|| TwoTaps::new(taps, step, &shifts)),
            shifts,
            ahead: 0,
            pixels: scratch::zeroed(width)?,
            sums: scratch::zeroed(channels.len() * width)?,
            planes: [planes()?, planes()?, planes()?],
            picture,
            data,
            yuv,
            taps,
            columns,
            channels,
            is_packed,
            step,
        })
    }

    /// Says how many rows after the next ones those after them will be.
    pub fn expect_step(&mut self, rows: usize) {
        self.ahead = rows.wrapping_mul(self.picture.row as usize);
    }

    /// The nearest pixels. `keeps_size` says that they are neighbours.
    pub fn pick(&mut self, row: usize, keeps_size: bool, levels: &mut [u8]) {
        let width = self.starts.len();
        if self.read_frame(row) && keeps_size {
            let first = self.taps.sources(0).start - self.columns.start;
            for (out, &channel) in levels.chunks_exact_mut(width).zip(self.channels) {
                out.copy_from_slice(&self.planes[channel as usize][first..][..width]);
            }
            return;
        }
        self.fill_line(row);
        self.gather(0);
        for (out, &shift) in levels.chunks_exact_mut(width).zip(&self.shifts) {
            unpack(&self.pixels, shift, out);
        }
    }

    /// OpenCV's first pass.
    pub fn mix_two(&mut self, row: usize, out: &mut [u16]) {
        self.read_frame(row);
        self.fill_line(row);
        let two_taps = self.two_taps.as_ref().expect("the filter is linear");
        // SAFETY: the line has room for eight bytes after any pixel's start.
        unsafe { two_taps.mix(self.current, self.ahead, &self.starts, out) }
    }

    /// Pillow's first pass.
    pub fn mix_many(&mut self, row: usize, out: &mut [u16]) {
        self.read_frame(row);
        self.fill_line(row);
        self.sums.fill(HALF);
        for tap in 0..self.taps.most() {
            self.gather(tap * self.step);
            add(&self.pixels, &self.shifts, self.taps.weights(tap), &mut self.sums);
        }
        finish(&self.sums, out);
    }

    fn gather(&mut self, offset: usize) {
        let line = self.current.wrapping_add(offset);
        for (pixel, &at) in self.pixels.iter_mut().zip(&self.starts) {
            // SAFETY: the line has room for every tap after any pixel's first, and for four bytes more.
            *pixel = u32::from_le(unsafe { line.add(at as usize).cast::<u32>().read_unaligned() });
        }
    }

    /// Fills the planes, if the picture is a YUV frame.
    fn read_frame(&mut self, row: usize) -> bool {
        let Some((yuv, columns)) = &self.yuv else { return false };
        let planes = Pixels::Planes(self.planes.each_mut().map(|it| &mut it[..]));
        // SAFETY: the promise to `new`.
        unsafe { yuv.read((self.data, self.picture), row as u64, columns, planes) };
        true
    }

    fn fill_line(&mut self, row: usize) {
        let (picture, count) = (self.picture, self.columns.len());
        self.current = self.line.as_ptr();
        if self.yuv.is_some() {
            return pack(self.planes.each_ref().map(|it| &it[..]), self.line.as_chunks_mut().0);
        }
        let start =
            self.data + row as u64 * picture.row + self.columns.start as u64 * picture.column;
        if self.is_packed {
            let (rows, columns) = (u64::from(picture.height) - 1, u64::from(picture.width) - 1);
            // Near the picture's end, the loads would pass it.
            if start + self.line.len() as u64
                <= self.data + rows * picture.row + columns * picture.column
            {
                return self.current = start as *const u8;
            }
            let last = self.shifts.iter().max().map_or(0, |&shift| shift as usize / 8);
            let bytes = &mut self.line[..=(count - 1) * self.step + last];
            // SAFETY: the bytes reach from the first pixel's start to the last one's last channel.
            return unsafe { std::ptr::copy(start as *const u8, bytes.as_mut_ptr(), bytes.len()) };
        }
        for (byte, channel) in self.channels.iter().enumerate() {
            let mut at = start + channel * picture.channel;
            for pixel in &mut self.line.as_chunks_mut::<4>().0[..count] {
                // SAFETY: the promise to `new`, and the channel is the picture's own.
                pixel[byte] = unsafe { (at as *const u8).read() };
                at = at.wrapping_add(picture.column);
            }
        }
    }
}

#[inline(always)]
fn weigh(pixel: u32, shift: u32, weight: i32) -> i32 {
    weight.wrapping_mul((pixel.wrapping_shr(shift) & 255) as i32)
}

vectorised! {
    fn pack(planes: [&[u8]; 3], pixels: &mut [[u8; 4]]) {
        for (pixel, (&red, (&green, &blue))) in pixels.iter_mut().zip(planes[0].iter().zip(planes[1].iter().zip(planes[2]))) {
            *pixel = (u32::from(red) | u32::from(green) << 8 | u32::from(blue) << 16).to_le_bytes();
        }
    }

    fn unpack(pixels: &[u32], shift: u32, levels: &mut [u8]) {
        for (level, pixel) in levels.iter_mut().zip(pixels) {
            *level = pixel.wrapping_shr(shift) as u8;
        }
    }

    fn add(pixels: &[u32], shifts: &[u32], weights: &[i32], sums: &mut [i32]) {
        for (sums, &shift) in sums.chunks_exact_mut(pixels.len()).zip(shifts) {
            for (sum, (&pixel, &weight)) in sums.iter_mut().zip(pixels.iter().zip(weights)) {
                *sum = sum.wrapping_add(weigh(pixel, shift, weight));
            }
        }
    }
}

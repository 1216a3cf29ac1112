//! Turns a picture upright, as its EXIF orientation says.

use gpu_mat_core::{DType, Layout, Mat, Node, Result, Stream};

use crate::ops::convert::mirror;
use crate::picture::Window;
use crate::scratch;

/// From 1 to 8.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Orientation(pub u8);

impl Orientation {
    pub const UPRIGHT: Self = Self(1);

    /// Whether the stored rows are the upright picture's columns.
    pub fn transposes(self) -> bool {
        self.0 > 4
    }

    /// Whether the stored columns, and the stored rows, are in reverse.
    pub fn flips(self) -> [bool; 2] {
        let [rows, columns] = self.mirrored();
        self.arrange([columns, rows])
    }

    /// The same pixels in a stored picture of this width and height: at least one, and none outside it.
    pub fn stored(self, [left, top, right, bottom]: Window, size: [u32; 2]) -> Window {
        let (edges, flips) = (self.arrange([[left, right], [top, bottom]]), self.flips());
        let [[left, right], [top, bottom]] = [0, 1].map(|axis| {
            let first = edges[axis][0].min(size[axis] - 1);
            let end = edges[axis][1].clamp(first + 1, size[axis]);
            if flips[axis] { [size[axis] - end, size[axis] - first] } else { [first, end] }
        });
        [left, top, right, bottom]
    }

    /// Puts a pair, such as a height and a width, in the other picture's order.
    pub fn arrange<T>(self, [first, second]: [T; 2]) -> [T; 2] {
        if self.transposes() { [second, first] } else { [first, second] }
    }

    /// Whether the upright picture's rows, and its columns, are stored in reverse.
    fn mirrored(self) -> [bool; 2] {
        [matches!(self.0, 3 | 4 | 7 | 8), matches!(self.0, 2 | 3 | 6 | 7)]
    }

    /// Copies the `stored` picture into `dst` on their device.
    pub fn copy(self, node: &Node, stored: Mat, dst: &Mat, stream: Option<&Stream>) -> Result<()> {
        let [down, across] = self.arrange([0, 1].map(|axis| stored.layout.strides()[axis]));
        let layout = Layout::new(DType::U8, dst.layout.shape().to_vec(), vec![down, across, 1], 0)?;
        let src = Mat { layout, ..stored };
        match self.mirrored() {
            [false, false] => node.copy(&src, dst, stream),
            mirrored => mirror(node, &src, &mirrored, dst, stream),
        }
    }

    /// Turns dense rows of one or three channels on the CPU. The size is the stored picture's.
    pub fn turn(self, stored: Vec<u8>, size: [u64; 2]) -> Result<Vec<u8>> {
        if self == Self::UPRIGHT {
            return Ok(stored);
        }
        let (mut upright, size) = (scratch::zeroed(stored.len())?, size.map(|side| side as usize));
        let turn =
            if stored.len() == size[0] * size[1] { Self::fill::<1> } else { Self::fill::<3> };
        turn(self, &stored, &mut upright, size);
        Ok(upright)
    }

    fn fill<const CHANNELS: usize>(self, stored: &[u8], upright: &mut [u8], size: [usize; 2]) {
        let ([height, width], [down, across]) = (self.arrange(size), self.arrange([size[1], 1]));
        let ([flip_y, flip_x], stored) = (self.mirrored(), stored.as_chunks::<CHANNELS>().0);
        for (y, row) in upright.as_chunks_mut().0.chunks_exact_mut(width).enumerate() {
            let y = if flip_y { height - 1 - y } else { y };
            for (x, pixel) in row.iter_mut().enumerate() {
                *pixel = stored[y * down + if flip_x { width - 1 - x } else { x } * across];
            }
        }
    }
}

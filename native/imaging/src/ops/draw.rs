//! Draws the outlines of boxes on a picture.

use gpu_mat_core::{Access, DType, Grid, Kernels, Mat, Node, Result, Stream};

use crate::checks::require;

static KERNELS: Kernels = Kernels::new(include_bytes!("draw.gpu"));
const BOXES_PER_LAUNCH: usize = 500;
const BLOCKS_PER_SIDE: u32 = 4;
const THREADS: [u32; 3] = [256, 1, 1];

/// `struct Job` of `draw.cu`.
#[repr(C)]
struct Job {
    data: u64,
    strides: [u64; 3],
    channels: u32,
    color: [u8; 4],
    thickness: u32,
    boxes: [[u16; 4]; BOXES_PER_LAUNCH],
}

/// `picture` is `{h, w, c}` u8. A box is its left, top, right and bottom edge, all within the
/// picture, and its outline is the `thickness` pixels just inside those edges.
pub fn draw_boxes(
    node: &Node,
    picture: &Mat,
    boxes: &[[i64; 4]],
    color: [u8; 4],
    thickness: u16,
    stream: Option<&Stream>,
) -> Result<()> {
    let (layout, device) = (&picture.layout, picture.reference.device());
    let (shape, strides) = (layout.shape(), layout.strides());
    let usable = matches!(shape, [1..=65_535, 1..=65_535, 1..=4]) && layout.dtype() == DType::U8;
    require(usable, "a u8 picture")?;
    let within = |start, end, side| 0 <= start && start <= end && end <= side as i64;
    let inside = |&[left, top, right, bottom]: &[i64; 4]| {
        within(left, right, shape[1]) && within(top, bottom, shape[0])
    };
    require(boxes.iter().all(inside), "boxes within the picture")?;
    node.compute(device, &[(picture, Access::Write)], stream, |at, stream| {
        let mut job = Job {
            data: at[0],
            strides: [strides[0], strides[1], strides[2]],
            channels: shape[2] as u32,
            color,
            thickness: thickness.into(),
            boxes: [[0; 4]; BOXES_PER_LAUNCH],
        };
        let Some(stream) = stream else {
            // SAFETY: each box is within the checked layout.
            boxes.iter().for_each(|edges| unsafe { job.on_host(edges.map(i64::cast_unsigned)) });
            return Ok(());
        };
        for boxes in boxes.chunks(BOXES_PER_LAUNCH) {
            job.boxes.iter_mut().zip(boxes).for_each(|(to, from)| *to = from.map(|it| it as u16));
            let blocks = [BLOCKS_PER_SIDE, 4, boxes.len() as u32];
            let (grid, function) = (
                Grid { blocks, threads: THREADS, shared_bytes: 0 },
                KERNELS.function(device, c"outline")?,
            );
            // SAFETY: the kernel takes one `Job`, and each box is within the checked layout.
            unsafe { function.launch(stream, grid, &mut [(&raw mut job).cast()])? };
        }
        Ok(())
    })
}

impl Job {
    /// # Safety
    /// The box is within the picture, which is in host memory.
    unsafe fn on_host(&self, [left, top, right, bottom]: [u64; 4]) {
        let ([row, column, channel], thickness) = (self.strides, u64::from(self.thickness));
        for y in top..bottom {
            let whole = y < top + thickness || y + thickness >= bottom;
            let gap = if whole { right } else { right.min(left + thickness) };
            for x in (left..gap).chain(right.saturating_sub(thickness).max(gap)..right) {
                for (c, level) in (0..u64::from(self.channels)).zip(self.color) {
                    let at = self.data + y * row + x * column + c * channel;
                    // SAFETY: the caller's promise.
                    unsafe { (at as *mut u8).write(level) };
                }
            }
        }
    }
}

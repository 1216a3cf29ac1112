//! Moves points by an affine matrix.

use gpu_mat_core::{Access, DType, Grid, Kernels, Mat, Node, Result, Stream, in_parallel};

use crate::checks::{Placed, elementwise, require};

static KERNELS: Kernels = Kernels::new(include_bytes!("cloud.gpu"));
/// The points that are worth another thread on the host.
const GRAIN: u64 = 1 << 15;
const THREADS: u32 = 256;
const POINTS_PER_THREAD: u64 = 2;

#[repr(C)]
struct Side {
    data: u64,
    row: u64,
    point: u64,
    lane: u64,
}

/// `struct Job` of `cloud.cu`.
#[repr(C)]
struct Job {
    dst: Side,
    src: Side,
    count: u64,
    width: u64,
    matrix: [f32; 12],
    carry: u32,
}

/// Both mats are `{h, w, 3 | 4}` f32, and may be the same. `matrix` is three rows of four. A point
/// that is or becomes not finite is NaN afterwards, and a fourth lane keeps its bits.
pub fn transform(
    node: &Node,
    src: &Mat,
    dst: &Mat,
    matrix: [f32; 12],
    stream: Option<&Stream>,
) -> Result<()> {
    let (from, to, device) = (&src.layout, &dst.layout, src.reference.device());
    let alike = from.shape() == to.shape() && [from.dtype(), to.dtype()] == [DType::F32; 2];
    require(alike && matches!(to.shape(), [_, _, 3 | 4]), "f32 points with 3 or 4 lanes")?;
    node.compute(device, &[(src, Access::Read), (dst, Access::Write)], stream, |at, stream| {
        if to.bytes() == 0 {
            return Ok(());
        }
        let (source, target, lanes) = ((at[0], from), (at[1], to), to.shape()[2]);
        elementwise(source, target)?;
        let (dst, src, width, count) =
            (Side::new(target), Side::new(source), to.shape()[1], to.bytes() / 4 / lanes);
        let gapless = [&dst, &src].iter().all(|side| side.row == side.point * width);
        let packed = lanes == 4
            && [&dst, &src]
                .iter()
                .all(|side| side.lane == 4 && (side.data | side.row | side.point) % 16 == 0);
        let carry = u32::from(lanes == 4 && at[0] != at[1]);
        let mut job =
            Job { dst, src, count, width: if gapless { count } else { width }, matrix, carry };
        // SAFETY: the job covers the two checked layouts, which are aligned as the kernel needs.
        unsafe {
            let Some(stream) = stream else {
                in_parallel(count, GRAIN, |points| move_points(&job, points));
                return Ok(());
            };
            let blocks = count.div_ceil(u64::from(THREADS) * POINTS_PER_THREAD) as u32;
            let function = KERNELS.function(device, if packed { c"packed" } else { c"strided" })?;
            function.launch(stream, Grid::linear(blocks, THREADS), &mut [(&raw mut job).cast()])
        }
    })
}

impl Side {
    fn new((data, layout): Placed) -> Self {
        let [row, point, lane] =
            [0, 1, 2].map(|axis| if layout.shape()[axis] > 1 { layout.strides()[axis] } else { 0 });
        Self { data, row, point, lane }
    }

    #[inline(always)]
    fn lane(&self, (row, column): (u64, u64), lane: u64) -> *mut u32 {
        let steps = [(row, self.row), (column, self.point), (lane, self.lane)];
        steps.iter().fold(self.data, |at, (index, step)| at.wrapping_add(index.wrapping_mul(*step)))
            as *mut u32
    }
}

gpu_mat_core::vectorised! {
    /// # Safety
    /// Both sides are valid, aligned memory.
    unsafe fn move_points(job: &Job, points: std::ops::Range<u64>) {
        let mut next = (points.start / job.width, points.start % job.width);
        for _ in points {
            let at = next;
            next = if at.1 + 1 < job.width { (at.0, at.1 + 1) } else { (at.0 + 1, 0) };
            // SAFETY: the point and its lanes are within both sides.
            unsafe {
                let [x, y, z] =
                    [0, 1, 2].map(|lane| f32::from_bits(job.src.lane(at, lane).read()));
                let moved = [0, 4, 8].map(|row| {
                    let m = &job.matrix[row..row + 4];
                    m[0].mul_add(x, m[1].mul_add(y, m[2].mul_add(z, m[3])))
                });
                let point = if moved.iter().all(|value| value.is_finite()) {
                    moved.map(f32::to_bits)
                } else {
                    [0x7fc0_0000; 3]
                };
                (0..).zip(point).for_each(|(lane, bits)| job.dst.lane(at, lane).write(bits));
                if job.carry != 0 {
                    job.dst.lane(at, 3).write(job.src.lane(at, 3).read());
                }
            }
        }
    }
}

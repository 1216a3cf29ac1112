//! Converts elements between any two types and strides, in double precision.

use gpu_mat_core::{Access, DType, Grid, Kernels, Kind, MAX_RANK, Mat, Node, Result, Stream};

use super::element::{is_integer, load, load_integer, store, store_integer};
use crate::checks::{elementwise, require};

static KERNELS: Kernels = Kernels::new(include_bytes!("convert.gpu"));
const THREADS: u32 = 256;
const MAX_BLOCKS: u64 = 1 << 20;

/// `struct Job` of `convert.cu`.
#[repr(C)]
#[derive(Default)]
struct Job {
    dst: u64,
    src: u64,
    count: u64,
    size: [u64; MAX_RANK],
    dst_stride: [i64; MAX_RANK],
    src_stride: [i64; MAX_RANK],
    scale: f64,
    shift: f64,
    axes: u32,
    scaled: u32,
    from: u32,
    to: u32,
}

/// Sets `dst` to `src * scale + shift`. Integers are rounded to even and saturate, and NaN gives 0.
pub fn convert(
    node: &Node,
    src: &Mat,
    dst: &Mat,
    (scale, shift): (f64, f64),
    stream: Option<&Stream>,
) -> Result<()> {
    run(node, (src, &[]), dst, (scale, shift), stream)
}

/// Copies `src`, with the axes that are `mirrored` taken backwards.
pub(crate) fn mirror(
    node: &Node,
    src: &Mat,
    mirrored: &[bool],
    dst: &Mat,
    stream: Option<&Stream>,
) -> Result<()> {
    run(node, (src, mirrored), dst, (1.0, 0.0), stream)
}

fn run(
    node: &Node,
    (src, mirrored): (&Mat, &[bool]),
    dst: &Mat,
    (scale, shift): (f64, f64),
    stream: Option<&Stream>,
) -> Result<()> {
    let (from, to, device) = (&src.layout, &dst.layout, src.reference.device());
    require(from.shape() == to.shape(), "two mats of one shape")?;
    require(
        from.dtype().kind() != Kind::Complex || to.dtype().kind() == Kind::Complex,
        "a complex type, since any other would lose the imaginary parts: bitcast the mat to \
         floats, and slice the parts from its last axis",
    )?;
    node.compute(device, &[(src, Access::Read), (dst, Access::Write)], stream, |at, stream| {
        if to.bytes() == 0 {
            return Ok(());
        }
        elementwise((at[0], from), (at[1], to))?;
        let mut job = Job {
            dst: at[1],
            src: at[0],
            count: to.bytes() / to.dtype().size(),
            scale,
            shift,
            scaled: u32::from((scale, shift) != (1.0, 0.0)),
            from: from.dtype() as u32,
            to: to.dtype() as u32,
            ..Job::default()
        };
        for (axis, &size) in to.shape().iter().enumerate().rev().filter(|(_, size)| **size > 1) {
            let mut stride = from.strides()[axis] as i64;
            if mirrored.get(axis) == Some(&true) {
                job.src += (size - 1) * stride as u64;
                stride = -stride;
            }
            job.push(size, to.strides()[axis] as i64, stride);
        }
        // SAFETY: the job covers the two checked layouts, which are aligned.
        unsafe {
            let Some(stream) = stream else {
                job.on_host(job.axes as usize, (job.dst, job.src), (to.dtype(), from.dtype()));
                return Ok(());
            };
            let blocks = job.count.div_ceil(u64::from(THREADS) * 4).min(MAX_BLOCKS) as u32;
            KERNELS.function(device, c"convert")?.launch(
                stream,
                Grid::linear(blocks, THREADS),
                &mut [(&raw mut job).cast()],
            )
        }
    })
}

impl Job {
    /// Adds an outer axis. If it continues the previous axis without a gap, the two are merged.
    fn push(&mut self, size: u64, dst: i64, src: i64) {
        let next = self.axes as usize;
        let goes_on = |inner: usize| {
            let end = |stride: i64| stride.checked_mul(self.size[inner] as i64);
            (end(self.dst_stride[inner]), end(self.src_stride[inner])) == (Some(dst), Some(src))
        };
        if next > 0 && goes_on(next - 1) {
            self.size[next - 1] *= size;
        } else {
            (self.size[next], self.dst_stride[next], self.src_stride[next]) = (size, dst, src);
            self.axes += 1;
        }
    }

    /// # Safety
    /// The innermost `axes` are valid, aligned memory from these addresses.
    unsafe fn on_host(&self, axes: usize, (dst, src): (u64, u64), types: (DType, DType)) {
        let axis = axes.saturating_sub(1);
        for index in 0..self.size[axis].max(1) as i64 {
            let dst = dst.wrapping_add_signed(index * self.dst_stride[axis]);
            let src = src.wrapping_add_signed(index * self.src_stride[axis]);
            // SAFETY: the index is within this axis.
            unsafe {
                if axis > 0 {
                    self.on_host(axis, (dst, src), types);
                } else if self.scaled == 0 && is_integer(types.0) && is_integer(types.1) {
                    store_integer(dst, types.0, load_integer(src, types.1));
                } else {
                    let value = load(src, types.1);
                    store(
                        dst,
                        types.0,
                        if self.scaled == 0 { value } else { value * self.scale + self.shift },
                    );
                    if types.0.kind() == Kind::Complex {
                        let imaginary = match types.1.kind() {
                            Kind::Complex => load(src + types.1.size() / 2, types.1) * self.scale,
                            _ => 0.0,
                        };
                        store(dst + types.0.size() / 2, types.0, imaginary);
                    }
                }
            }
        }
    }
}

//! Converts elements between any two types and strides, in double precision.

mod host;

use gpu_mat_core::{Access, DType, Grid, Kernels, Kind, MAX_RANK, Mat, Node, Result, Span, Stream};

use crate::checks::{elementwise, require};

static KERNELS: Kernels = Kernels::new(include_bytes!("convert.gpu"));
const THREADS: u32 = 256;
const MAX_BLOCKS: u64 = 1 << 20;
/// As in `convert.cu`.
const GROUPS: u64 = 2;
/// The types of `convert_dense`.
const COMMON: [DType; 6] = [DType::U8, DType::S32, DType::S64, DType::F16, DType::BF16, DType::F32];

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
    gathers: u32,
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
        let (mut source, target) =
            (Span::new(at[0] - from.offset(), from), Span::new(at[1] - to.offset(), to));
        for axis in (0..mirrored.len()).filter(|&axis| mirrored[axis]) {
            source.address += (source.shape[axis] - 1) * source.strides[axis];
            source.strides[axis] = source.strides[axis].wrapping_neg();
        }
        let factors = Some((scale, shift)).filter(|&it| it != (1.0, 0.0));
        let Some(stream) = stream else {
            // SAFETY: the spans are the two checked layouts, which are aligned.
            unsafe { host::run((&source, from.dtype()), (&target, to.dtype()), factors) };
            return Ok(());
        };
        let mut job = Job {
            dst: target.address,
            src: source.address,
            count: to.bytes() / to.dtype().size(),
            scale,
            shift,
            scaled: factors.is_some().into(),
            from: from.dtype() as u32,
            to: to.dtype() as u32,
            ..Job::default()
        };
        for (axis, &size) in to.shape().iter().enumerate().rev().filter(|(_, size)| **size > 1) {
            job.push(size, target.strides[axis].cast_signed(), source.strides[axis].cast_signed());
        }
        let is_packed = |span: &Span| span.is_dense() && span.address.is_multiple_of(16);
        let is_common = [from, to].iter().all(|it| COMMON.contains(&it.dtype()));
        job.gathers = (!is_packed(&source)).into();
        let can_read = job.gathers == 0 || job.count <= u32::MAX.into();
        let (name, blocks) = if is_common && can_read && is_packed(&target) {
            (c"convert_dense", job.count.div_ceil(u64::from(THREADS) * GROUPS * 4) as u32)
        } else {
            (c"convert", job.count.div_ceil(u64::from(THREADS) * 4).min(MAX_BLOCKS) as u32)
        };
        let (function, grid) = (KERNELS.function(device, name)?, Grid::linear(blocks, THREADS));
        // SAFETY: the job covers the two checked layouts, which are aligned as the kernel needs.
        unsafe { function.launch(stream, grid, &mut [(&raw mut job).cast()]) }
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
}

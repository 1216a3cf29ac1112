//! Strided copies and fills on a GPU: describes each as a job for the kernels of `kernels.cu`.

use cudarc::driver::sys;
use once_cell::sync::OnceCell;

use super::gpu::{Gpu, PerGpu};
use super::module::{Function, Grid, Kernels};
use super::raw_stream::RawStream;
use crate::array::MAX_RANK;
use crate::memory::span::{Axis, Plan};
use crate::{Reason, Result};

static KERNELS: Kernels = Kernels::new(include_bytes!("kernels.gpu"));
const MAX_AXES: usize = MAX_RANK + 1;
const THREADS: u32 = 256;
const UNROLL: u64 = 4;
/// The shortest run that the `shifted` kernel is used for. It copies the unaligned ends of each
/// run byte by byte, and a shorter run has little else.
const SHIFTED_RUN: u64 = 128;
const MAX_BLOCKS: u64 = 1 << 20;

/// Each kernel with 32-bit and with 64-bit indices.
struct Functions {
    copy: [Function; 2],
    fill: [Function; 2],
    shifted: [Function; 2],
    /// This one has only 32-bit indices.
    packed: Function,
}

/// `struct Job` of `kernels.cu`.
#[repr(C)]
#[derive(Default)]
struct Job {
    pattern: [u64; 2],
    dst: u64,
    src: u64,
    first: u64,
    count: u64,
    run: u64,
    from: u64,
    to: u64,
    size: [u64; MAX_AXES],
    dst_stride: [u64; MAX_AXES],
    src_stride: [u64; MAX_AXES],
    axes: u32,
    unit: u32,
}

/// Copies bytes `first..first + len` of a plan.
///
/// # Safety
/// `stream` is a live stream of `gpu`, whose context is current, and the plan's memory stays
/// valid over that range until the work is done.
pub(super) unsafe fn copy(
    gpu: &Gpu,
    stream: sys::CUstream,
    plan: &Plan,
    first: u64,
    len: u64,
) -> Result<()> {
    let (job, kernels) = (Job::new(plan, first, len), kernels(gpu)?);
    // SAFETY: each job writes only the range that the caller vouches for. The shifting kernel
    // reads the aligned 16 bytes around each source byte, which are in the same page.
    unsafe {
        if job.unit < 8 && plan.run >= SHIFTED_RUN {
            job.shifted(plan.run, first, len).launch(&kernels.shifted, stream)
        } else if job.can_be_packed() {
            job.without_lone_run().launch_in_groups(&kernels.packed, 4, stream)
        } else {
            job.without_lone_run().launch(&kernels.copy, stream)
        }
    }
}

/// Sets every element of a plan's destination, which has `len` bytes, to `element`.
///
/// # Safety
/// As for [`copy`].
pub(super) unsafe fn fill(
    gpu: &Gpu,
    stream: sys::CUstream,
    plan: &Plan,
    len: u64,
    element: &[u8],
) -> Result<()> {
    let job = Job { pattern: pattern(element)?, ..Job::new(plan, 0, len) };
    // SAFETY: the job covers the memory that the caller vouches for.
    unsafe { job.without_lone_run().launch(&kernels(gpu)?.fill, stream) }
}

/// The element, repeated over 16 bytes. The fill kernel can write only sizes that divide 16.
fn pattern(element: &[u8]) -> Result<[u64; 2]> {
    let size = element.len();
    if !matches!(size, 1 | 2 | 4 | 8 | 16) {
        return Err(Reason::Argument.because(format!(
            "a GPU fills elements of 1, 2, 4, 8 or 16 bytes, and this one has {size}"
        )));
    }
    let word = |start| u64::from_le_bytes(std::array::from_fn(|at| element[(start + at) % size]));
    Ok([word(0), word(8)])
}

fn kernels(gpu: &Gpu) -> Result<&'static Functions> {
    static LOADED: PerGpu<OnceCell<Functions>> = PerGpu::new();
    LOADED.get(gpu).get_or_try_init(|| {
        let find = |name| KERNELS.function(gpu.device(), name);
        Ok(Functions {
            copy: [find(c"copy_narrow")?, find(c"copy_wide")?],
            fill: [find(c"fill_narrow")?, find(c"fill_wide")?],
            shifted: [find(c"shifted_narrow")?, find(c"shifted_wide")?],
            packed: find(c"copy_packed")?,
        })
    })
}

impl Job {
    /// Bytes `first..first + len` of a plan, in the largest unit that keeps every access aligned:
    /// 1, 2, 4, 8 or 16 bytes. The size of an element plays no part.
    fn new(plan: &Plan, first: u64, len: u64) -> Self {
        let strides = plan.axes.iter().fold(0, |bits, axis| bits | axis.dst | axis.src);
        let unit =
            1 << (16 | strides | plan.dst | plan.src | plan.run | first | len).trailing_zeros();
        let mut job = Self {
            dst: plan.dst,
            src: plan.src,
            first: first / unit,
            count: len / unit,
            unit: unit as u32,
            ..Self::default()
        };
        let run = Axis { size: plan.run / unit, dst: unit, src: unit };
        for (index, axis) in std::iter::once(&run).chain(&plan.axes).enumerate() {
            job.size[index] = axis.size;
            job.dst_stride[index] = axis.dst;
            job.src_stride[index] = axis.src;
            job.axes += 1;
        }
        job
    }

    /// Whether the destination is dense, and four units of it can be written at once.
    fn can_be_packed(&self) -> bool {
        let (unit, mut axes) =
            (u64::from(self.unit), self.size.iter().zip(self.dst_stride).take(self.axes as usize));
        let bytes =
            axes.try_fold(unit, |dense, (size, stride)| (stride == dense).then(|| dense * size));
        unit <= 4
            && bytes.is_some_and(|bytes| bytes / unit <= u32::MAX.into())
            && self.dst.wrapping_add(self.first * unit).is_multiple_of(4 * unit)
    }

    /// The same job. If a run is one unit, the kernel need not divide by its length.
    fn without_lone_run(mut self) -> Self {
        if self.size[0] == 1 && self.axes > 1 {
            [&mut self.size, &mut self.dst_stride, &mut self.src_stride]
                .into_iter()
                .for_each(|it| it.rotate_left(1));
            self.axes -= 1;
        }
        self
    }

    /// The same copy, in units of 16 aligned bytes of the destination.
    fn shifted(mut self, run: u64, first: u64, len: u64) -> Self {
        let (units, runs) = (run.div_ceil(16) + 1, first / run..(first + len).div_ceil(run));
        self.size[0] = units;
        let count = (runs.end - runs.start) * units;
        Self { first: runs.start * units, count, run, from: first, to: first + len, ..self }
    }

    /// # Safety
    /// As for [`copy`].
    unsafe fn launch(self, kernel: &[Function; 2], stream: sys::CUstream) -> Result<()> {
        let largest = self.size.iter().fold(self.first + self.count, |a, &b| a.max(b));
        // SAFETY: the caller's promise.
        unsafe { self.launch_in_groups(&kernel[usize::from(largest > u32::MAX.into())], 1, stream) }
    }

    /// # Safety
    /// As for [`copy`]. Each of the kernel's threads takes `UNROLL` groups of this many units.
    unsafe fn launch_in_groups(
        mut self,
        function: &Function,
        group: u64,
        stream: sys::CUstream,
    ) -> Result<()> {
        let blocks =
            self.count.div_ceil(u64::from(THREADS) * UNROLL * group).min(MAX_BLOCKS) as u32;
        let mut arguments = [(&raw mut self).cast()];
        // SAFETY: the kernel takes one `Job` by value, and the caller vouches for the stream.
        unsafe {
            function.launch(RawStream::new(stream), Grid::linear(blocks, THREADS), &mut arguments)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    #[test]
    fn a_pattern_repeats_an_element_of_any_type_or_of_sixteen_bytes() {
        let bytes: Vec<u8> = (1..=16).collect();
        for size in DType::ALL.map(|dtype| dtype.size() as usize).into_iter().chain([16]) {
            let words = pattern(&bytes[..size]).unwrap();
            assert_eq!(words.map(u64::to_le_bytes).concat(), bytes[..size].repeat(16 / size));
        }
    }

    #[test]
    fn only_a_dense_and_aligned_destination_is_packed() {
        let is_packed = |dst, row| {
            let axes = vec![Axis { size: 5, dst: 3, src: 6 }, Axis { size: 2, dst: row, src: 99 }];
            Job::new(&Plan { dst, src: 4096, run: 3, axes }, 0, 30).can_be_packed()
        };
        assert_eq!([is_packed(64, 15), is_packed(65, 15), is_packed(64, 16)], [true, false, false]);
    }

    #[test]
    fn other_sizes_of_element_are_refused() {
        for size in [0, 3, 12, 32] {
            let error = pattern(&vec![1; size]).unwrap_err();
            assert!(error.message.ends_with(&format!("this one has {size}")), "{error}");
        }
    }
}

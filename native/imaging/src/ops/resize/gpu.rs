//! Runs a plan on a GPU, with one upload of its tables and one kernel launch.

use gpu_mat_core::{
    Allocation, DType, Device, Grid, Layout, Mat, Node, Ptx, RawStream, Result, Wait,
};

use super::plan::Plan;

static PTX: Ptx = Ptx::new(concat!(include_str!("kernels.ptx"), "\0"));
const THREADS: [u32; 3] = [32, 4, 1];
/// `struct Image` of `kernels.cu`, in 64-bit words.
const IMAGE_WORDS: usize = 11;

/// `struct Job` of `kernels.cu`.
#[repr(C)]
struct Job {
    images: u64,
    dst: u64,
    strides: [u64; 4],
    height: u32,
    width: u32,
    dtype: u32,
    pad: [u32; 4],
    scale: [f32; 4],
    shift: [f32; 4],
}

/// Allocates GPU memory for the images' descriptions and the taps.
pub fn scratch(node: &Node, plan: &Plan, device: Device) -> Result<Mat> {
    let bytes = plan.images.len() * IMAGE_WORDS * 8
        + plan.taps.iter().map(|taps| taps.table.len() * 4).sum::<usize>();
    node.allocate(
        &Allocation::like(&Layout::dense(DType::U8, vec![bytes as u64])?, device)?,
        None,
        Wait::Yes,
    )
}

/// # Safety
/// The addresses are those of the mats that the plan was made from, and of its `scratch`. All last
/// until the work on `stream` is done.
pub unsafe fn run(
    node: &Node,
    plan: &Plan,
    (images, dst): (&[u64], u64),
    (scratch, tables): (&Mat, u64),
    stream: RawStream,
) -> Result<()> {
    node.initialize(&scratch.reference, 0, &describe(plan, images, tables))?;
    let ([count, channels, height, width], recipe) =
        (plan.shape.map(|size| size as u32), &plan.recipe);
    let mut job = Job {
        images: tables,
        dst,
        strides: plan.strides,
        height,
        width,
        dtype: plan.dtype as u32,
        pad: recipe.pad.map(u32::from),
        scale: recipe.scale,
        shift: recipe.shift,
    };
    let (names, rows) = if recipe.filter.has_two_taps() {
        ([c"two_taps_1", c"two_taps_2", c"two_taps_3", c"two_taps_4"], 4)
    } else {
        ([c"many_taps_1", c"many_taps_2", c"many_taps_3", c"many_taps_4"], 8)
    };
    let blocks = [width.div_ceil(THREADS[0]), height.div_ceil(THREADS[1] * rows), count];
    let function = PTX.function(scratch.reference.device(), names[channels as usize - 1])?;
    // SAFETY: the kernel takes one `Job`, and touches what the caller vouches for.
    unsafe {
        function.launch(
            stream,
            Grid { blocks, threads: THREADS, shared_bytes: 0 },
            &mut [(&raw mut job).cast()],
        )
    }
}

/// The contents of the scratch mat, which is at `base`.
fn describe(plan: &Plan, addresses: &[u64], base: u64) -> Vec<u8> {
    let mut next = base + (plan.images.len() * IMAGE_WORDS * 8) as u64;
    let axes = plan.taps.iter().map(|taps| {
        let table = next;
        next += taps.table.len() as u64 * 4;
        [table, taps.visible.start as u64 | (taps.visible.len() as u64) << 32]
    });
    let (axes, mut bytes): (Vec<_>, _) = (axes.collect(), Vec::new());
    for (image, &data) in plan.images.iter().zip(addresses) {
        let words = [data, image.row, image.column]
            .into_iter()
            .chain(image.channels)
            .chain(image.taps.iter().flat_map(|&index| axes[index]));
        bytes.extend(words.flat_map(u64::to_le_bytes));
    }
    plan.taps
        .iter()
        .for_each(|taps| bytes.extend(taps.table.iter().flat_map(|value| value.to_le_bytes())));
    bytes
}

//! Runs a plan on a GPU. The images are described in a small kernel's parameters, and that kernel
//! makes their tables. So nothing is uploaded or waited for, and a new size costs no more than an old one.

use gpu_mat_core::{
    Allocation, DType, Device, Grid, Layout, Mat, Node, Ptx, RawStream, Result, Wait,
};

use super::plan::Plan;
use super::taps;

static PTX: Ptx = Ptx::new(concat!(include_str!("kernels.ptx"), "\0"));
const THREADS: [u32; 3] = [32, 4, 1];
/// The size of `struct Image` of `kernels.cu`.
const IMAGE_BYTES: u64 = 88;
const SOURCES_PER_LAUNCH: usize = 40;
/// As in `kernels.cu`.
const TILE_COLUMNS: u32 = 64;
const TILE_ROW_BYTES: u32 = TILE_COLUMNS * 4;
/// With tiles of at most this size, shared memory does not limit how many blocks run at once.
const SMALL_TILE_BYTES: u32 = 16 << 10;
/// The shared memory that every GPU gives a block.
const LARGEST_TILE_BYTES: u32 = 48 << 10;

/// `struct Job` of `kernels.cu`.
#[repr(C)]
struct Job {
    images: u64,
    dst: u64,
    strides: [u64; 4],
    height: u32,
    width: u32,
    dtype: u32,
    filter: u32,
    tile_rows: u32,
    pad: [f32; 4],
    scale: [f32; 4],
    shift: [f32; 4],
}

/// `struct Fit` of `kernels.cu`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Fit {
    table: u64,
    to: f64,
    skipped: f64,
    from: u16,
    start: u16,
    length: u16,
    makes: u16,
}

/// `struct Source` of `kernels.cu`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Source {
    data: u64,
    strides: [u64; 3],
    fits: [Fit; 2],
}

/// `struct Sources` of `kernels.cu`.
#[repr(C)]
struct Sources {
    images: u64,
    channels: [u32; 4],
    filter: u32,
    wide: u32,
    sources: [Source; SOURCES_PER_LAUNCH],
}

/// Allocates GPU memory for the images' descriptions, followed by the tables. Its size is rounded
/// up, so that batches of other images find it in the cache.
pub fn scratch(node: &Node, plan: &Plan, device: Device) -> Result<Mat> {
    let tables: u64 = plan.fits.iter().map(|&fit| table_bytes(plan, fit)).sum();
    let bytes = (plan.images.len() as u64 * IMAGE_BYTES + tables).next_power_of_two();
    node.allocate(
        &Allocation::like(&Layout::dense(DType::U8, vec![bytes])?, device)?,
        None,
        Wait::Yes,
    )
}

fn table_bytes(plan: &Plan, fit: taps::Fit) -> u64 {
    (2 + u64::from(fit.most_sources(plan.recipe.filter, 1))) * fit.visible().len() as u64 * 4
}

/// # Safety
/// The addresses are those of the mats that the plan was made from, and of its `scratch`. All last
/// until the work on `stream` is done.
pub unsafe fn run(
    plan: &Plan,
    (images, dst): (&[u64], u64),
    scratch: u64,
    (device, stream): (Device, RawStream),
) -> Result<()> {
    let ([count, channels, height, width], recipe) =
        (plan.shape.map(|size| size as u32), &plan.recipe);
    let (mut shared_bytes, mut tile_rows, c) = (0, 0, channels as usize - 1);
    let (name, [columns, rows], depth) = if plan.wide {
        (c"wide", [THREADS[0], THREADS[1]], channels)
    } else if recipe.filter.has_two_taps() {
        let names = [c"two_taps_1", c"two_taps_2", c"two_taps_3", c"two_taps_4"];
        (names[c], [THREADS[0], THREADS[1] * 4], count)
    } else if let Some(tile) = tile(plan) {
        (tile_rows, shared_bytes) = tile;
        ([c"tiled_1", c"tiled_2", c"tiled_3", c"tiled_4"][c], [TILE_COLUMNS, tile_rows], count)
    } else {
        let names = [c"many_taps_1", c"many_taps_2", c"many_taps_3", c"many_taps_4"];
        (names[c], [THREADS[0], THREADS[1] * 8], count)
    };
    let mut job = Job {
        images: scratch,
        dst,
        strides: plan.strides,
        height,
        width,
        dtype: plan.dtype as u32,
        filter: recipe.filter as u32,
        tile_rows,
        pad: recipe.pad,
        scale: recipe.scale,
        shift: recipe.shift,
    };
    let blocks = [width.div_ceil(columns), height.div_ceil(rows), depth];
    let (grid, function) =
        (Grid { blocks, threads: THREADS, shared_bytes }, PTX.function(device, name)?);
    // SAFETY: the kernel takes one `Job`, and touches what the caller vouches for.
    unsafe {
        describe(plan, images, scratch, (device, stream))?;
        function.launch(stream, grid, &mut [(&raw mut job).cast()])
    }
}

/// The output rows of a tile, and the shared memory for their source rows. A taller tile repeats
/// less of its neighbours' work. `None` if not even four rows' sources fit.
fn tile(plan: &Plan) -> Option<(u32, u32)> {
    let bytes = |rows| {
        let sources = |image: &super::plan::Image| {
            plan.fits[image.fits[0]].most_sources(plan.recipe.filter, rows)
        };
        plan.images.iter().map(sources).max().unwrap_or(0) * TILE_ROW_BYTES
    };
    [32, 16, 8, 4].into_iter().map(|rows| (rows, bytes(rows))).find(|&(rows, bytes)| {
        bytes <= if rows > 8 { SMALL_TILE_BYTES } else { LARGEST_TILE_BYTES }
    })
}

/// Queues the kernels that fill the scratch memory.
///
/// # Safety
/// As for `run`.
unsafe fn describe(
    plan: &Plan,
    addresses: &[u64],
    scratch: u64,
    (device, stream): (Device, RawStream),
) -> Result<()> {
    const COLUMNS: u32 = 128;
    let mut next = scratch + plan.images.len() as u64 * IMAGE_BYTES;
    let fits = plan.fits.iter().map(|&fit| {
        let (table, visible) = (next, fit.visible());
        next += table_bytes(plan, fit);
        Fit {
            table,
            to: fit.to as f64,
            skipped: (visible.start as i64 - fit.corner) as f64,
            from: fit.from as u16,
            start: visible.start as u16,
            length: visible.len() as u16,
            makes: 1,
        }
    });
    let (mut fits, function) = (fits.collect::<Vec<_>>(), PTX.function(device, c"describe")?);
    let mut all = Sources {
        images: scratch,
        channels: plan.recipe.channels.map(|channel| channel as u32),
        filter: plan.recipe.filter as u32,
        wide: plan.wide.into(),
        sources: [Source::default(); SOURCES_PER_LAUNCH],
    };
    let across = (plan.shape[2].max(plan.shape[3]) as u32).div_ceil(COLUMNS);
    let chunks = plan.images.chunks(SOURCES_PER_LAUNCH).zip(addresses.chunks(SOURCES_PER_LAUNCH));
    for (images, addresses) in chunks {
        for ((source, image), &data) in all.sources.iter_mut().zip(images).zip(addresses) {
            // The first image to use a table makes it.
            let fits = image
                .fits
                .map(|index| Fit { makes: std::mem::take(&mut fits[index].makes), ..fits[index] });
            *source = Source { data, strides: [image.row, image.column, image.channel], fits };
        }
        let blocks = [across, 2, images.len() as u32];
        let grid = Grid { blocks, threads: [COLUMNS, 1, 1], shared_bytes: 0 };
        // SAFETY: the kernel takes one `Sources`, and writes within the room that `scratch` made.
        unsafe { function.launch(stream, grid, &mut [(&raw mut all).cast()])? };
        all.images += images.len() as u64 * IMAGE_BYTES;
    }
    Ok(())
}

//! Runs a plan on a GPU. The images are described in a kernel's parameters, and the GPU works out
//! their taps. So nothing is uploaded or waited for, and a new size costs no more than an old one.

use std::collections::{BTreeMap, BTreeSet};

use gpu_mat_core::{
    Allocation, DType, Device, Function, Grid, Kernels, Layout, Mat, Node, RawStream, Result, Wait,
};

use super::plan::{Image, Plan};
use super::taps;
use super::yuv::{Format, Matrix, Picture, Turn, Yuv};

static KERNELS: Kernels = Kernels::new(include_bytes!("kernels.gpu"));
static CROPS_KERNELS: Kernels = Kernels::new(include_bytes!("crops.gpu"));
static YUV_KERNELS: Kernels = Kernels::new(include_bytes!("yuv.gpu"));
const THREADS: [u32; 3] = [32, 4, 1];
/// The size of `struct Image` of `tables.cuh`.
const IMAGE_BYTES: u64 = 104;
const SOURCES_PER_LAUNCH: usize = 33;
/// As in `direct.cuh`.
const BATCH_WORDS: usize = 488;
const PICTURE_WORDS: usize = 5;
const PLACE_WORDS: usize = 4;
/// As in `tables.cuh`.
const TILE_COLUMNS: u32 = 64;
const TILE_ROW_BYTES: u32 = TILE_COLUMNS * 4;
/// With tiles of at most this size, shared memory does not limit how many blocks run at once.
const SMALL_TILE_BYTES: u32 = 16 << 10;
/// The shared memory that every GPU gives a block.
const LARGEST_TILE_BYTES: u32 = 48 << 10;

/// `struct Job` of `common.cuh`.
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

/// `struct Colors` of `common.cuh`.
#[repr(C)]
struct Colors {
    channels: [u32; 4],
    yuv: Yuv,
}

/// `struct Batch` of `direct.cuh`.
#[repr(C)]
struct Batch {
    job: Job,
    colors: Colors,
    pictures: u64,
    words: [u64; BATCH_WORDS],
}

const _: () = assert!(size_of::<Batch>() == 4088 && size_of::<Sources>() == 3992);

/// `struct Fit` of `kernels.cu`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Fit {
    table: u64,
    to: f64,
    skipped: f64,
    origin: u16,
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
    picture: Picture,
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

/// Whether the plan needs `scratch`. With OpenCV's filters, lone pictures, boxes and YUV frames do without.
pub fn has_tables(plan: &Plan) -> bool {
    // `two_taps` cannot make an image of padding alone, since it reads a table's entry for each pixel.
    let is_blank = |image: &Image| image.fits.iter().any(|fit| fit.visible().is_empty());
    let is_simple = plan.pictures.len() == 1 || plan.images.iter().any(is_blank);
    let direct = (is_simple || plan.recipe.yuv.is_some()) && plan.recipe.filter.has_two_taps();
    !plan.images.is_empty() && !direct
}

/// Allocates GPU memory for the images' descriptions, followed by the tables. Its size is rounded
/// up, so that batches of other images find it in the cache.
pub fn scratch(node: &Node, plan: &Plan, device: Device) -> Result<Mat> {
    let fits: BTreeSet<_> = plan.images.iter().flat_map(|image| image.fits).collect();
    let tables: u64 = fits.into_iter().map(|fit| table_bytes(plan, fit)).sum();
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
/// The addresses are those of the mats that the plan was made from, and of its `scratch` if it
/// has tables. All last until the work on `stream` is done.
pub unsafe fn run(
    plan: &Plan,
    (images, dst): (&[u64], u64),
    scratch: u64,
    (device, stream): (Device, RawStream),
) -> Result<()> {
    let ([count, channels, height, width], recipe) =
        (plan.shape.map(|size| size as u32), &plan.recipe);
    let mut job = Job {
        images: scratch,
        dst,
        strides: plan.strides,
        height,
        width,
        dtype: plan.dtype as u32,
        filter: recipe.filter as u32,
        tile_rows: 0,
        pad: recipe.pad,
        scale: recipe.scale,
        shift: recipe.shift,
    };
    let mut colors = Colors {
        channels: recipe.channels.map(|channel| channel as u32),
        // The kernels for other pictures do not use it.
        yuv: recipe
            .yuv
            .unwrap_or_else(|| Yuv::new(Format::Nv12, Matrix::Bt709, false, Turn::default())),
    };
    let (tabled, c) = (has_tables(plan), channels as usize - 1);
    let kernels = match (recipe.yuv, tabled) {
        (Some(_), _) => &YUV_KERNELS,
        (None, true) => &KERNELS,
        (None, false) => &CROPS_KERNELS,
    };
    if !tabled {
        let names = match plan.wide {
            true => [c"wide_1", c"wide_2", c"wide_3", c"wide_4"],
            false => [c"direct_1", c"direct_2", c"direct_3", c"direct_4"],
        };
        // SAFETY: the caller's promise.
        return unsafe {
            direct(plan, images, (job, colors), &kernels.function(device, names[c])?, stream)
        };
    }
    let mut shared_bytes = 0;
    let (name, [columns, rows], depth) = if plan.wide {
        (c"wide", [THREADS[0], THREADS[1]], channels)
    } else if recipe.filter.has_two_taps() {
        let names = [c"two_taps_1", c"two_taps_2", c"two_taps_3", c"two_taps_4"];
        (names[c], [THREADS[0], THREADS[1] * 4], count)
    } else if let Some(tile) = tile(plan) {
        (job.tile_rows, shared_bytes) = tile;
        ([c"tiled_1", c"tiled_2", c"tiled_3", c"tiled_4"][c], [TILE_COLUMNS, tile.0], count)
    } else {
        let names = [c"many_taps_1", c"many_taps_2", c"many_taps_3", c"many_taps_4"];
        (names[c], [THREADS[0], THREADS[1] * 8], count)
    };
    let blocks = [width.div_ceil(columns), height.div_ceil(rows), depth];
    let (grid, function) =
        (Grid { blocks, threads: THREADS, shared_bytes }, kernels.function(device, name)?);
    let mut arguments = [(&raw mut job).cast(), (&raw mut colors).cast()];
    // SAFETY: the kernel takes a `Job`, and `Colors` too for YUV. It touches what the caller vouches for.
    unsafe {
        describe(plan, images, scratch, (device, stream))?;
        function.launch(stream, grid, &mut arguments)
    }
}

/// Queues one launch for as many images as a `Batch` holds: 120 of one picture, or else 54.
///
/// # Safety
/// As for `run`.
unsafe fn direct(
    plan: &Plan,
    addresses: &[u64],
    (job, colors): (Job, Colors),
    function: &Function,
    stream: RawStream,
) -> Result<()> {
    let at_once = match plan.pictures.len() {
        1 => (BATCH_WORDS - PICTURE_WORDS) / PLACE_WORDS,
        _ => BATCH_WORDS / (PICTURE_WORDS + PLACE_WORDS),
    };
    let [across, down] = [job.width, job.height].map(|side| side.div_ceil(THREADS[0]));
    let mut batch = Batch { job, colors, pictures: 0, words: [0; BATCH_WORDS] };
    for images in plan.images.chunks(at_once) {
        let used = images[0].picture..images[images.len() - 1].picture + 1;
        batch.pictures = used.len() as u64;
        let pictures = used.flat_map(|index| {
            let Picture { row, column, channel, height, width } = plan.pictures[index];
            [addresses[index], row, column, channel, u64::from(width) << 32 | u64::from(height)]
        });
        let places = images.iter().flat_map(|image| image.fits).flat_map(|fit| {
            [fit.to << 16 | fit.from, fit.corner << 16 | fit.origin].map(i64::cast_unsigned)
        });
        batch.words.iter_mut().zip(pictures.chain(places)).for_each(|(word, value)| *word = value);
        let blocks = [across, down, images.len() as u32];
        let grid = Grid { blocks, threads: THREADS, shared_bytes: 0 };
        // SAFETY: the kernel takes one `Batch`, and touches what the caller vouches for.
        unsafe { function.launch(stream, grid, &mut [(&raw mut batch).cast()])? };
        batch.job.dst = batch.job.dst.wrapping_add(plan.strides[0].wrapping_mul(at_once as u64));
    }
    Ok(())
}

/// The output rows of a tile, and the shared memory for their source rows. A taller tile repeats
/// less of its neighbours' work. `None` if not even four rows' sources fit.
fn tile(plan: &Plan) -> Option<(u32, u32)> {
    let bytes = |rows| {
        let sources = |image: &Image| image.fits[0].most_sources(plan.recipe.filter, rows);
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
    let mut tables = BTreeMap::new();
    let mut place = |fit: taps::Fit| {
        // The first image to use a table makes it.
        let (makes, visible) = (!tables.contains_key(&fit), fit.visible());
        let table = *tables.entry(fit).or_insert(next);
        next += if makes { table_bytes(plan, fit) } else { 0 };
        Fit {
            table,
            to: fit.to as f64,
            skipped: (visible.start as i64 - fit.corner) as f64,
            origin: fit.origin as u16,
            from: fit.from as u16,
            start: visible.start as u16,
            length: visible.len() as u16,
            makes: makes.into(),
        }
    };
    let function = KERNELS.function(device, c"describe")?;
    let mut all = Sources {
        images: scratch,
        channels: plan.recipe.channels.map(|channel| channel as u32),
        filter: plan.recipe.filter as u32,
        wide: plan.wide.into(),
        sources: [Source::default(); SOURCES_PER_LAUNCH],
    };
    let across = (plan.shape[2].max(plan.shape[3]) as u32).div_ceil(COLUMNS);
    for images in plan.images.chunks(SOURCES_PER_LAUNCH) {
        for (source, image) in all.sources.iter_mut().zip(images) {
            let (data, picture) = (addresses[image.picture], plan.pictures[image.picture]);
            *source = Source { data, picture, fits: image.fits.map(&mut place) };
        }
        let blocks = [across, 2, images.len() as u32];
        let grid = Grid { blocks, threads: [COLUMNS, 1, 1], shared_bytes: 0 };
        // SAFETY: the kernel takes one `Sources`, and writes within the room that `scratch` made.
        unsafe { function.launch(stream, grid, &mut [(&raw mut all).cast()])? };
        all.images += images.len() as u64 * IMAGE_BYTES;
    }
    Ok(())
}

//! From images of any sizes to a model's batch, in one pass.

mod gpu;
mod host;
mod taps;

use std::collections::BTreeMap;
use std::sync::Arc;

use gpu_mat_core::{Access, DType, Device, Mat, Node, Result, Stream};

use crate::checks::{aligned, apart, require};
pub use taps::Filter;
use taps::{Fit, Taps};

const MAX_SIDE: u64 = 65_535;
const MAX_IMAGES: usize = 65_535;
/// Of an image after resizing, most of which a crop may leave out.
const MAX_RESIZED: i64 = 1 << 48;

/// One image, and its place in the output.
pub struct Source {
    /// `{h, w, c}` u8.
    pub mat: Mat,
    /// Its height and width after resizing.
    pub resized: [i64; 2],
    /// Where its top left corner then is. Negative for a crop.
    pub corner: [i64; 2],
}

/// What is done to every image. The arrays have an entry for each channel of the output.
#[derive(Clone, Copy)]
pub struct Recipe {
    /// How pixels are mixed.
    pub filter: Filter,
    /// The source's channel. A grey image gives its only one to all.
    pub channels: [u64; 4],
    /// The level around an image that does not fill the frame.
    pub pad: [u8; 4],
    /// A level is multiplied by this.
    pub scale: [f32; 4],
    /// And then this is added.
    pub shift: [f32; 4],
}

/// A source, ready for either version.
struct Image {
    /// The bytes from one row and one column to the next, and from a pixel to each channel.
    row: u64,
    column: u64,
    channels: [u64; 4],
    /// Indices into `Plan::taps`, for y and x.
    taps: [usize; 2],
}

struct Plan {
    images: Vec<Image>,
    /// Shared by the images of one size.
    taps: Vec<Arc<Taps>>,
    recipe: Recipe,
    /// Of the output, as `{n, c, h, w}`.
    shape: [u64; 4],
    strides: [u64; 4],
    dtype: DType,
}

/// Fills `dst`, which is `{n, c, h, w}` with any strides.
pub fn preprocess(
    node: &Node,
    sources: &[Source],
    dst: &Mat,
    recipe: Recipe,
    stream: Option<&Stream>,
) -> Result<()> {
    let (plan, device) = (Plan::new(sources, dst, recipe)?, dst.reference.device());
    let scratch =
        (device != Device::Host).then(|| gpu::scratch(node, &plan, device)).transpose()?;
    let read =
        sources.iter().map(|source| &source.mat).chain(&scratch).map(|mat| (mat, Access::Read));
    let mats: Vec<_> = [(dst, Access::Write)].into_iter().chain(read).collect();
    node.compute(device, &mats, stream, |at, stream| {
        let (target, images) = ((at[0], &dst.layout), &at[1..=sources.len()]);
        aligned(target)?;
        sources
            .iter()
            .zip(images)
            .try_for_each(|(source, &at)| apart((at, &source.mat.layout), target))?;
        // SAFETY: the plan was made from these mats' checked layouts, and stays within them.
        unsafe {
            match stream.zip(scratch.as_ref()) {
                Some((stream, scratch)) => {
                    gpu::run(node, &plan, (images, at[0]), (scratch, at[at.len() - 1]), stream)
                }
                None => host::run(&plan, images, at[0]),
            }
        }
    })
}

impl Plan {
    fn new(sources: &[Source], dst: &Mat, recipe: Recipe) -> Result<Self> {
        let (layout, side) = (&dst.layout, 1..=MAX_SIDE);
        let fits = matches!(*layout.shape(), [n, 1..=4, h, w] if n == sources.len() as u64 && side.contains(&h) && side.contains(&w));
        let typed = matches!(layout.dtype(), DType::U8 | DType::F16 | DType::BF16 | DType::F32);
        require(
            fits && typed && (1..=MAX_IMAGES).contains(&sources.len()),
            "a batch with a place for each image",
        )?;
        let (shape, strides) = (
            std::array::from_fn(|axis| layout.shape()[axis]),
            std::array::from_fn(|axis| layout.strides()[axis]),
        );
        let mut plan = Self {
            images: Vec::new(),
            taps: Vec::new(),
            recipe,
            shape,
            strides,
            dtype: layout.dtype(),
        };
        let mut known = BTreeMap::new();
        for Source { mat, resized, corner } in sources {
            let (size, step) = (mat.layout.shape(), mat.layout.strides());
            let has_channels =
                |c: u64| c == 1 || recipe.channels.iter().all(|&channel| channel < c);
            let usable = matches!(*size, [h, w, c] if side.contains(&h) && side.contains(&w) && has_channels(c));
            // Some of it must be in the frame.
            let placed = [0, 1].into_iter().all(|axis| {
                (1..=MAX_RESIZED).contains(&resized[axis])
                    && (1 - resized[axis]..plan.shape[2 + axis] as i64).contains(&corner[axis])
            });
            require(
                usable && placed && mat.layout.dtype() == DType::U8,
                "u8 images that have the channels asked for",
            )?;
            mat.check()?;
            let taps = [0, 1].map(|axis| {
                let fit = Fit {
                    from: size[axis] as i64,
                    to: resized[axis],
                    corner: corner[axis],
                    frame: plan.shape[2 + axis] as i64,
                };
                *known.entry(fit).or_insert_with(|| {
                    plan.taps.push(Taps::get(fit, recipe.filter));
                    plan.taps.len() - 1
                })
            });
            let channels =
                recipe.channels.map(|channel| if size[2] == 1 { 0 } else { channel * step[2] });
            plan.images.push(Image { row: step[0], column: step[1], channels, taps });
        }
        Ok(plan)
    }
}

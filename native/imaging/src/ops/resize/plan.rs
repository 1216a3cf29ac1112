//! Checks a call's images and output, and works out which source pixels make each output pixel.

use std::collections::BTreeMap;

use gpu_mat_core::{DType, Mat, Result};

use super::taps::{Filter, Fit};
use crate::checks::require;

const MAX_SIDE: u64 = 65_535;
const MAX_IMAGES: usize = 65_535;
/// The longest side after resizing. It can far exceed the frame, because a crop may drop most of it.
const MAX_RESIZED: i64 = 1 << 48;

/// One image, and its place in the output.
pub struct Source {
    /// `{h, w, c}` u8. A lone image may also be u16 or f32, if the output is too; it is not normalised.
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
    pub pad: [f32; 4],
    /// A level is multiplied by this.
    pub scale: [f32; 4],
    /// And then this is added.
    pub shift: [f32; 4],
}

/// How to read one source, on the host or on a GPU.
pub(super) struct Image {
    /// The bytes from one row, one column and one channel to the next. A grey image's last is 0.
    pub row: u64,
    pub column: u64,
    pub channel: u64,
    /// Indices into `Plan::fits`, for y and x.
    pub fits: [usize; 2],
}

/// Everything about one call except its addresses.
pub(super) struct Plan {
    pub images: Vec<Image>,
    /// Shared by the images of one size.
    pub fits: Vec<Fit>,
    /// Whether the source is u16 or f32 rather than u8.
    pub wide: bool,
    pub recipe: Recipe,
    /// The shape of the output, as `{n, c, h, w}`.
    pub shape: [u64; 4],
    pub strides: [u64; 4],
    pub dtype: DType,
}

impl Plan {
    pub fn new(sources: &[Source], dst: &Mat, recipe: Recipe) -> Result<Self> {
        let (layout, side) = (&dst.layout, 1..=MAX_SIDE);
        let fits = matches!(*layout.shape(), [n, 1..=4, h, w] if n == sources.len() as u64 && side.contains(&h) && side.contains(&w));
        let wide = matches!(layout.dtype(), DType::U16 | DType::F32)
            && matches!(sources, [only] if only.mat.layout.dtype() == layout.dtype());
        let typed =
            wide || matches!(layout.dtype(), DType::U8 | DType::F16 | DType::BF16 | DType::F32);
        require(
            fits && typed && (1..=MAX_IMAGES).contains(&sources.len()),
            "a batch with a place for each image",
        )?;
        let (shape, strides) = (
            std::array::from_fn(|axis| layout.shape()[axis]),
            std::array::from_fn(|axis| layout.strides()[axis]),
        );
        let mut plan = Self {
            images: Vec::with_capacity(sources.len()),
            fits: Vec::new(),
            wide,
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
                usable && placed && (wide || mat.layout.dtype() == DType::U8),
                "u8 images that have the channels asked for",
            )?;
            let fits = [0, 1].map(|axis| {
                let fit = Fit {
                    from: size[axis] as i64,
                    to: resized[axis],
                    corner: corner[axis],
                    frame: plan.shape[2 + axis] as i64,
                };
                *known.entry(fit).or_insert_with(|| {
                    plan.fits.push(fit);
                    plan.fits.len() - 1
                })
            });
            let channel = if size[2] == 1 { 0 } else { step[2] };
            plan.images.push(Image { row: step[0], column: step[1], channel, fits });
        }
        Ok(plan)
    }
}

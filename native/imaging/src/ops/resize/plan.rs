//! Checks a call's images and output, and works out which source pixels make each output pixel.

use gpu_mat_core::{DType, Mat, Result};

use super::taps::{Filter, Fit};
use super::yuv::{Picture, Yuv};
use crate::checks::require;

const MAX_SIDE: u64 = 65_535;
const MAX_IMAGES: usize = 65_535;
/// The longest side after resizing. It can far exceed the frame, because a crop may drop most of it.
const MAX_RESIZED: i64 = (1 << 47) - 1;

/// One image of the batch: a window of a picture, and its place in the output.
pub struct Place {
    /// The window's first row and column.
    pub origin: [i64; 2],
    /// Its height and width.
    pub size: [i64; 2],
    /// Its height and width after resizing.
    pub resized: [i64; 2],
    /// Where its top left corner then is. Negative for a crop. Outside the frame, it leaves only padding.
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
    /// Given if the pictures are YUV frames. Their channels are then red, green and blue.
    pub yuv: Option<Yuv>,
    /// The height and width of the picture in each such frame, as it is stored, if it does not fill that.
    pub shown: Option<[u16; 2]>,
}

/// How to make one image of the batch, on the host or on a GPU.
pub(super) struct Image {
    /// An index into `Plan::pictures`.
    pub picture: usize,
    /// For y and x.
    pub fits: [Fit; 2],
}

/// Everything about one call except its addresses.
pub(super) struct Plan {
    /// One for each image, or one for all.
    pub pictures: Vec<Picture>,
    pub images: Vec<Image>,
    /// Whether the source is u16 or f32 rather than u8.
    pub wide: bool,
    pub recipe: Recipe,
    /// The shape of the output, as `{n, c, h, w}`.
    pub shape: [u64; 4],
    pub strides: [u64; 4],
    pub dtype: DType,
}

impl Plan {
    pub fn new(mats: &[Mat], places: &[Place], dst: &Mat, recipe: Recipe) -> Result<Self> {
        let (layout, side, count) = (&dst.layout, 1..=MAX_SIDE, places.len());
        let fits = matches!(*layout.shape(), [n, 1..=4, h, w] if n == count as u64 && side.contains(&h) && side.contains(&w));
        let wide = matches!(layout.dtype(), DType::U16 | DType::F32)
            && matches!(mats, [only] if only.layout.dtype() == layout.dtype())
            && (count == 1 && recipe.yuv.is_none());
        let typed =
            wide || matches!(layout.dtype(), DType::U8 | DType::F16 | DType::BF16 | DType::F32);
        require(
            fits && typed && count <= MAX_IMAGES && [1, count].contains(&mats.len()),
            "a batch with a place for each image",
        )?;
        let (shape, strides): ([u64; 4], _) = (
            std::array::from_fn(|axis| layout.shape()[axis]),
            std::array::from_fn(|axis| layout.strides()[axis]),
        );
        let pictures = mats.iter().map(|mat| picture(mat, &recipe, wide));
        let pictures = pictures.collect::<Result<Vec<_>>>()?;
        let mut images = Vec::with_capacity(count);
        for (index, place) in places.iter().enumerate() {
            let picture = index.min(pictures.len() - 1);
            let stored = [pictures[picture].height, pictures[picture].width].map(i64::from);
            let turn = recipe.yuv.map(|it| it.turn).unwrap_or_default();
            // A frame's padding follows its picture, and so comes first on an axis that is flipped.
            let shown = recipe.shown.map_or(stored, |size| size.map(i64::from));
            let padding = turn.arrange(
                [0, 1].map(|axis| i64::from(turn.flips()[axis]) * (stored[axis] - shown[axis])),
            );
            let sides = turn.arrange(stored);
            let fits = [0, 1].map(|axis| Fit {
                origin: place.origin[axis].saturating_add(padding[axis]),
                from: place.size[axis],
                to: place.resized[axis],
                corner: place.corner[axis],
                frame: shape[2 + axis] as i64,
            });
            let placed = fits.iter().zip(sides).all(|(fit, side)| {
                (0..side).contains(&fit.origin)
                    && (1..=side - fit.origin).contains(&fit.from)
                    && (1..=MAX_RESIZED).contains(&fit.to)
                    && (-fit.to..=fit.frame).contains(&fit.corner)
            });
            require(placed, "a window within its picture, and a place for it in the output")?;
            images.push(Image { picture, fits });
        }
        Ok(Self { pictures, images, wide, recipe, shape, strides, dtype: layout.dtype() })
    }
}

fn picture(mat: &Mat, recipe: &Recipe, wide: bool) -> Result<Picture> {
    let (shape, step) = (mat.layout.shape(), mat.layout.strides());
    let (size, channels) = match (&recipe.yuv, shape) {
        (Some(yuv), _) => (yuv.size(shape), 3),
        (None, &[h, w, c]) => (Some([h, w]), c),
        (None, _) => (None, 0),
    };
    let [height, width] = size.unwrap_or_default();
    let usable = [height, width].iter().all(|side| (1..=MAX_SIDE).contains(side))
        && (channels == 1 || recipe.channels.iter().all(|&channel| channel < channels))
        && (wide || mat.layout.dtype() == DType::U8);
    require(usable, "u8 images that have the channels asked for")?;
    let channel = if shape[2] == 1 { 0 } else { step[2] };
    Ok(Picture {
        row: step[0],
        column: step[1],
        channel,
        height: height as u32,
        width: width as u32,
    })
}

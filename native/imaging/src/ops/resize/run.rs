//! Orders a resize after the other work on its mats, and runs it on their device.

use gpu_mat_core::{Access, Device, Mat, Node, Result, Stream};

use super::plan::{Place, Plan, Recipe};
use super::{gpu, host};
use crate::checks::{aligned, apart};

/// Fills `dst`, which is `{n, c, h, w}` with any strides. There is a picture for each place, or one
/// for all. A picture is `{h, w, c}` u8, or a YUV frame. A lone picture may also be u16 or f32, if
/// the output is too; it is not normalised.
pub fn preprocess(
    node: &Node,
    pictures: &[Mat],
    places: &[Place],
    dst: &Mat,
    recipe: Recipe,
    stream: Option<&Stream>,
) -> Result<()> {
    let (plan, device) = (Plan::new(pictures, places, dst, recipe)?, dst.reference.device());
    let tabled = device != Device::Host && gpu::has_tables(&plan);
    let scratch = tabled.then(|| gpu::scratch(node, &plan, device)).transpose()?;
    let read = pictures.iter().map(|mat| (mat, Access::Read));
    let written = scratch.iter().map(|mat| (mat, Access::Write));
    let mats: Vec<_> = [(dst, Access::Write)].into_iter().chain(read).chain(written).collect();
    node.compute(device, &mats, stream, |at, stream| {
        if places.is_empty() {
            return Ok(());
        }
        let (target, images) = ((at[0], &dst.layout), &at[1..=pictures.len()]);
        aligned(target)?;
        for (picture, &at) in pictures.iter().zip(images) {
            aligned((at, &picture.layout))?;
            apart((at, &picture.layout), target)?;
        }
        // SAFETY: the plan was made from these mats' checked layouts, and stays within them.
        unsafe {
            match stream {
                Some(stream) => {
                    gpu::run(&plan, (images, at[0]), at[at.len() - 1], (device, stream))
                }
                None => host::run(&plan, images, at[0]),
            }
        }
    })
}

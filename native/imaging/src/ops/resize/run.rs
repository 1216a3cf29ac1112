//! Orders a resize after the other work on its mats, and runs it on their device.

use gpu_mat_core::{Access, Device, Mat, Node, Result, Stream};

use super::plan::{Plan, Recipe, Source};
use super::{gpu, host};
use crate::checks::{aligned, apart};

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
    let read = sources.iter().map(|source| (&source.mat, Access::Read));
    let written = scratch.iter().map(|mat| (mat, Access::Write));
    let mats: Vec<_> = [(dst, Access::Write)].into_iter().chain(read).chain(written).collect();
    node.compute(device, &mats, stream, |at, stream| {
        let (target, images) = ((at[0], &dst.layout), &at[1..=sources.len()]);
        aligned(target)?;
        for (source, &at) in sources.iter().zip(images) {
            aligned((at, &source.mat.layout))?;
            apart((at, &source.mat.layout), target)?;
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

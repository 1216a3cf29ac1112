//! Runs the kernels' own code on the CPU, one thread after another, so that tests and the fuzzer can
//! compare it with libjpeg. It is far slower than libjpeg, and is not built into the product.

use super::batch::{Batch, Request};
use super::layout::{Fault, Launch};
use super::source::Source;
use crate::orientation::Orientation;
use crate::picture::{Mode, Window};

unsafe extern "C" {
    fn gpu_mat_synchronise(launch: Launch, block: u32);
    fn gpu_mat_locate(launch: Launch, block: u32);
    fn gpu_mat_add_levels(launch: Launch, block: u32);
    fn gpu_mat_make_planes(launch: Launch, block: u32);
    fn gpu_mat_make_pixels(launch: Launch, block: u32);
}

/// What the kernels find in memory that they have not written.
pub const STALE: u8 = 0xa5;

/// Decodes one batch. Pixels outside a window may stay `STALE`.
pub fn decode(
    wanted: &[(&Source, Mode, Orientation, Option<Window>)],
) -> Vec<Result<Vec<u8>, Fault>> {
    let stale = |bytes: usize| vec![u64::from_ne_bytes([STALE; 8]); bytes.div_ceil(8)];
    let lengths =
        wanted.iter().map(|(source, mode, ..)| (source.file.pixels() * mode.channels()) as usize);
    let mut pictures: Vec<_> = lengths.clone().map(stale).collect();
    let requests =
        wanted.iter().zip(&mut pictures).map(|(&(source, mode, orientation, window), pixels)| {
            Request { source, mode, orientation, window, pixels: pixels.as_mut_ptr() as u64 }
        });
    let mut input = stale(wanted.iter().map(|it| it.0.input_bytes()).sum());
    let mut verdicts = vec![Fault::Damaged as u32; wanted.len()];
    let requests: Vec<_> = requests.collect();
    let mut batch =
        Batch::new(&requests, bytemuck::cast_slice_mut(&mut input), verdicts.as_mut_ptr() as u64);
    let mut buffer = stale(batch.bytes() as usize + 64);
    let skew = buffer.as_ptr().cast::<u8>().align_offset(64);
    let buffer = &mut bytemuck::cast_slice_mut::<_, u8>(&mut buffer)[skew..];
    let (input, launches) = batch.place(buffer.as_mut_ptr() as u64);
    buffer[..input.len()].copy_from_slice(input);
    let kernels = [
        gpu_mat_synchronise,
        gpu_mat_locate,
        gpu_mat_add_levels,
        gpu_mat_make_planes,
        gpu_mat_make_pixels,
    ];
    for &(kernel, launch) in launches {
        // Backwards, so that a launch which mends gains nothing from the order of its blocks.
        for block in (0..launch.tasks.len as u32).rev() {
            // SAFETY: the batch is laid out within the buffer, and the pictures have their sizes.
            unsafe { kernels[kernel as usize](launch, block) };
        }
    }
    let results = verdicts.into_iter().zip(pictures).zip(lengths);
    results
        .map(|((verdict, pixels), len)| {
            Fault::check(verdict).map(|()| bytemuck::cast_slice(&pixels)[..len].to_vec())
        })
        .collect()
}

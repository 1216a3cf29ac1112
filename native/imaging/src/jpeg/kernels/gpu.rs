//! Runs batches on a GPU.

use std::ffi::CStr;
use std::time::{Duration, Instant};

use gpu_mat_core::{
    Access, Allocation, DType, Device, Function, Grid, Kernels, Layout, Node, Pinned, Result,
    Stream, Wait,
};
use parking_lot::Mutex;

use super::batch::{Batch, Request};
use super::layout::{BLOCKS, Fault, LANES};

static KERNELS: Kernels = Kernels::new(include_bytes!("decoder.gpu"));
/// In the order of `layout::Kernel`, each with the threads in its blocks.
const FUNCTIONS: [(&CStr, u32); 5] = [
    (c"synchronise", LANES),
    (c"locate", LANES),
    (c"add_levels", 1024),
    (c"make_planes", BLOCKS),
    (c"make_pixels", 256),
];

/// Pinning a decoder's input stops all CUDA calls for some milliseconds. So that a first burst does
/// not wait for every decoder's, they take turns at this interval.
const PINNING_INTERVAL: Duration = Duration::from_millis(50);

/// What one thread needs to decode. Several can work on one GPU at once.
pub struct Decoder {
    stream: Stream,
    functions: Vec<Function>,
    verdicts: Pinned,
    /// Without it, the input is uploaded from ordinary memory.
    input: Option<Pinned>,
}

impl Decoder {
    /// The most pictures in a batch.
    pub const MOST_PICTURES: usize = 256;
    /// A batch whose sources have more `input_bytes` than this is uploaded more slowly.
    pub const INPUT_BYTES: usize = 8 << 20;

    pub fn new(device: Device) -> Result<Self> {
        let functions = FUNCTIONS.iter().map(|(name, _)| KERNELS.function(device, name));
        Ok(Self {
            functions: functions.collect::<Result<_>>()?,
            stream: Stream::new(device)?,
            verdicts: Pinned::new(device, 4 * Self::MOST_PICTURES)?,
            input: None,
        })
    }

    /// Gives each picture's outcome. No GPU work is left running on return, even after a failure.
    ///
    /// # Safety
    /// Each request's `pixels` are on this GPU, have room for its picture, and have no other user.
    pub unsafe fn decode(
        &mut self,
        node: &Node,
        requests: &[Request],
    ) -> Result<Vec<Result<(), Fault>>> {
        let needed: usize = requests.iter().map(|it| it.source.input_bytes()).sum();
        if self.input.is_none() && may_pin() {
            self.input = Pinned::new(self.stream.device(), Self::INPUT_BYTES).ok();
        }
        let pinned = self.input.as_deref_mut().unwrap_or_default();
        let verdicts =
            &mut bytemuck::cast_slice_mut::<_, u32>(&mut self.verdicts)[..requests.len()];
        verdicts.fill(Fault::Damaged as u32);
        let mut ordinary = Vec::<u64>::new();
        if pinned.len() < needed {
            crate::scratch::grow(&mut ordinary, needed / 8 + 1)?;
        }
        let input =
            if ordinary.is_empty() { pinned } else { bytemuck::cast_slice_mut(&mut ordinary) };
        let mut batch = Batch::new(requests, input, verdicts.as_mut_ptr() as u64);

        // The size is rounded up, so that other batches find this block in the cache.
        let layout = Layout::dense(DType::U8, vec![batch.bytes().next_power_of_two()])?;
        let device = self.stream.device();
        let buffer = node.allocate(&Allocation::like(&layout, device)?, None, Wait::Yes)?;
        node.compute(device, &[(&buffer, Access::Write)], Some(&self.stream), |at, stream| {
            let (stream, (input, launches)) = (stream.expect("a GPU's stream"), batch.place(at[0]));
            // SAFETY: the batch is laid out within the buffer, the caller vouches for the pixels, and
            // the GPU can reach the verdicts. All of them and the input outlast the wait below.
            let queued = unsafe {
                stream.upload(at[0], input).and_then(|()| {
                    launches.iter().try_for_each(|&(kernel, mut launch)| {
                        let grid =
                            Grid::linear(launch.tasks.len as u32, FUNCTIONS[kernel as usize].1);
                        self.functions[kernel as usize].launch(
                            stream,
                            grid,
                            &mut [(&raw mut launch).cast()],
                        )
                    })
                })
            };
            queued.inspect_err(|_| _ = stream.synchronize())
        })?;
        node.synchronize(&buffer.reference, None, Wait::Yes)?;
        buffer.reference.release(Wait::Yes)?;
        // SAFETY: the word is ours, and the GPU has finished with it.
        Ok(verdicts
            .iter()
            .map(|word| Fault::check(unsafe { (&raw const *word).read_volatile() }))
            .collect())
    }
}

fn may_pin() -> bool {
    static LAST: Mutex<Option<Instant>> = Mutex::new(None);
    let mut last = LAST.lock();
    let is_due = last.is_none_or(|at| at.elapsed() > PINNING_INTERVAL);
    if is_due {
        *last = Some(Instant::now());
    }
    is_due
}

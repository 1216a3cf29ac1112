//! Packs a checkpoint's tensors into a few large buffers, and reads them there.
//!
//! Each buffer costs every holder a descriptor and a mapping, and on a GPU is rounded up to 2 MiB,
//! so one buffer for each tensor would be slow to open and wasteful.

use std::ops::Range;

use gpu_mat_core::{Layout, Node, Reason, Reference, Result};

use crate::checkpoint::Checkpoint;
use crate::shard::{Shard, invalid};

/// That of `cudaMalloc`, which PyTorch's and XLA's kernels assume.
const ALIGNMENT: u64 = 256;
/// A tensor that is larger has a pack to itself. Keeping one tensor keeps its whole pack.
const PACK_BYTES: u64 = 1 << 30;

/// Where each tensor goes.
pub struct Plan {
    shards: Vec<Shard>,
    /// One for each buffer that the caller must allocate.
    pub packs: Vec<Pack>,
}

/// The contents of one buffer.
#[derive(Default)]
pub struct Pack {
    /// The buffer's size.
    pub bytes: u64,
    /// Each tensor's name and its place in the buffer, by rising offset.
    pub tensors: Vec<(String, Layout)>,
    /// For each of those, its shard and its position in that shard's data.
    sources: Vec<(usize, u64)>,
}

impl Plan {
    /// Fails if a tensor's type or shape is one that a mat cannot have.
    pub fn new(Checkpoint { shards, tensors, .. }: Checkpoint) -> Result<Self> {
        let mut packs: Vec<Pack> = Vec::new();
        for tensor in tensors {
            let refuse = |why: String| {
                let advice = "leave it out with :only";
                let why = format!("has a tensor, {:?}, {why}: {advice}", tensor.name);
                invalid(&shards[tensor.shard].path, why)
            };
            let dtype = tensor
                .dtype()
                .map_err(|name| refuse(format!("of the type {name}, which GpuMat lacks")))?;
            // An empty tensor's other axes take no bytes, but its strides must still fit.
            let unemptied = tensor.shape().iter().map(|&length| length.max(1)).collect();
            let layout = Layout::dense(dtype, unemptied)
                .and_then(|_| Layout::dense(dtype, tensor.shape()))
                .map_err(|error| refuse(format!("whose shape no mat can have ({error})")))?;
            if packs.last().is_none_or(|it| it.next_offset() + layout.bytes() > PACK_BYTES) {
                packs.push(Pack::default());
            }
            let pack = packs.last_mut().expect("there is one now");
            let layout = layout.at(pack.next_offset())?;
            pack.bytes = layout.offset() + layout.bytes();
            pack.sources.push((tensor.shard, tensor.info.data_offsets.0 as u64));
            pack.tensors.push((tensor.name, layout));
        }
        Ok(Self { shards, packs })
    }

    /// Reads a range of a pack into the same range of its new buffer, on several threads.
    pub fn read(&self, node: &Node, pack: usize, dst: &Reference, range: Range<u64>) -> Result<()> {
        let pack = self.packs.get(pack).ok_or(Reason::Argument.because("there is no such pack"))?;
        node.initialize_from(dst, range, &|first, out| pack.read(&self.shards, first, out))
    }

    /// Call this after the last read. It fails if a file was written meanwhile.
    pub fn check_unchanged(&self) -> Result<()> {
        self.shards.iter().try_for_each(Shard::check_unchanged)
    }
}

impl Pack {
    fn next_offset(&self) -> u64 {
        self.bytes.next_multiple_of(ALIGNMENT)
    }

    /// Fills `out` with the pack's bytes from `first` on. The gaps between tensors are zeroed.
    fn read(&self, shards: &[Shard], first: u64, out: &mut [u8]) -> Result<()> {
        let end = first + out.len() as u64;
        let before = self.tensors.partition_point(|(_, it)| it.offset() + it.bytes() <= first);
        let mut done = 0;
        for ((_, layout), &(shard, position)) in self.tensors.iter().zip(&self.sources).skip(before)
        {
            if layout.offset() >= end {
                break;
            }
            let from = layout.offset().max(first);
            let to = (layout.offset() + layout.bytes()).min(end);
            let part = (from - first) as usize..(to - first) as usize;
            out[done..part.start].fill(0);
            done = part.end;
            shards[shard].read(position + (from - layout.offset()), &mut out[part])?;
        }
        out[done..].fill(0);
        Ok(())
    }
}

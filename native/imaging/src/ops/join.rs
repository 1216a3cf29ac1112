//! Joins mats along their first axis.
//!
//! The copies are described in the kernel's argument, so nothing is uploaded. One launch has room
//! for 96 dense mats, or 60 pitched ones; a longer list takes more launches.

use gpu_mat_core::{Access, Grid, Kernels, Mat, Node, Result, Span, Stream, copy_all, in_parallel};

use crate::checks::{Placed, apart, require};

static KERNELS: Kernels = Kernels::new(include_bytes!("join.gpu"));
const THREADS: u32 = 256;
/// For each piece. Every piece of a launch gets as many blocks as the largest needs.
const MAX_BLOCKS: u64 = 2048;
const MAX_PIECES: usize = 96;
const MAX_WORDS: usize = 480;
/// The driver copies a dense mat of this size faster, since it needs no alignment.
const LARGE_RUN: u64 = 16 << 20;
/// The bytes that are worth another thread on the host.
const GRAIN: u64 = 512 << 10;

/// `struct Job` of `join.cu`.
#[repr(C)]
struct Job {
    words: [u64; MAX_WORDS],
    starts: [u16; MAX_PIECES],
}

// The most that every GPU takes as a kernel's arguments.
const _: () = assert!(size_of::<Job>() <= 4096);

/// The copy of one mat, which is not empty, as runs of contiguous bytes.
struct Piece {
    dst: u64,
    src: u64,
    run: u64,
    /// `[size, dst stride, src stride]` of the loops around the run, innermost first.
    axes: Vec<[u64; 3]>,
}

/// Copies `sources` to consecutive rows of `dst`, which they must fill.
pub fn concatenate(node: &Node, sources: &[Mat], dst: &Mat, stream: Option<&Stream>) -> Result<()> {
    let (to, device) = (&dst.layout, dst.reference.device());
    let rows = sources.iter().try_fold(0u64, |rows, Mat { layout, .. }| {
        let (size, row) = layout.shape().split_first()?;
        rows.checked_add(*size)
            .filter(|_| layout.dtype() == to.dtype() && Some(row) == to.shape().get(1..))
    });
    require(
        rows.is_some_and(|rows| Some(&rows) == to.shape().first()),
        "mats of one type whose rows make up the result",
    )?;
    let read = sources.iter().map(|mat| (mat, Access::Read));
    let mats: Vec<_> = [(dst, Access::Write)].into_iter().chain(read).collect();
    node.compute(device, &mats, stream, |at, stream| {
        let (mut parts, mut row) = (Vec::with_capacity(sources.len()), 0);
        for (Mat { layout, .. }, &address) in sources.iter().zip(&at[1..]) {
            if layout.bytes() > 0 {
                apart((address, layout), (at[0], to))?;
                parts.push(((address, layout), at[0] + row * to.strides()[0]));
                row += layout.shape()[0];
            }
        }
        let Some(stream) = stream else {
            let grain = (parts.len() as u64 * GRAIN) / to.bytes().max(1);
            in_parallel(parts.len() as u64, grain, |piece| {
                for &((address, layout), first) in &parts[piece.start as usize..piece.end as usize]
                {
                    let src = Span::new(address - layout.offset(), layout);
                    let dst =
                        Span { address: first, strides: to.strides().to_vec(), ..src.clone() };
                    // SAFETY: those are a checked source and its rows of the checked result.
                    unsafe { copy_all(&dst, &src) };
                }
            });
            return Ok(());
        };
        let pieces = parts.iter().map(|&(src, dst)| Piece::new(src, dst, to.strides()));
        let (large, pieces): (Vec<_>, Vec<_>) =
            pieces.partition(|it| it.axes.is_empty() && it.run >= LARGE_RUN);
        let (function, mut rest) = (KERNELS.function(device, c"join")?, &pieces[..]);
        while !rest.is_empty() {
            let (mut job, grid) = Job::take(&mut rest);
            // SAFETY: each piece covers a checked source and its rows of the checked result, and the
            // kernel takes one `Job`. The launches differ only in their
            // values, so a later one fails only if the context has, and then nothing runs.
            unsafe { function.launch(stream, grid, &mut [(&raw mut job).cast()])? };
        }
        // SAFETY: as above.
        large.iter().try_for_each(|it| unsafe { stream.copy(it.dst, it.src, it.run) })
    })
}

impl Piece {
    /// Merges the axes that follow each other without a gap on both sides.
    fn new((src, layout): Placed, dst: u64, dst_strides: &[u64]) -> Self {
        let (mut run, mut axes) = (layout.dtype().size(), Vec::<[u64; 3]>::new());
        for (axis, &size) in layout.shape().iter().enumerate().rev().filter(|(_, n)| **n > 1) {
            let (to, from) = (dst_strides[axis], layout.strides()[axis]);
            match axes.last_mut() {
                None if (to, from) == (run, run) => run *= size,
                Some([inner, a, b]) if (*inner * *a, *inner * *b) == (to, from) => *inner *= size,
                _ => axes.push([size, to, from]),
            }
        }
        Self { dst, src, run, axes }
    }

    /// The piece as `join.cu` reads it, in the largest unit that keeps every access aligned.
    fn words(&self) -> Vec<u64> {
        let strides = self.axes.iter().fold(0, |bits, [_, dst, src]| bits | dst | src);
        let unit = 1 << (16 | strides | self.dst | self.src | self.run).trailing_zeros();
        let run = self.run / unit;
        let count = self.axes.iter().fold(run, |count, [size, ..]| count * size);
        let header = [self.dst, self.src, count, run, unit | (self.axes.len() as u64) << 32];
        [&header, self.axes.as_flattened()].concat()
    }
}

impl Job {
    /// Takes as many pieces from the front as one launch has room for, which is at least one.
    fn take(pieces: &mut &[Piece]) -> (Self, Grid) {
        let mut job = Self { words: [0; MAX_WORDS], starts: [0; MAX_PIECES] };
        let (mut taken, mut used, mut longest) = (0, 0, 0);
        for words in pieces.iter().take(MAX_PIECES).map(Piece::words) {
            let Some(room) = job.words.get_mut(used..used + words.len()) else { break };
            room.copy_from_slice(&words);
            job.starts[taken] = used as u16;
            (taken, used, longest) = (taken + 1, used + words.len(), longest.max(words[2]));
        }
        *pieces = &pieces[taken..];
        let blocks = longest.div_ceil(u64::from(THREADS) * 4).min(MAX_BLOCKS) as u32;
        (job, Grid { blocks: [blocks, taken as u32, 1], threads: [THREADS, 1, 1], shared_bytes: 0 })
    }
}

#[cfg(test)]
mod tests {
    use gpu_mat_core::{DType, Layout};

    use super::*;

    fn piece(strides: [u64; 3], src: u64) -> Piece {
        let layout = Layout::new(DType::F32, vec![2, 3, 4], strides.to_vec(), 0).unwrap();
        Piece::new((src, &layout), 4096, &[48, 16, 4])
    }

    #[test]
    fn a_piece_is_described_in_its_largest_aligned_unit() {
        assert_eq!(piece([48, 16, 4], 64).words(), [4096, 64, 6, 6, 16]);
        assert_eq!(piece([96, 32, 4], 66).words(), [4096, 66, 48, 8, 2 | 1 << 32, 6, 16, 32]);
    }

    #[test]
    fn a_launch_takes_the_pieces_that_fit() {
        for (strides, expected) in [([48, 16, 4], vec![96, 34]), ([96, 32, 4], vec![60, 60, 10])] {
            let pieces: Vec<_> = (0..130).map(|_| piece(strides, 64)).collect();
            let mut rest = &pieces[..];
            let next = || (!rest.is_empty()).then(|| Job::take(&mut rest).1.blocks[1]);
            assert_eq!(std::iter::from_fn(next).collect::<Vec<_>>(), expected);
        }
    }
}

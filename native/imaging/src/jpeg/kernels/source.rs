//! A file that the kernels can take, either as it is or after libjpeg has read its codes.

use std::sync::Arc;

use gpu_mat_core::{Error, Node, Reason, Result};

use super::layout::{BLOCKS, Interval, LANE_BYTES, Picture, TILE, Table, Task};
use crate::jpeg::coefficients::Coefficients;
use crate::jpeg::file::File;
use crate::jpeg::header::Header;
use crate::jpeg::verify::{LoneScan, lone_scan};

/// The kernels count bytes, blocks and bits in 32-bit numbers.
const MOST_PIXELS: u64 = 1 << 30;
const MOST_BYTES: usize = 1 << 28;
/// libjpeg refuses a longer side, or more blocks in a unit.
const MOST_SIDE: u64 = 65_500;
const MOST_UNIT_BLOCKS: u32 = 10;

pub struct Source {
    pub(super) file: Arc<File>,
    pub(super) codes: Codes,
}

pub(super) enum Codes {
    Unread(LoneScan),
    Read(Coefficients),
}

impl Source {
    /// For a file whose codes the kernels read. It must be one regular, sequential Huffman scan.
    pub fn coded(file: &Arc<File>) -> Result<Self> {
        check(&file.header)?;
        let scan = lone_scan(file.bytes(), &file.header)
            .ok_or_else(|| refused("files that are not one regular, sequential Huffman scan"))?;
        // A block takes two bits at least, so the file's length bounds the working memory.
        let len = file.bytes().len() - scan.start;
        if scan.units * scan.tables.len() > 4 * len || 2 * (scan.intervals() - 1) > len {
            return Err(refused("files that are too short for their size"));
        }
        if stream_bytes(file, &scan) > MOST_BYTES {
            return Err(refused("files of over 256 MiB"));
        }
        Ok(Self { file: file.clone(), codes: Codes::Unread(scan) })
    }

    /// For any file but a lossless one. This reads its codes with libjpeg, and takes long. The file
    /// must be verified before its pixels are used.
    pub fn read(node: &Node, file: &Arc<File>) -> Result<Self> {
        check(&file.header)?;
        Ok(Self { file: file.clone(), codes: Codes::Read(Coefficients::read(node, file)?) })
    }

    /// At least what a batch copies to the GPU for it.
    pub fn input_bytes(&self) -> usize {
        let Header { width, height, sampling, .. } = &self.file.header;
        let count = |[across, down]: [u32; 2]| {
            (width.div_ceil(across.into()) * height.div_ceil(down.into())) as usize
        };
        let data = match &self.codes {
            Codes::Unread(scan) => {
                let tables = 2 * sampling.len() * size_of::<Table>();
                stream_bytes(&self.file, scan) + scan.intervals() * size_of::<Interval>() + tables
            }
            Codes::Read(coefficients) => coefficients.bytes(),
        };
        let groups = data / LANE_BYTES / 128;
        let tasks = groups + count(TILE) + sampling.len() * count([8, 8]) / BLOCKS as usize;
        // The rest is for rounding.
        data + tasks * size_of::<Task>() + size_of::<Picture>() + 2048
    }
}

/// At least the length of the coded data, once each interval has been moved to a lane of its own.
pub(super) fn stream_bytes(file: &File, scan: &LoneScan) -> usize {
    file.bytes().len() - scan.start + (scan.intervals() + 1) * LANE_BYTES
}

fn check(header: &Header) -> Result<()> {
    let factors = || header.sampling.iter().map(|&(across, down)| [across, down].map(u32::from));
    let most = header.most_sampling();
    let divides = |it: [u32; 2]| (0..2).all(|axis| most[axis].checked_rem(it[axis]) == Some(0));
    let blocks = || factors().map(|[across, down]| across * down).sum::<u32>();
    if header.is_lossless() {
        Err(refused("lossless JPEGs"))
    } else if header.width * header.height > MOST_PIXELS
        || header.width.max(header.height) > MOST_SIDE
    {
        Err(refused("pictures of this size"))
    } else if !factors().all(divides) || blocks() > MOST_UNIT_BLOCKS {
        Err(refused("these sampling factors"))
    } else {
        Ok(())
    }
}

pub(super) fn refused(what: &str) -> Error {
    Reason::Unavailable.because(format!("the GPU's decoder does not take {what}"))
}

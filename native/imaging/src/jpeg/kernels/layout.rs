//! What the CPU tells the kernels. `layout.cuh` has the same structs and constants.

use bytemuck::{Pod, Zeroable};

use crate::jpeg::verify::Code;

/// The coded data that one thread follows, and the threads in a block.
pub const LANE_BYTES: usize = 128;
pub const LANES: u32 = 256;
/// The blocks of coefficients that one block of threads takes.
pub const BLOCKS: u32 = 128;
/// The width and height of the pixels that one block of threads makes.
pub const TILE: [u32; 2] = [128, 32];

const QUICK_BITS: usize = 10;
/// A table has up to 256 codes. Where their length changes, the parts of `long_codes` repeat some: in
/// all 2 + 4 + ... + 64 times at most. The last part may have 64 unused entries.
const LONG_CODES: usize = 448;
const END_OF_BLOCK: u16 = 127;
const NO_CODE: u16 = 126 << 9 | 16;

/// Why the kernels have not made a picture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// An unknown code, a block that is too long, or too few blocks.
    Damaged = 1,
    /// The threads had not agreed on where the codes start in the time that they have.
    Unsynchronised,
    /// Coefficients so large that libjpeg's builds differ.
    Overflow,
}

impl Fault {
    pub(super) fn check(verdict: u32) -> Result<(), Self> {
        match verdict {
            0 => Ok(()),
            2 => Err(Self::Unsynchronised),
            3 => Err(Self::Overflow),
            _ => Err(Self::Damaged),
        }
    }
}

/// An address, and a number of items.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Span {
    pub start: u64,
    pub len: u64,
}

/// A Huffman table. An entry has the bits of the code and its value together (5 bits), the size of
/// the value (4), and how far it advances in the block (7).
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Table {
    /// By the coming bits. If those begin a longer code, the entry has 0 for its bits, how many more
    /// to read (3 bits), and half the start of their part of `long_codes` (8).
    quick: [u16; 1 << QUICK_BITS],
    long_codes: [u16; LONG_CODES],
}

impl Table {
    /// The codes are in order, and a DC table's symbols are under 16.
    pub fn fill(&mut self, codes: &[Code], is_dc: bool) {
        *self = Self { quick: [NO_CODE; _], long_codes: [NO_CODE; _] };
        let prefix = |code: &Code| usize::from(code.bits >> (16 - QUICK_BITS));
        // Fills a code's entries in a table that is indexed by its first `bits` bits, or by their end.
        let put = |table: &mut [u16], bits: usize, code: &Code| {
            let (run, size) = (u16::from(code.symbol >> 4), u16::from(code.symbol & 15));
            let advance = if !is_dc && size == 0 && run < 15 { END_OF_BLOCK } else { run + 1 };
            let first = usize::from(code.bits >> (16 - bits)) % table.len();
            table[first..][..1 << (bits - usize::from(code.len))]
                .fill(advance << 9 | size << 5 | (u16::from(code.len) + size));
        };
        let (short, long) =
            codes.split_at(codes.partition_point(|it| usize::from(it.len) <= QUICK_BITS));
        short.iter().for_each(|code| put(&mut self.quick, QUICK_BITS, code));
        let mut start = 0;
        for part in long.chunk_by(|a, b| prefix(a) == prefix(b)) {
            let more = usize::from(part[part.len() - 1].len) - QUICK_BITS;
            self.quick[prefix(&part[0])] = ((start / 2) << 8 | more << 5) as u16;
            let entries = &mut self.long_codes[start..][..1 << more];
            part.iter().for_each(|code| put(entries, QUICK_BITS + more, code));
            start += 1 << more;
        }
    }
}

/// The data between two restart markers, which starts at a lane of its own.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Interval {
    pub first_lane: u32,
    /// In bits from the start of the picture's data.
    pub end: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Component {
    /// The samples of the window, in items of eight.
    pub plane: Span,
    /// The window's blocks in pairs of coefficients, if libjpeg has read them.
    pub coefficients: Span,
    /// The window: its first block and its number of blocks, across and down.
    pub corner: [u32; 2],
    pub blocks: [u32; 2],
    /// The width and height of the whole component, in samples.
    pub size: [u32; 2],
    /// Its blocks in a unit, and the pixels that share a sample, across and down.
    pub sampling: [u32; 2],
    pub stretch: [u32; 2],
    /// Whether neighbouring samples are mixed, which libjpeg calls fancy upsampling.
    pub blends: u32,
    /// The place of its first block in a unit.
    pub first_slot: u32,
    /// Its AC table.
    pub table: u32,
    unused: u32,
    /// Its quantisation table, row by row.
    pub steps: [u16; 64],
}

/// A *unit* is what the standard calls a minimum coded unit, and a *group* is `LANES` lanes.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Picture {
    /// The coded data, without markers and stuffed bytes.
    pub words: Span,
    pub intervals: Span,
    pub tables: Span,
    /// The state in which each lane ends.
    pub exits: Span,
    /// For each group: the state that it was read from, and its blocks since its last restart.
    pub entries: Span,
    pub tails: Span,
    /// For each block: the bit at which its AC codes start, and its DC level.
    pub starts: Span,
    pub levels: Span,
    pub pixels: Span,
    /// Where `fault` is copied to at the end.
    pub verdict: u64,
    pub lanes: u32,
    pub units: u32,
    pub units_across: u32,
    pub interval_units: u32,
    pub unit_blocks: u32,
    /// After how many blocks `slots` repeats. The codes cannot tell more about a block's place.
    pub period: u32,
    /// The DC and AC table of each block in a unit.
    pub slots: [[u8; 2]; 10],
    pub count: u32,
    pub colour: u32,
    pub mode: u32,
    /// The width and the height, as stored.
    pub size: [u32; 2],
    /// The left, top, right and bottom edge of the pixels to make. The left is a multiple of 8.
    pub window: [u32; 4],
    pub transposed: u32,
    /// Whether the stored columns, and rows, are in reverse.
    pub flips: [u32; 2],
    fault: u32,
    pub components: [Component; 4],
}

/// The work of one block of threads.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Task {
    pub picture: u16,
    pub component: u16,
    pub index: u32,
}

/// A kernel's parameter.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Launch {
    pub pictures: Span,
    pub tasks: Span,
    pub mends: u64,
}

#[derive(Clone, Copy)]
pub enum Kernel {
    Synchronise,
    Locate,
    AddLevels,
    MakePlanes,
    MakePixels,
}

const _: () = assert!(size_of::<Table>() == 2944 && size_of::<Picture>() == 1112);

//! A sequential scan's codes as a state machine, whose steps cover several codes and rarely branch.

use std::sync::Arc;

use parking_lot::Mutex;

use super::blocks::Tables;
use super::huffman::{Code, Table};

/// How many bits a step looks at. A *stride* is the run of whole codes that those bits hold.
const WINDOW: u32 = 12;
/// Added to a stride's advance if the stride ends its block.
const END: u32 = 128;
/// A stride whose first code is long, unusual or unknown.
const NO_STRIDE: u16 = 64 << 8;
const NO_STATE: u32 = u32::MAX;

/// How many machines are kept. Each takes about 90 KB.
const KEPT: usize = 16;

const PLACE: u64 = 0xfff;
const STRIDES: u64 = 0x7000;
const ODD: u64 = 1 << 15;
const UNIT: u64 = 1 << 16;

/// Where a reader is.
#[derive(Clone, Copy)]
pub struct Cursor {
    pub bit: usize,
    /// From the lowest bits: the coefficient (8), the block of the unit (4), which strides apply (3),
    /// whether it has met anything unusual (1), and how many units it has passed.
    state: u64,
}

impl Cursor {
    /// At the start of a unit.
    pub fn new(bit: usize) -> Self {
        Self { bit, state: 0 }
    }

    pub fn is_within_unit(self) -> bool {
        self.state & PLACE != 0
    }

    /// How many it has passed. `None` if it has met a code that baseline JPEG does not allow.
    pub fn units(self) -> Option<usize> {
        (self.state & ODD == 0).then_some((self.state / UNIT) as usize)
    }
}

pub struct Machine {
    unit: Vec<(Table, Table)>,
    /// For each pair of tables, those that begin with a DC code and then those that do not. The low
    /// byte is how many bits to take, and the high byte how far they advance in the block.
    strides: Box<[u16; 8 << WINDOW]>,
    /// The state that follows, by the block and the sum of coefficient and advance.
    next: Box<[u32; 1 << 12]>,
}

impl Machine {
    /// `None` for a unit of more than the standard's ten blocks. Most files have the same few
    /// tables, and building a machine takes as long as reading 25 KB, so the latest are kept.
    pub fn of(unit: &[Tables]) -> Option<Arc<Self>> {
        static LATEST: Mutex<Vec<Arc<Machine>>> = Mutex::new(Vec::new());
        let mut latest = LATEST.lock();
        if let Some(index) = latest.iter().position(|it| it.reads(unit)) {
            latest[..=index].rotate_right(1);
            return Some(latest[0].clone());
        }
        drop(latest);
        let made = Arc::new(Self::new(unit)?);
        let mut latest = LATEST.lock();
        latest.truncate(KEPT - 1);
        latest.insert(0, made.clone());
        Some(made)
    }

    fn reads(&self, unit: &[Tables]) -> bool {
        let ours = self.unit.iter().map(|(dc, ac)| (dc.codes(), ac.codes()));
        self.unit.len() == unit.len()
            && ours.eq(unit.iter().map(|(dc, ac)| (dc.codes(), ac.codes())))
    }

    fn new(unit: &[Tables]) -> Option<Self> {
        (unit.len() <= 10).then_some(())?;
        let same = |a: Tables, b: Tables| std::ptr::eq(a.0, b.0) && std::ptr::eq(a.1, b.1);
        let mut it = Self {
            unit: unit.iter().map(|&(dc, ac)| (dc.clone(), ac.clone())).collect(),
            strides: vec![0; 8 << WINDOW].try_into().ok()?,
            next: vec![NO_STATE; 1 << 12].try_into().ok()?,
        };
        let (mut starts, mut pair) = (Vec::new(), 0);
        for (block, &tables) in unit.iter().enumerate() {
            let differs = block > 0 && !same(tables, unit[block - 1]);
            pair += usize::from(differs);
            if block == 0 || differs {
                fill_pair(it.strides.chunks_exact_mut(2 << WINDOW).nth(pair)?, tables);
            }
            starts.push((pair << 13 | block << 8) as u32);
        }
        for (block, next) in it.next.chunks_exact_mut(256).take(unit.len()).enumerate() {
            (1..64).for_each(|at| next[at as usize] = starts[block] | 1 << 12 | at);
            next[END as usize..][..64].fill(starts.get(block + 1).copied().unwrap_or(UNIT as u32));
        }
        Some(it)
    }

    /// Moves on, never past the end of a block. `data` has eight bytes from the cursor on.
    #[inline(always)]
    pub fn step(&self, data: &[u8], cursor: Cursor) -> Cursor {
        let Cursor { bit, state } = cursor;
        let word: [u8; 8] = data[bit >> 3..(bit >> 3) + 8].try_into().expect("eight bytes");
        let bits = u64::from_be_bytes(word) << (bit & 7);
        let stride = u64::from(self.strides[(state & STRIDES | bits >> (64 - WINDOW)) as usize]);
        // No sum here can overflow, so none is checked.
        match self.next[(state.wrapping_add(stride >> 8) & PLACE) as usize] {
            NO_STATE => self.one_code(cursor, (bits >> 48) as u16),
            next => Cursor {
                bit: bit.wrapping_add((stride & 0xff) as usize),
                state: (state & !(ODD - 1)).wrapping_add(next.into()),
            },
        }
    }

    #[cold]
    fn one_code(&self, Cursor { bit, state }: Cursor, bits: u16) -> Cursor {
        let (block, at) = ((state & PLACE) as usize >> 8, state as u32 & 0xff);
        let (dc, ac) = &self.unit[block];
        let (len, symbol) = if at == 0 { dc } else { ac }.decode(bits).unwrap_or((1, 0xff));
        let (sum, usual) = match advance(symbol, at == 0) {
            Some(advance) if advance == END || at + advance < 64 => (at + advance, true),
            Some(advance) => (END, at + advance == 64 && symbol != 0xf0),
            None => (END, false),
        };
        let kept = state & !(ODD - 1) | if usual { 0 } else { ODD };
        Cursor {
            bit: bit + usize::from(len + (symbol & 15)),
            state: kept + u64::from(self.next[block << 8 | sum as usize]),
        }
    }
}

/// How far a symbol advances in its block. `None` if baseline JPEG does not have it.
fn advance(symbol: u8, dc: bool) -> Option<u32> {
    match (dc, symbol, symbol & 15) {
        (true, 0..=11, _) => Some(1),
        (false, 0, _) => Some(END),
        (false, 0xf0, _) | (false, _, 1..=10) => Some(u32::from(symbol >> 4) + 1),
        _ => None,
    }
}

/// A stride is one code and then a stride of the bits that remain, so narrow ones are made first.
fn fill_pair(strides: &mut [u16], (dc, ac): Tables) {
    // Those of `n` bits start at `1 << n`.
    let mut narrow = [0; 1 << WINDOW];
    for width in 1..WINDOW {
        let (narrower, entries) = narrow.split_at_mut(1 << width);
        fill(entries, width, ac, false, narrower);
    }
    strides.fill(NO_STRIDE);
    fill(strides, WINDOW, dc, true, &narrow);
    fill(&mut strides[1 << WINDOW..], WINDOW, ac, false, &narrow);
}

fn fill(entries: &mut [u16], width: u32, table: &Table, dc: bool, narrower: &[u16]) {
    for &Code { bits, len, symbol } in table.codes().iter().take_while(|it| it.len <= width as u8) {
        let Some(advance) = advance(symbol, dc) else { continue };
        let taken = u32::from(len + (symbol & 15));
        let first = (advance << 8 | taken) as u16;
        let entries = &mut entries[usize::from(bits >> (16 - width))..][..1 << (width as u8 - len)];
        if advance == END || taken >= width {
            entries.fill(first);
            continue;
        }
        let rest = 1 << (width - taken);
        for entries in entries.chunks_exact_mut(rest) {
            for (entry, &more) in entries.iter_mut().zip(&narrower[rest..]) {
                *entry = if (first + more) & NO_STRIDE == 0 { first + more } else { first };
            }
        }
    }
}

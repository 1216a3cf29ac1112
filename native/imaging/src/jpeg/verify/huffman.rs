//! Reading Huffman codes only to step over them.

/// Codes up to this long take one look-up.
const SHORT: u32 = 9;

/// Coded data without its stuffed bytes. Zeros follow its end.
#[derive(Clone, Copy)]
pub struct Bits<'a> {
    data: &'a [u8],
    /// The first byte that `count` does not include.
    next: usize,
    /// The coming bits, from the top. At least 25 of them are there.
    buffer: u64,
    count: u32,
}

impl<'a> Bits<'a> {
    pub fn new(data: &'a [u8]) -> Self {
        let mut bits = Self { data, next: 0, buffer: 0, count: 0 };
        bits.skip(0);
        bits
    }

    /// From 1 to 25 bits.
    #[inline(always)]
    pub fn peek(&self, count: u32) -> usize {
        (self.buffer >> (64 - count)) as usize
    }

    /// Up to 31 bits. It refills first, so that the next look-up does not wait for that.
    #[inline(always)]
    pub fn skip(&mut self, count: u32) {
        let word = match self.data.get(self.next..self.next + 8).and_then(<[u8]>::first_chunk) {
            Some(&word) => word,
            None => padded(self.data, self.next),
        };
        self.buffer = (self.buffer | u64::from_be_bytes(word) >> self.count) << count;
        self.next += (63 - self.count as usize) >> 3;
        self.count = (self.count | 56) - count;
    }

    /// Up to 25 bits.
    #[inline(always)]
    pub fn take(&mut self, count: u32) -> u32 {
        let value = (self.buffer >> 32 >> (32 - count)) as u32;
        self.skip(count);
        value
    }

    /// Negative once it has read past the end.
    #[inline(always)]
    pub fn left(&self) -> isize {
        8 * (self.data.len() as isize - self.next as isize) + self.count as isize
    }
}

#[cold]
fn padded(data: &[u8], from: usize) -> [u8; 8] {
    std::array::from_fn(|index| data.get(from + index).copied().unwrap_or(0))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Code {
    /// In the top `len` bits.
    pub bits: u16,
    pub len: u8,
    pub symbol: u8,
}

/// One Huffman table.
#[derive(Clone)]
pub struct Table {
    codes: Vec<Code>,
    /// The length and symbol of a short code, or zeros.
    short: [(u8, u8); 1 << SHORT],
}

impl Table {
    /// From the number of codes of each length. `None` if there cannot be that many.
    pub fn new(counts: &[u8], symbols: &[u8]) -> Option<Self> {
        let lengths = (1..=16).zip(counts).flat_map(|(len, &n)| std::iter::repeat_n(len, n.into()));
        let (mut table, mut next) =
            (Self { codes: Vec::with_capacity(symbols.len()), short: [(0, 0); _] }, 0_u32);
        for (len, &symbol) in lengths.zip(symbols) {
            let bits = u16::try_from(next).ok()?;
            next += 1 << (16 - len);
            table.codes.push(Code { bits, len, symbol });
            if u32::from(len) <= SHORT {
                let [from, to] = [bits.into(), next].map(|end| end as usize >> (16 - SHORT));
                table.short[from..to].fill((len, symbol));
            }
        }
        Some(table)
    }

    /// Whether it has no more codes than a baseline table can need, each for a symbol of its own,
    /// and leaves the code of all ones unused.
    pub fn is_regular(&self, most: usize) -> bool {
        let mut seen = [false; 256];
        self.codes.len() <= most
            && self.codes.iter().all(|code| {
                code.bits.leading_ones() < code.len.into()
                    && !std::mem::replace(&mut seen[usize::from(code.symbol)], true)
            })
    }

    /// The length and symbol of the next code, which is not consumed. `None` if there is no such code.
    #[inline(always)]
    pub fn peek(&self, bits: &Bits) -> Option<(u32, u32)> {
        self.decode(bits.peek(16) as u16).map(|(len, symbol)| (len.into(), symbol.into()))
    }

    /// The length and symbol of the code that these bits begin with.
    #[inline(always)]
    pub fn decode(&self, bits: u16) -> Option<(u8, u8)> {
        match self.short[usize::from(bits >> (16 - SHORT))] {
            (0, _) => self.search(bits),
            short => Some(short),
        }
    }

    /// The shortest come first.
    pub fn codes(&self) -> &[Code] {
        &self.codes
    }

    fn search(&self, bits: u16) -> Option<(u8, u8)> {
        let code = self.codes[..self.codes.partition_point(|code| code.bits <= bits)].last()?;
        ((bits ^ code.bits) >> (16 - code.len) == 0).then_some((code.len, code.symbol))
    }
}

//! Goes through a file's segments in order, and checks each scan against the tables before it.

mod lone_scan;
#[cfg(test)]
mod tests;

use gpu_mat_core::{Error, Result};

pub use lone_scan::{LoneScan, lone_scan};

use super::blocks;
use super::huffman::Table;
use super::intervals::Intervals;
use super::lossless::Coding;
use super::machine::Machine;
use crate::jpeg::header::{Header, invalid, next_marker, segment};

/// A scan may cost a pass over the picture, however short it is. Encoders write about ten.
const MOST_SCANS: usize = 256;
/// A shorter scan is read in less time than it takes to build a [`Machine`].
const QUICK_FROM_BYTES: usize = 2048;

/// How a complete file is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// In the usual way, which every decoder reads alike.
    Baseline,
    /// With something that libjpeg reads, and at which the engines might lose their place.
    Unusual,
}

struct Component {
    id: u8,
    sampling: [usize; 2],
    quantiser: u8,
    /// For each coefficient, how many of its low bits are still to come. `None` before its first scan.
    missing_bits: [Option<u8>; 64],
    /// For each block of a progressive file, which coefficients are not zero.
    nonzero: Vec<u64>,
}

struct Scan {
    /// The index of each component, and of its DC and AC tables.
    members: Vec<(usize, usize, usize)>,
    band: [u32; 2],
    refines: bool,
}

struct Walk<'a> {
    bytes: &'a [u8],
    header: &'a Header,
    at: usize,
    components: Vec<Component>,
    /// The DC tables, then the AC ones.
    tables: [[Option<Table>; 4]; 2],
    /// The steps of each table, as in the file.
    quantisers: [Option<&'a [u8]>; 4],
    restart_interval: Option<usize>,
    scans: usize,
    quick_from: usize,
    /// Cleared by what is not usual, even if the standard allows it.
    baseline: bool,
    /// Cleared by a flaw that libjpeg overlooks, and that other decoders may take differently.
    regular: bool,
    /// Those of a lossless file.
    pixels: Vec<u8>,
}

/// Fails if a table, a scan, a restart marker or a block is missing. Arithmetic coding may leave
/// out the end of its data, so there it cannot count the blocks.
pub fn verify(bytes: &[u8], header: &Header) -> Result<Form> {
    walk(bytes, header, QUICK_FROM_BYTES)
}

/// Dense rows of a lossless file's samples.
pub fn lossless_pixels(bytes: &[u8], header: &Header) -> Result<Vec<u8>> {
    Ok(Walk::through(bytes, header, QUICK_FROM_BYTES)?.pixels)
}

/// Like `verify`. Scans of `quick_from` bytes or more get the quick proof first.
pub fn walk(bytes: &[u8], header: &Header, quick_from: usize) -> Result<Form> {
    let mut walk = Walk::through(bytes, header, quick_from)?;
    loop {
        let Some(at) = next_marker(bytes, walk.at) else { return Ok(Form::Unusual) };
        match bytes[at + 1] {
            0xd9 => break,
            // libjpeg reads no further than a file's only scan, but would apply this one to others.
            0xda if walk.scans > 1 => return Err(invalid("it has a scan too many")),
            0xe0..=0xef | 0xfe => walk.baseline = false,
            _ => walk.regular = false,
        }
        let Ok((_, end)) = segment(bytes, at) else { return Ok(Form::Unusual) };
        walk.at = end;
    }
    Ok(if walk.regular && walk.baseline { Form::Baseline } else { Form::Unusual })
}

impl<'a> Walk<'a> {
    fn new(bytes: &'a [u8], header: &'a Header, quick_from: usize) -> Self {
        Walk {
            bytes,
            header,
            at: 2,
            components: Vec::new(),
            tables: Default::default(),
            quantisers: [None; 4],
            restart_interval: None,
            scans: 0,
            quick_from,
            baseline: true,
            regular: true,
            pixels: Vec::new(),
        }
    }

    /// Reads up to the end of the last scan that the picture needs.
    fn through(bytes: &'a [u8], header: &'a Header, quick_from: usize) -> Result<Self> {
        let mut walk = Self::new(bytes, header, quick_from);
        while !walk.is_complete() {
            if let Some(scan) = walk.segment()? {
                walk.scan(scan)?;
            }
        }
        Ok(walk)
    }

    fn is_complete(&self) -> bool {
        self.scans > 0 && self.components.iter().all(|it| it.missing_bits == [Some(0); 64])
    }

    /// Takes in the next segment, unless it is a scan's header, which it gives.
    fn segment(&mut self) -> Result<Option<&'a [u8]>> {
        let at = next_marker(self.bytes, self.at)
            .filter(|at| self.bytes[at + 1] != 0xd9)
            .ok_or_else(|| invalid("it is truncated: a scan is missing"))?;
        let (body, end) = segment(self.bytes, at)?;
        self.regular &= at == self.at && self.bytes[at + 2..at + 4] >= [0, 2][..];
        self.at = end;
        match self.bytes[at + 1] {
            0xda => return Ok(Some(body)),
            0xc4 => self.define_codes(body).ok_or_else(|| malformed("a Huffman table"))?,
            0xdb => {
                self.define_quantisers(body).ok_or_else(|| malformed("a quantisation table"))?
            }
            0xdd => {
                let interval = body.try_into().map_err(|_| malformed("its restart interval"))?;
                let interval = usize::from(u16::from_be_bytes(interval));
                self.baseline &=
                    self.restart_interval.replace(interval).is_none_or(|it| it == interval);
            }
            // Some decoders would let a late one change the colours.
            0xe0 | 0xee => self.regular &= self.scans == 0,
            0xe1..=0xef | 0xfe => {}
            marker @ 0xc0..=0xcf if !matches!(marker, 0xc8 | 0xcc) => self.define_frame(body)?,
            _ => self.regular = false,
        }
        Ok(None)
    }

    fn define_frame(&mut self, body: &[u8]) -> Result<()> {
        if !self.components.is_empty() {
            return Err(invalid("it has two frame headers"));
        }
        let list = body.get(6..).unwrap_or_default().chunks_exact(3);
        self.regular &= list.remainder().is_empty();
        for it in list {
            let sampling = [it[1] >> 4, it[1] & 15].map(usize::from);
            if !sampling.iter().all(|factor| (1..=4).contains(factor)) {
                return Err(malformed("its frame header"));
            }
            self.regular &= self.components.iter().all(|other| other.id != it[0]);
            self.components.push(Component {
                id: it[0],
                sampling,
                quantiser: it[2],
                missing_bits: [None; 64],
                nonzero: Vec::new(),
            });
        }
        Ok(())
    }

    fn define_codes(&mut self, mut body: &[u8]) -> Option<()> {
        while let [id, rest @ ..] = body {
            let (counts, rest) = rest.split_at_checked(16)?;
            let total = counts.iter().map(|&count| usize::from(count)).sum();
            let (symbols, rest) = rest.split_at_checked(total).filter(|_| total <= 256)?;
            let slot = self.tables.get_mut(usize::from(id >> 4))?.get_mut(usize::from(id & 15))?;
            // An impossible table is an error only if a scan uses it.
            let (table, most) = (Table::new(counts, symbols), if id >> 4 == 0 { 12 } else { 162 });
            self.regular &= table.is_some();
            self.baseline &= slot.is_none() && table.as_ref().is_some_and(|it| it.is_regular(most));
            (*slot, body) = (table, rest);
        }
        Some(())
    }

    fn define_quantisers(&mut self, mut body: &'a [u8]) -> Option<()> {
        while let [id, rest @ ..] = body {
            let (steps, rest) = rest.split_at_checked(if *id < 16 { 64 } else { 128 })?;
            (*self.quantisers.get_mut(usize::from(id & 15))?, body) = (Some(steps), rest);
            // libjpeg keeps the table that a component had at its first scan.
            self.regular &= self.scans == 0;
        }
        Some(())
    }

    /// Reads a scan's header, and notes what the scan adds to each of its components.
    fn begin_scan(&mut self, body: &[u8]) -> Result<Scan> {
        let bad = || malformed("a scan's header");
        let &[count @ 1..=4, ref list @ .., first, last, bits] = body else { return Err(bad()) };
        let (first, last, high, low) = if self.header.is_progressive() {
            (first, last, bits >> 4, bits & 15)
        } else {
            self.regular &= (first, last, bits) == (0, 63, 0);
            (0, 63, 0, 0)
        };
        let one_kind = if first == 0 { last == 0 } else { count == 1 };
        if list.len() != 2 * usize::from(count)
            || !(first..64).contains(&last)
            || self.header.is_progressive() && (!one_kind || high != 0 && low + 1 != high)
        {
            return Err(bad());
        }
        let (band, mut members) = (usize::from(first)..=usize::from(last), Vec::new());
        for member in list.chunks_exact(2) {
            // Like libjpeg, this takes components that share an id in order.
            let is_free = |index| members.iter().all(|&(taken, _, _)| taken != index);
            let index = (0..self.components.len())
                .find(|&index| self.components[index].id == member[0] && is_free(index))
                .ok_or_else(bad)?;
            let it = &mut self.components[index];
            let steps = self.quantisers.get(usize::from(it.quantiser));
            if steps.is_none_or(Option::is_none) && !self.header.is_lossless() {
                return Err(invalid("a quantisation table is missing"));
            }
            let expected = (high != 0).then_some(high);
            if it.missing_bits[band.clone()].iter().any(|&bits| bits != expected)
                || first > 0 && it.missing_bits[0].is_none()
            {
                return Err(invalid("a scan is missing or repeated"));
            }
            it.missing_bits[band.clone()].fill(Some(low));
            self.regular &= members.last().is_none_or(|&(before, _, _)| before < index);
            self.baseline &= index == members.len() && member[1] & 0xee == 0;
            members.push((index, usize::from(member[1] >> 4), usize::from(member[1] & 15)));
        }
        Ok(Scan { members, band: [first, last].map(u32::from), refines: high != 0 })
    }

    /// A unit is what the standard calls a minimum coded unit. Gives how many the scan has,
    /// and which member each block of a unit belongs to.
    fn units(&self, scan: &Scan) -> (usize, Vec<usize>) {
        let sampling = |member: usize| self.components[scan.members[member].0].sampling;
        let alone = scan.members.len() == 1;
        let side = if self.header.is_lossless() { 1 } else { 8 };
        let along = |axis: usize, pixels: u64| {
            let most = self.components.iter().map(|it| it.sampling[axis]).max().unwrap_or(1);
            (pixels as usize * if alone { sampling(0)[axis] } else { 1 }).div_ceil(side * most)
        };
        let blocks = |member| if alone { 1 } else { sampling(member).iter().product() };
        let unit = (0..scan.members.len()).flat_map(|it| std::iter::repeat_n(it, blocks(it)));
        (along(0, self.header.width) * along(1, self.header.height), unit.collect())
    }

    fn scan(&mut self, body: &[u8]) -> Result<()> {
        self.scans += 1;
        if self.scans > MOST_SCANS {
            return Err(invalid(&format!("it has more than {MOST_SCANS} scans")));
        }
        let scan = self.begin_scan(body)?;
        let (units, unit) = self.units(&scan);
        let interval = self.restart_interval.filter(|&it| it > 0).unwrap_or(units);
        let mut data = Intervals::new(self.bytes, self.at, units, interval)?;
        let table = |class: usize, id: usize| {
            let table = self.tables[class].get(id).and_then(Option::as_ref);
            table.ok_or_else(|| invalid("a Huffman table is missing"))
        };
        let members = unit.iter().map(|&member| scan.members[member]);
        if self.header.is_arithmetic() {
            // Its restart markers are all that can be checked.
        } else if self.header.is_lossless() {
            let (channels, width) = (self.components.len(), self.header.width as usize);
            let &[.., predictor @ 1..=7, _, shift @ 0..=7] = body else {
                return Err(malformed("a scan's header"));
            };
            // A sample takes a bit at least, so the file's length bounds the memory.
            if 8 * data.len() < units || !interval.is_multiple_of(width) {
                return Err(invalid("its data is truncated or damaged"));
            }
            let members = members.map(|(index, dc, _)| Ok((index, table(0, dc)?)));
            let members = members.collect::<Result<_>>()?;
            let coding = Coding { members, channels, width, predictor, shift };
            crate::scratch::grow(&mut self.pixels, units * channels)?;
            data.each(|bits, units| coding.read(bits, units, &mut self.pixels))?;
        } else if !self.header.is_progressive() {
            let tables = members.map(|(_, dc, ac)| Ok((table(0, dc)?, table(1, ac)?)));
            let tables = tables.collect::<Result<Vec<_>>>()?;
            // Restart markers whose interval is not declared. The first shows what it is.
            if interval == units && self.bytes.get(data.end + 1) == Some(&0xd0) {
                let step = |&bits: &_| blocks::sequential(bits, &tables, 1, &mut false);
                let found = std::iter::successors(Some(data.first()), step).count() - 1;
                data = Intervals::new(self.bytes, self.at, units, found.max(1))?;
                self.regular = false;
            }
            let machine = (data.len() >= self.quick_from).then(|| Machine::of(&tables)).flatten();
            if !machine.is_some_and(|machine| data.is_proved_by(&machine)) {
                data.each(|bits, units| {
                    blocks::sequential(bits, &tables, units.len(), &mut self.regular)
                })?;
            }
        } else if scan.band[0] == 0 {
            let tables =
                members.map(|(_, dc, _)| (!scan.refines).then(|| table(0, dc)).transpose());
            let tables = tables.collect::<Result<Vec<_>>>()?;
            data.each(|bits, units| blocks::dc(bits, &tables, units.len()))?;
        } else {
            let (index, _, ac) = scan.members[0];
            let (table, nonzero) = (table(1, ac)?, &mut self.components[index].nonzero);
            // The DC scan had a bit for each block, so the file's length bounds this.
            crate::scratch::grow(nonzero, units)?;
            let step = if scan.refines { blocks::refined_ac } else { blocks::first_ac };
            data.each(|bits, units| step(bits, table, scan.band, &mut nonzero[units]))?;
        }
        self.at = data.end;
        self.regular &= data.regular && unit.len() <= 10;
        Ok(())
    }
}

fn malformed(what: &str) -> Error {
    invalid(&format!("{what} is malformed"))
}

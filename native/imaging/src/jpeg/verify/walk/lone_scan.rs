//! Describes a file that is one regular, sequential Huffman scan, without reading its codes.

use super::Walk;
use crate::jpeg::header::Header;
use crate::jpeg::verify::Code;

/// What is needed to read the scan's codes.
pub struct LoneScan {
    /// Where its data starts.
    pub start: usize,
    /// The units in all, and between two restart markers.
    pub units: usize,
    pub interval: usize,
    /// Its different Huffman tables: whether each is for DC, and its codes.
    pub codes: Vec<(bool, Vec<Code>)>,
    /// For each block of a unit, the index of its DC and AC table.
    pub tables: Vec<[u8; 2]>,
    /// Each component's quantisation table, row by row.
    pub steps: Vec<[u16; 64]>,
}

impl LoneScan {
    pub fn intervals(&self) -> usize {
        self.units.div_ceil(self.interval)
    }
}

/// `None` for any other file, and for one whose tables libjpeg would refuse.
pub fn lone_scan(bytes: &[u8], header: &Header) -> Option<LoneScan> {
    header.is_sequential().then_some(())?;
    let mut walk = Walk::new(bytes, header, 0);
    let body = std::iter::repeat_with(|| walk.segment()).find_map(Result::transpose)?.ok()?;
    let scan = walk.begin_scan(body).ok()?;
    (walk.regular && scan.members.len() == walk.components.len()).then_some(())?;
    let (units, unit) = walk.units(&scan);
    let mut codes = Vec::<(bool, Vec<Code>)>::new();
    let mut number = |class: usize, id: usize| {
        let (is_dc, table) = (class == 0, walk.tables[class].get(id)?.as_ref()?.codes());
        let is_sound =
            |it: &Code| it.bits.leading_ones() < it.len.into() && !(is_dc && it.symbol > 15);
        let known = codes.iter().position(|it| it.0 == is_dc && it.1 == table);
        if known.is_none() && table.iter().all(is_sound) {
            codes.push((is_dc, table.to_vec()));
            return Some(codes.len() as u8 - 1);
        }
        known.map(|index| index as u8)
    };
    let members = scan.members.iter().map(|&(_, dc, ac)| Some([number(0, dc)?, number(1, ac)?]));
    let members = members.collect::<Option<Vec<_>>>()?;
    let steps =
        walk.components.iter().map(|it| walk.quantisers[usize::from(it.quantiser)].map(by_rows));
    Some(LoneScan {
        start: walk.at,
        units,
        interval: walk.restart_interval.filter(|&it| it > 0).unwrap_or(units),
        codes,
        tables: unit.into_iter().map(|member| members[member]).collect(),
        steps: steps.collect::<Option<_>>()?,
    })
}

/// A file has the steps, of one or two bytes each, along the diagonals and in alternate directions.
fn by_rows(stored: &[u8]) -> [u16; 64] {
    let places = (0..15_usize).flat_map(|sum| {
        let (low, high) = (sum.saturating_sub(7), sum.min(7));
        let row = move |step| if sum % 2 == 0 { high - step } else { low + step };
        (0..=high - low).map(move |step| 7 * row(step) + sum)
    });
    let mut steps = [0; 64];
    for (place, bytes) in places.zip(stored.chunks_exact(stored.len() / 64)) {
        steps[place] = bytes.iter().fold(0, |step, &byte| step << 8 | u16::from(byte));
    }
    steps
}

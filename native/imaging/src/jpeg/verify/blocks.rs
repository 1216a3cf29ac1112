//! Steps over the blocks of one restart interval, as annexes F and G of ITU-T T.81 code them. Each
//! function gives `None` if the data holds an unknown code, or ends too soon.

use super::huffman::{Bits, Table};

/// The DC and AC tables for one block of a sequential scan.
pub type Tables<'a> = (&'a Table, &'a Table);

/// `units` times the blocks of `unit`. Clears `regular` for values that baseline JPEG does not have.
pub fn sequential<'a>(
    mut bits: Bits<'a>,
    unit: &[Tables],
    units: usize,
    regular: &mut bool,
) -> Option<Bits<'a>> {
    for _ in 0..units {
        for &(dc, ac) in unit {
            *regular &= difference(&mut bits, dc)? <= 11;
            let mut at = 1;
            while at < 64 {
                let (len, symbol) = ac.peek(&bits)?;
                let (run, size) = (symbol >> 4, symbol & 15);
                bits.skip(len + size);
                if size == 0 && run < 15 {
                    *regular &= run == 0;
                    break;
                }
                at += run + 1;
                *regular &= size <= 10 && at + u32::from(size == 0) <= 64;
            }
        }
        (bits.left() >= 0).then_some(())?;
    }
    Some(bits)
}

/// Steps over a DC coefficient, and gives its size.
#[inline(always)]
fn difference(bits: &mut Bits, table: &Table) -> Option<u32> {
    let (len, size) = table.peek(bits).filter(|&(_, size)| size < 16)?;
    bits.skip(len + size);
    Some(size)
}

/// A progressive scan of DC coefficients. One that refines them has no tables, and a bit for each.
pub fn dc<'a>(mut bits: Bits<'a>, unit: &[Option<&Table>], units: usize) -> Option<Bits<'a>> {
    for _ in 0..units {
        for table in unit {
            match table {
                Some(table) => _ = difference(&mut bits, table)?,
                None => bits.skip(1),
            }
        }
        (bits.left() >= 0).then_some(())?;
    }
    Some(bits)
}

/// The first scan of a band of AC coefficients. Each block has a bit for each that is not zero.
pub fn first_ac<'a>(
    mut bits: Bits<'a>,
    table: &Table,
    [first, last]: [u32; 2],
    blocks: &mut [u64],
) -> Option<Bits<'a>> {
    let mut index = 0;
    while let Some(nonzero) = blocks.get_mut(index) {
        let mut at = first;
        while at <= last {
            let (len, symbol) = table.peek(&bits)?;
            let (run, size) = (symbol >> 4, symbol & 15);
            bits.skip(len + size);
            if size == 0 && run < 15 {
                index += (1 << run) + bits.take(run) as usize - 1;
                break;
            }
            at += run;
            if size != 0 {
                *nonzero |= (at <= last).then(|| 1 << at)?;
            }
            at += 1;
        }
        index += 1;
        (bits.left() >= 0).then_some(())?;
    }
    Some(bits)
}

/// A later scan of a band, which has one more bit for each coefficient that was not zero.
pub fn refined_ac<'a>(
    mut bits: Bits<'a>,
    table: &Table,
    [first, last]: [u32; 2],
    blocks: &mut [u64],
) -> Option<Bits<'a>> {
    let band = u64::MAX << first & u64::MAX >> (63 - last);
    let mut without_news = 0;
    for nonzero in blocks {
        let mut ahead = band;
        while without_news == 0 && ahead != 0 {
            let (len, symbol) = table.peek(&bits).filter(|(_, symbol)| symbol & 15 < 2)?;
            let (run, size) = (symbol >> 4, symbol & 15);
            bits.skip(len + size);
            if size == 0 && run < 15 {
                without_news = (1 << run) + bits.take(run);
                break;
            }
            let zeros = (0..run).fold(ahead & !*nonzero, |zeros, _| zeros & zeros.wrapping_sub(1));
            (zeros != 0 || size == 0).then_some(())?;
            let passed = zeros ^ zeros.wrapping_sub(1);
            corrections(&mut bits, *nonzero & ahead & passed);
            *nonzero |= zeros & passed & u64::from(size).wrapping_neg();
            ahead &= !passed;
        }
        if without_news > 0 {
            corrections(&mut bits, *nonzero & ahead);
            without_news -= 1;
        }
        (bits.left() >= 0).then_some(())?;
    }
    Some(bits)
}

#[inline(always)]
fn corrections(bits: &mut Bits, coefficients: u64) {
    let mut count = coefficients.count_ones();
    while count > 31 {
        bits.skip(31);
        count -= 31;
    }
    bits.skip(count);
}

//! A quick proof that a sequential scan is complete and regular.
//!
//! Each code's place depends on the one before, which leaves most of a core idle. So several pieces
//! of the data are read in turns. A reader that starts at a wrong place soon falls into step with the
//! true codes; its piece counts only if it begins exactly where the piece before it has ended.

use std::ops::Range;

use super::machine::{Cursor, Machine};

/// The zeros that must follow the data: more than one unit can take.
pub const PADDING: usize = 4096;

const READERS: usize = 4;
/// The bits in which a reader nearly always falls into step.
const RUN_UP: usize = 8 * 768;

/// One restart interval.
pub struct Span {
    pub bytes: Range<usize>,
    pub units: usize,
}

#[derive(Clone, Copy)]
struct Piece {
    /// Whether it starts an interval, so that `from` is known to start a unit.
    first: bool,
    /// Its units are those that start from here to before `to`.
    from: usize,
    to: usize,
    /// Where its first unit was found, and the end of its last.
    found: Option<(usize, Cursor)>,
}

struct Reader {
    piece: usize,
    cursor: Cursor,
    limit: usize,
    /// `None` during the run-up.
    start: Option<usize>,
}

/// Whether each span has exactly its units, and only usual codes. If not, the file may still be good.
pub fn proves(machine: &Machine, data: &[u8], spans: &[Span]) -> bool {
    let size = (8 * data.len() / READERS).clamp(2 * RUN_UP, 40 * RUN_UP);
    let mut pieces = Vec::new();
    for span in spans {
        // Up to seven bits fill the last byte.
        let (start, bits) = (8 * span.bytes.start, (8 * span.bytes.len()).saturating_sub(7));
        let count = match bits.div_ceil(size) {
            many @ READERS.. => many.next_multiple_of(READERS),
            few => few.max(1),
        };
        let edge = |index| start + bits * index / count;
        pieces.extend((0..count).map(|index| Piece {
            first: index == 0,
            from: edge(index),
            to: edge(index + 1),
            found: None,
        }));
    }
    read(machine, data, &mut pieces);
    spans.iter().zip(pieces.chunk_by(|_, next| !next.first)).all(|(span, pieces)| {
        let end = pieces.iter().try_fold((8 * span.bytes.start, 0), |(bit, units), piece| {
            let (_, end) = piece.found.filter(|&(start, _)| start == bit).or_else(|| {
                let mut again = [Piece { first: true, from: bit, ..*piece }];
                read(machine, data, &mut again);
                again[0].found
            })?;
            Some((end.bit, units + end.units()?))
        });
        end.is_some_and(|(bit, units)| bit <= 8 * span.bytes.end && units == span.units)
    })
}

fn read(machine: &Machine, data: &[u8], pieces: &mut [Piece]) {
    let (mut readers, mut waiting) = (Vec::new(), 0..pieces.len());
    loop {
        readers.extend(waiting.by_ref().take(READERS - readers.len()).map(|piece| {
            let Piece { first, from, .. } = pieces[piece];
            let cursor = Cursor::new(if first { from } else { from.saturating_sub(RUN_UP) });
            Reader { piece, cursor, limit: from, start: None }
        }));
        match readers.len() {
            0 => return,
            1 => in_turns::<1>(machine, data, &mut readers),
            2 => in_turns::<2>(machine, data, &mut readers),
            3 => in_turns::<3>(machine, data, &mut readers),
            _ => in_turns::<READERS>(machine, data, &mut readers),
        }
        readers.retain_mut(|it| {
            if it.cursor.bit < it.limit {
                return true;
            }
            while it.cursor.is_within_unit() {
                it.cursor = machine.step(data, it.cursor);
            }
            let (piece, bit) = (&mut pieces[it.piece], it.cursor.bit);
            piece.found = it.start.map(|start| (start, it.cursor));
            (it.cursor, it.limit) = (Cursor::new(bit), piece.to);
            it.start.replace(bit).is_none()
        });
    }
}

/// Until one of them reaches its limit.
fn in_turns<const N: usize>(machine: &Machine, data: &[u8], readers: &mut [Reader]) {
    #[inline(always)]
    fn run<const N: usize>(machine: &Machine, data: &[u8], readers: &mut [Reader]) {
        let mut cursors: [Cursor; N] = std::array::from_fn(|index| readers[index].cursor);
        let limits: [usize; N] = std::array::from_fn(|index| readers[index].limit);
        // No step takes more than 31 bits.
        while let Some(steps @ 1..) =
            (0..N).map(|index| limits[index].saturating_sub(cursors[index].bit).div_ceil(32)).min()
        {
            for _ in 0..steps {
                for cursor in &mut cursors {
                    *cursor = machine.step(data, *cursor);
                }
            }
        }
        readers.iter_mut().zip(cursors).for_each(|(reader, cursor)| reader.cursor = cursor);
    }

    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("bmi2") {
        #[target_feature(enable = "bmi2")]
        fn with_bmi2<const N: usize>(machine: &Machine, data: &[u8], readers: &mut [Reader]) {
            run::<N>(machine, data, readers);
        }
        // SAFETY: this processor has those instructions.
        return unsafe { with_bmi2::<N>(machine, data, readers) };
    }
    run::<N>(machine, data, readers);
}

//! Lays out a batch in memory, and lists the launches that decode it.
//!
//! The kernels have one buffer. It starts with the *input*, which the CPU writes and uploads, and
//! goes on with the *work*, which only the kernels write.

use bytemuck::{Pod, Zeroable};

use super::layout::{
    BLOCKS, Fault, Interval, Kernel, LANE_BYTES, LANES, Launch, Picture, Span, TILE, Table, Task,
};
use super::source::{Codes, Source, stream_bytes};
use crate::jpeg::verify::{LoneScan, unstuff};
use crate::orientation::Orientation;
use crate::picture::{Mode, Window};

const ALIGNMENT: usize = 64;

/// One picture to make.
pub struct Request<'a> {
    pub source: &'a Source,
    pub mode: Mode,
    pub orientation: Orientation,
    /// The pixels that are needed. The others are left as they are.
    pub window: Option<Window>,
    /// The address of the dense, upright picture. It is a multiple of 4.
    pub pixels: u64,
}

/// Until `place` is called, the spans count from the start of their region.
pub(super) struct Batch<'a> {
    input: &'a mut [u8],
    used: usize,
    work: usize,
    pictures: Vec<Picture>,
    /// For the lanes, the levels, the planes and the pixels.
    tasks: [Vec<Task>; 4],
    launches: Vec<(Kernel, Launch)>,
}

impl<'a> Batch<'a> {
    /// `input` is aligned, and has the `input_bytes` of every source. The kernels report each picture's
    /// fault in a word from `verdicts` on; a file whose restart markers are wrong gets none.
    pub fn new(requests: &[Request], input: &'a mut [u8], verdicts: u64) -> Self {
        let (pictures, tasks, launches) = Default::default();
        let mut batch = Self { input, used: 0, work: 0, pictures, tasks, launches };
        for (index, request) in requests.iter().enumerate() {
            let mut picture = geometry(request);
            picture.verdict = verdicts + 4 * index as u64;
            if batch.add_data(&mut picture, request.source).is_ok() {
                batch.add_tasks(&picture);
                batch.pictures.push(picture);
            }
        }
        batch
    }

    /// At least the size of the kernels' buffer.
    pub fn bytes(&self) -> u64 {
        let tasks = self.tasks.iter().map(|tasks| size_of_val(&tasks[..]) + ALIGNMENT);
        (self.used
            + size_of_val(&self.pictures[..])
            + tasks.sum::<usize>()
            + 3 * ALIGNMENT
            + self.work) as u64
    }

    /// Finishes the input for a buffer at `base`. Gives what to copy there, and then what to launch.
    pub fn place(&mut self, base: u64) -> (&[u8], &[(Kernel, Launch)]) {
        let work = (base + self.bytes() - self.work as u64) / ALIGNMENT as u64 * ALIGNMENT as u64;
        let mut pictures = std::mem::take(&mut self.pictures);
        for it in &mut pictures {
            for span in [&mut it.words, &mut it.intervals, &mut it.tables] {
                span.start += base;
            }
            for span in
                [&mut it.exits, &mut it.entries, &mut it.tails, &mut it.starts, &mut it.levels]
            {
                span.start += work;
            }
            for component in &mut it.components {
                component.coefficients.start += base;
                component.plane.start += work;
            }
        }
        let placed = |span: Span| Span { start: base + span.start, ..span };
        let pictures = placed(self.push(&pictures));
        let [lanes, levels, planes, tiles] =
            std::mem::take(&mut self.tasks).map(|tasks| placed(self.push(&tasks)));
        let synchronising = (0..2).map(|mends| (Kernel::Synchronise, lanes, mends));
        let rest = [
            (Kernel::Locate, lanes, 0),
            (Kernel::AddLevels, levels, 0),
            (Kernel::MakePlanes, planes, 0),
            (Kernel::MakePixels, tiles, 0),
        ];
        let all = synchronising.chain(rest).filter(|(_, tasks, _)| tasks.len > 0);
        self.launches =
            all.map(|(it, tasks, mends)| (it, Launch { pictures, tasks, mends })).collect();
        (&self.input[..self.used], &self.launches)
    }

    fn take<T: Pod>(&mut self, len: usize) -> (Span, &mut [T]) {
        let start = self.used.next_multiple_of(ALIGNMENT);
        self.used = start + len * size_of::<T>();
        let items = bytemuck::cast_slice_mut(&mut self.input[start..self.used]);
        (Span { start: start as u64, len: len as u64 }, items)
    }

    fn push<T: Pod>(&mut self, items: &[T]) -> Span {
        let (span, room) = self.take(items.len());
        room.copy_from_slice(items);
        span
    }

    fn work<T>(&mut self, len: u64) -> Span {
        let start = self.work.next_multiple_of(ALIGNMENT);
        self.work = start + len as usize * size_of::<T>();
        Span { start: start as u64, len }
    }

    fn add_data(&mut self, picture: &mut Picture, source: &Source) -> Result<(), Fault> {
        if let Codes::Unread(scan) = &source.codes {
            self.add_stream(picture, source, scan)?;
            self.add_tables(picture, scan);
        }
        for (index, it) in picture.components[..picture.count as usize].iter_mut().enumerate() {
            let blocks = (it.blocks[0] * it.blocks[1]) as usize;
            it.plane = self.work::<[u8; 8]>(8 * blocks as u64);
            match &source.codes {
                Codes::Unread(scan) => it.steps = scan.steps[index],
                Codes::Read(coefficients) => {
                    let (span, room) = self.take::<u32>(32 * blocks);
                    let rows =
                        room.chunks_exact_mut(32 * it.blocks[0] as usize).zip(it.corner[1]..);
                    for (row, y) in rows {
                        coefficients.copy(index, [it.corner[0], y], bytemuck::cast_slice_mut(row));
                    }
                    (it.coefficients, it.steps) = (span, coefficients.steps(index));
                }
            }
        }
        Ok(())
    }

    fn add_stream(
        &mut self,
        picture: &mut Picture,
        source: &Source,
        scan: &LoneScan,
    ) -> Result<(), Fault> {
        let (span, room) = self.take::<u8>(stream_bytes(&source.file, scan));
        let (bytes, mut at, mut end, mut regular) = (source.file.bytes(), scan.start, 0, true);
        let mut intervals = Vec::with_capacity(scan.intervals());
        for index in 0..scan.intervals() {
            let first = end;
            let fill = unstuff(bytes, &mut at, &mut regular, |run| {
                room[end..end + run.len()].copy_from_slice(run);
                end += run.len();
            });
            intervals
                .push(Interval { first_lane: (first / LANE_BYTES) as u32, end: 8 * end as u32 });
            // The lanes end in zeros, so that an earlier batch's data has no effect on this one.
            let padded = end.max(first + 1).next_multiple_of(LANE_BYTES);
            room[std::mem::replace(&mut end, padded)..padded + 4].fill(0);
            let is_restart = fill == 0 && bytes.get(at + 1) == Some(&(0xd0 + (index % 8) as u8));
            if !regular || index + 1 < scan.intervals() && !is_restart {
                return Err(Fault::Damaged);
            }
            at += 2;
        }
        self.used = span.start as usize + end + 4;
        picture.words = Span { len: end as u64 / 4 + 1, ..span };
        picture.intervals = self.push(&intervals);
        picture.lanes = (end / LANE_BYTES) as u32;
        picture.interval_units = scan.interval as u32;
        let (groups, blocks) = (picture.lanes.div_ceil(LANES), picture.units * picture.unit_blocks);
        picture.exits = self.work::<u32>(picture.lanes.into());
        [picture.entries, picture.tails] = [(); 2].map(|()| self.work::<u32>(groups.into()));
        picture.starts = self.work::<u32>(blocks.into());
        picture.levels = self.work::<i16>(blocks.into());
        Ok(())
    }

    fn add_tables(&mut self, picture: &mut Picture, scan: &LoneScan) {
        let (span, room) = self.take::<Table>(scan.codes.len());
        room.iter_mut()
            .zip(&scan.codes)
            .for_each(|(table, (is_dc, codes))| table.fill(codes, *is_dc));
        let slots = &scan.tables;
        let repeats =
            |&period: &usize| slots.iter().eq(slots[..period].iter().cycle().take(slots.len()));
        let period = (1..slots.len()).filter(|&it| slots.len().is_multiple_of(it)).find(repeats);
        (picture.tables, picture.period) = (span, period.unwrap_or(slots.len()) as u32);
        picture.slots[..slots.len()].copy_from_slice(slots);
        for it in &mut picture.components[..picture.count as usize] {
            it.table = slots[it.first_slot as usize][1].into();
        }
    }

    fn add_tasks(&mut self, it: &Picture) {
        let picture = self.pictures.len() as u16;
        let mut add = |kind: usize, component, count: u32| {
            self.tasks[kind].extend((0..count).map(|index| Task { picture, component, index }));
        };
        add(0, 0, it.lanes.div_ceil(LANES));
        for (number, component) in (0..).zip(&it.components[..it.count as usize]) {
            add(1, number, it.lanes.min(1));
            add(2, number, (component.blocks[0] * component.blocks[1]).div_ceil(BLOCKS));
        }
        let tiles = [0, 1].map(|axis| (it.window[axis + 2] - it.window[axis]).div_ceil(TILE[axis]));
        add(3, 0, tiles[0] * tiles[1]);
    }
}

/// The fields that follow from the header and the request. Pairs are across, and then down.
fn geometry(&Request { source, mode, orientation, window, pixels }: &Request) -> Picture {
    let (header, mut it) = (&source.file.header, Picture::zeroed());
    let size = [header.width, header.height].map(|side| side as u32);
    let [left, top, right, bottom] =
        window.map_or([0, 0, size[0], size[1]], |window| orientation.stored(window, size));
    let most = header.most_sampling();
    (it.size, it.window) = (size, [left / 8 * 8, top, right, bottom]);
    (it.count, it.colour, it.mode) =
        (header.sampling.len() as u32, header.colour as u32, mode as u32);
    (it.transposed, it.flips) =
        (orientation.transposes().into(), orientation.flips().map(u32::from));
    it.pixels = Span { start: pixels, len: header.width * header.height * mode.channels() };
    it.units_across = size[0].div_ceil(8 * most[0]);
    it.units = it.units_across * size[1].div_ceil(8 * most[1]);
    for (component, &(across, down)) in it.components.iter_mut().zip(&header.sampling) {
        let sampling = [across, down].map(u32::from);
        let stretch = [0, 1].map(|axis| most[axis] / sampling[axis]);
        let size = [0, 1].map(|axis| size[axis].div_ceil(stretch[axis]));
        // libjpeg mixes only for these factors, and not across one or two samples.
        let blends = u32::from(stretch == [1, 2] || matches!(stretch, [2, 1 | 2]) && size[0] > 2);
        let ends = [right.next_multiple_of(8), bottom];
        let [corner, last] = [
            [0, 1].map(|axis| (it.window[axis] / stretch[axis]).saturating_sub(blends) / 8),
            [0, 1].map(|axis| ((ends[axis] - 1) / stretch[axis] + blends).min(size[axis] - 1) / 8),
        ];
        (component.corner, component.blocks) =
            (corner, [0, 1].map(|axis| last[axis] + 1 - corner[axis]));
        (component.size, component.sampling, component.stretch) = (size, sampling, stretch);
        (component.blends, component.first_slot) = (blends, it.unit_blocks);
        it.unit_blocks += sampling[0] * sampling[1];
    }
    it
}

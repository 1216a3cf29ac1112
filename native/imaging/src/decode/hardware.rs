//! The back end that uses a GPU's JPEG engines, through nvJPEG. A *round* is one picture for each engine.
//!
//! The engines do not wait for a stream, so they write only to new buffers, whose earlier work has ended.
//! nvJPEG sets an engine up anew at each change of subsampling, so each batch and each decoder keeps to one.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gpu_mat_core::{Device, Mat, Reason, Result};
use parking_lot::Mutex;

use super::backend::Backend;
use super::balance::Engines;
use super::job::{HandedOn, Job};
use crate::jpeg::{Form, Subsampling};
use crate::nvidia::nvjpeg::{self, Decoder, Planes};

/// The most pixels in a batch. It bounds the buffers that nvJPEG keeps for its largest batch.
const BATCH_PIXELS: u64 = 128 << 20;
/// The pixels per engine at which a batch is full. With fewer, a batch's fixed cost shows. With more,
/// the engines stand idle for longer while the first batch is prepared.
const ENGINE_PIXELS: u64 = 600_000;
/// How many of the oldest jobs a batch is chosen from.
const WINDOW: usize = 256;

#[derive(Default)]
struct Gpu {
    /// The number of engines. 0 until a decoder has been made.
    engines: AtomicUsize,
    loads: Engines,
    /// Each decoder keeps to one subsampling, because nvJPEG sets an engine up anew at each change.
    /// That takes as long as 14 small pictures, and all other decoders wait for it.
    idle: Mutex<BTreeMap<Option<Subsampling>, Vec<Decoder>>>,
}

fn gpu(device: Device) -> &'static Gpu {
    static ALL: Mutex<BTreeMap<Device, &Gpu>> = Mutex::new(BTreeMap::new());
    ALL.lock().entry(device).or_insert_with(|| Box::leak(Box::default()))
}

/// The runners that these jobs call for, and the most that a queue has. One prepares a batch while
/// the other's is decoded. A third helps only with the uneven batches of many callers.
pub fn runners(device: Device, jobs: usize) -> (usize, usize) {
    (jobs.div_ceil(gpu(device).engines.load(Relaxed).max(1)).min(2), 3)
}

/// Takes the oldest job, and those of its mode and subsampling that are nearest to it in size, since a
/// round lasts as long as its largest picture. A batch ends on a whole round, so that no engine is idle.
pub fn take(jobs: &mut VecDeque<Job>) -> Vec<Job> {
    let (oldest, engines) = (&jobs[0], gpu(jobs[0].device).engines.load(Relaxed));
    let is_full = |count: usize, pixels| {
        pixels >= BATCH_PIXELS
            || pixels > engines as u64 * ENGINE_PIXELS && count.is_multiple_of(engines.max(1))
    };
    let kind = |job: &Job| (job.call.how.mode, job.file().header.subsampling());
    let alike = jobs.iter().take(WINDOW).enumerate().filter(|(_, job)| kind(job) == kind(oldest));
    let mut alike: Vec<_> = alike.map(|(index, job)| (index, job.file().pixels())).collect();
    let size = oldest.file().pixels();
    alike.sort_by_key(|&(_, pixels)| pixels.max(size) / pixels.min(size));
    let (mut count, mut pixels) = (0, 0);
    while count < alike.len() && !is_full(count, pixels) {
        (count, pixels) = (count + 1, pixels + alike[count].1);
    }
    alike.truncate(count);
    alike.sort_by_key(|&(index, _)| Reverse(index));
    alike.into_iter().filter_map(|(index, _)| jobs.remove(index)).collect()
}

/// Only a caller who names this back end gets it, so no job is handed on.
pub fn run(jobs: Vec<Job>) -> HandedOn {
    let (device, subsampling) = (jobs[0].device, jobs[0].file().header.subsampling());
    let gpu = gpu(device);
    let idle = gpu.idle.lock().get_mut(&subsampling).and_then(Vec::pop);
    let mut decoder = match idle.map_or_else(|| Decoder::new(device), Ok) {
        Ok(decoder) => decoder,
        Err(refusal) => {
            return jobs
                .into_iter()
                .filter_map(|job| job.refuse(refusal.clone(), Backend::Cpu))
                .collect();
        }
    };
    gpu.engines.store(decoder.engines(), Relaxed);
    let begin =
        |job: Job| match decoder.admit(job.bytes(), job.size).and_then(|()| job.target(job.size)) {
            Ok(target) => Some((job, target)),
            Err(error) => {
                job.fail(error);
                None
            }
        };
    let mut jobs: Vec<_> = jobs.into_iter().filter_map(begin).collect();
    let booking =
        gpu.loads.book(decoder.engines(), &mut jobs, |(job, _)| job.file().header.samples());
    let outcomes: Vec<_> = match decode(&mut decoder, &jobs) {
        // One bad file fails a whole batch.
        Err(error) if jobs.len() > 1 && !nvjpeg::spoils_instance(&error) => {
            jobs.chunks(1).map(|job| decode(&mut decoder, job)).collect()
        }
        outcome => vec![outcome; jobs.len()],
    };
    drop(booking);
    if !outcomes.iter().any(|outcome| outcome.as_ref().is_err_and(nvjpeg::spoils_instance)) {
        gpu.idle.lock().entry(subsampling).or_default().push(decoder);
    }
    for ((job, target), outcome) in jobs.into_iter().zip(outcomes) {
        match outcome.and_then(|()| trust(&job)) {
            Ok(()) => job.finish(target, Backend::Hardware),
            Err(refusal) => {
                drop(target);
                job.fail(refusal);
            }
        }
    }
    HandedOn::new()
}

/// The engines report no damage, so this fails unless they are sure to have written every block.
fn trust(job: &Job) -> Result<()> {
    match job.file().verdict()? {
        Form::Baseline => Ok(()),
        _ => Err(Reason::Unavailable
            .because("the engines are not used for JPEGs that depart from the baseline rules")),
    }
}

fn decode(decoder: &mut Decoder, jobs: &[(Job, Mat)]) -> Result<()> {
    let Some((first, _)) = jobs.first() else { return Ok(()) };
    let jpegs: Vec<_> = jobs.iter().map(|(job, _)| job.bytes()).collect();
    let mut targets = jobs.iter().map(|(_, it)| Planes::of(it)).collect::<Result<Vec<_>>>()?;
    let verify = || jobs.iter().for_each(|(job, _)| job.file().verify_if_untouched());
    // SAFETY: each JPEG was admitted at the size of its target, which is new, is ours alone, and
    // has this mode's channels.
    unsafe { decoder.decode(&jpegs, &mut targets, first.call.how.mode, verify) }
}

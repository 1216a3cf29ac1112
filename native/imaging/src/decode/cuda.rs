//! The two back ends that use our own kernels. `Cuda` gives them a file as it is. `Hybrid` first has
//! libjpeg read the file's codes, and then joins the same batches.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use gpu_mat_core::{Device, Error, Mat, Reason, Result};
use parking_lot::Mutex;

use super::backend::Backend;
use super::job::{HandedOn, Job};
use crate::jpeg::file::verify_soon;
use crate::jpeg::kernels::{Decoder, Fault, Request, Source};
use crate::orientation::Orientation;
use gpu_mat_core::cores;

/// About what a file adds to its own length in a batch's input.
const TABLES_BYTES: usize = 20 << 10;
/// A file's weight is at least its pixels over this, which bounds a batch's working memory.
const PIXELS_PER_BYTE: u64 = 16;

/// The least weight that is worth a runner of its own.
const LEAST_WEIGHT: usize = 768 << 10;

static IDLE: Mutex<BTreeMap<Device, Vec<Decoder>>> = Mutex::new(BTreeMap::new());

/// About the bytes that a job adds to a batch's input.
pub fn weight(job: &Job) -> usize {
    let coded = job.bytes().len().max((job.size[0] * job.size[1] / PIXELS_PER_BYTE) as usize);
    job.read.as_ref().map_or(coded + TABLES_BYTES, Source::input_bytes)
}

fn most_runners() -> usize {
    cores().div_ceil(2).clamp(2, 8)
}

/// The weight of a batch, when this much is to be shared among the runners. A runner copies its
/// batch's data by itself, so small batches start sooner, while large ones need fewer launches.
fn batch_weight(queued: usize) -> usize {
    (queued / most_runners()).clamp(LEAST_WEIGHT, Decoder::INPUT_BYTES * 7 / 8)
}

/// The runners that this weight calls for, and the most that a queue has.
pub fn runners(queued: usize) -> (usize, usize) {
    (queued.div_ceil(batch_weight(queued)), most_runners())
}

/// Takes the oldest jobs.
pub fn take(jobs: &mut VecDeque<Job>, queued: usize) -> Vec<Job> {
    let (wanted, mut sum) = (batch_weight(queued), 0);
    let fits = |job: &&Job| {
        let before = sum;
        sum += weight(job);
        before < wanted && sum <= Decoder::INPUT_BYTES * 15 / 16
    };
    let count = jobs.iter().take(Decoder::MOST_PICTURES).take_while(fits).count();
    jobs.drain(..count.max(1)).collect()
}

/// The first half of `Hybrid`. libjpeg makes up what a file lacks, so another thread verifies it
/// meanwhile. A file that is likely to be damaged is verified first.
pub fn read_codes(mut job: Job) -> Option<(Backend, Job)> {
    let file = job.file().clone();
    let is_suspect = job.refusal.is_some() || file.is_short();
    if !is_suspect {
        verify_soon([&file].into_iter()).start();
    }
    let read = (!is_suspect || file.verdict().is_ok()).then(|| Source::read(job.call.node, &file));
    match (file.verdict(), read) {
        (Ok(_), Some(Ok(read))) => {
            job.read = Some(read);
            Some((Backend::Cuda, job))
        }
        (Ok(_), Some(Err(refusal))) => job.refuse(refusal, Backend::Cpu),
        (damage, _) => {
            job.fail(damage.expect_err("a sound file has been read"));
            None
        }
    }
}

pub fn run(jobs: Vec<Job>) -> HandedOn {
    let (mut rest, mut ready) = (HandedOn::new(), Vec::new());
    for mut job in jobs {
        let backend = if job.read.is_some() { Backend::Hybrid } else { Backend::Cuda };
        match job.read.take().map_or_else(|| Source::coded(job.file()), Ok) {
            Ok(source) => ready.push((job, source, backend)),
            Err(refusal) => rest.extend(job.refuse(refusal, Backend::Hybrid)),
        }
    }
    let targets = allocate(&ready.iter().map(|it| &it.0).collect::<Vec<_>>());
    let mut batch = Vec::new();
    for ((job, source, backend), target) in ready.into_iter().zip(targets) {
        match target {
            Ok(target) => batch.push((job, source, backend, target)),
            Err(error) => job.fail(error),
        }
    }
    let outcomes = decode(&batch);
    for (index, (mut job, source, backend, target)) in batch.into_iter().enumerate() {
        drop(source);
        let (refusal, next) = match outcomes.as_ref().map(|all| all[index]) {
            Ok(Ok(())) => {
                job.orientation = Orientation::UPRIGHT;
                job.finish(target, backend);
                continue;
            }
            Ok(Err(Fault::Overflow)) => (unavailable("its coefficients overflow"), Backend::Cpu),
            Ok(Err(_)) => (unavailable("the GPU cannot follow its codes"), Backend::Hybrid),
            Err(error) => (error.clone(), Backend::Cpu),
        };
        drop(target);
        rest.extend(job.refuse(refusal, next));
    }
    rest
}

/// A buffer for each upright picture. The windows that one call asks for share a buffer, since they
/// are all released together.
fn allocate(jobs: &[&Job]) -> Vec<Result<Mat>> {
    let together = |a: &&Job, b: &&Job| {
        Arc::ptr_eq(&a.call, &b.call)
            && [a, b].iter().all(|it| it.window.is_some() && !it.file().is_short())
    };
    let upright = |job: &&Job| job.orientation.arrange(job.size);
    let allocate = |jobs: &[&Job]| {
        let sizes: Vec<_> = jobs.iter().map(upright).collect();
        match (jobs.len() > 1).then(|| jobs[0].call.allocate_together(&sizes, jobs[0].device)) {
            Some(Ok(mats)) => mats.into_iter().map(Ok).collect(),
            _ => jobs.iter().zip(sizes).map(|(job, size)| job.target(size)).collect::<Vec<_>>(),
        }
    };
    jobs.chunk_by(together).flat_map(allocate).collect()
}

fn decode(batch: &[(Job, Source, Backend, Mat)]) -> Result<Vec<Result<(), Fault>>> {
    let Some((first, ..)) = batch.first() else { return Ok(Vec::new()) };
    let requests = batch.iter().map(|(job, source, _, target)| {
        let Job { orientation, window, .. } = *job;
        Ok(Request {
            source,
            mode: job.call.how.mode,
            orientation,
            window,
            pixels: target.address()?,
        })
    });
    let requests = requests.collect::<Result<Vec<_>>>()?;
    let idle = IDLE.lock().entry(first.device).or_default().pop();
    let mut decoder = idle.map_or_else(|| Decoder::new(first.device), Ok)?;
    // SAFETY: each target is new, is ours alone, and has its picture's size and this mode's channels.
    let outcomes = unsafe { decoder.decode(first.call.node, &requests) };
    IDLE.lock().entry(first.device).or_default().push(decoder);
    outcomes
}

fn unavailable(why: &'static str) -> Error {
    Reason::Unavailable.because(why)
}

//! Decides which back end decodes each job, on which thread, and in which batch.
//!
//! Each back end of each device has a queue. A *runner* is a thread that takes batches from a queue
//! until it is empty, and a queue has only a few runners at a time. A *round* is one picture for
//! each of the GPU's JPEG engines.
//!
//! Nothing waits for a batch to fill. If its queue may have another runner, a job runs at once on
//! its caller's thread. Jobs that arrive while every runner is busy go together in the next batch.
//! A job that one back end refuses moves to the queue of the next.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use gpu_mat_core::{Device, Error, Mat, Reason, Result, WORKERS};
use parking_lot::Mutex;

use super::backend::Backend;
use super::balance::Engines;
use super::cpu;
use super::job::Job;
use crate::cores::cores;
use crate::jpeg::file::verify_soon;
use crate::jpeg::{Form, Subsampling};
use crate::nvidia::nvjpeg::{self, Decoder, Planes};

/// The most pixels in a batch. It bounds the buffers that nvJPEG keeps for its largest batch.
const BATCH_PIXELS: u64 = 128 << 20;
/// The pixels per engine at which a batch is full. With fewer, a batch's fixed cost shows. With more,
/// the engines stand idle for longer while the first batch is prepared.
const ENGINE_PIXELS: u64 = 600_000;
/// How many of the oldest jobs a batch is chosen from.
const WINDOW: usize = 256;
/// How long a back end that seems unsupported is passed over. Not for good, since a shortage of memory
/// can look the same.
const ABSENCE: Duration = Duration::from_secs(10);

const TOO_OLD: &str =
    "this nvJPEG gives other colours than libjpeg for subsampled JPEGs: use 12.4 or later";

struct Queue {
    device: Device,
    backend: Backend,
    loads: Engines,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    /// How many runners there are.
    running: usize,
    /// The GPU's JPEG engines. 0 until a decoder has been made, and for the other back ends.
    engines: usize,
    /// Each of the engines' decoders keeps to one subsampling, because nvJPEG sets an engine up anew
    /// at each change. That takes as long as 14 small pictures, and all other decoders wait for it.
    idle: BTreeMap<Option<Subsampling>, Vec<Decoder>>,
    /// Why and when this back end was found unsupported. Other failures to make a decoder are not kept.
    absent: Option<(Error, Instant)>,
}

impl State {
    fn absence(&self) -> Option<&Error> {
        self.absent.as_ref().filter(|(_, since)| since.elapsed() < ABSENCE).map(|(why, _)| why)
    }

    fn round(&self) -> usize {
        self.engines.max(1)
    }

    /// Whether these jobs make a full batch. It ends on a whole round, so that no engine is idle.
    fn is_batch(&self, jobs: usize, pixels: u64) -> bool {
        let enough = pixels > self.engines as u64 * ENGINE_PIXELS;
        pixels >= BATCH_PIXELS || enough && jobs.is_multiple_of(self.round())
    }
}

/// The most runners that one call starts, and the most that a queue has.
fn most_runners(backend: Backend) -> (usize, usize) {
    match backend {
        // One prepares a batch while the other's is decoded. A third helps only with the uneven
        // batches of many callers, and more get in each other's way.
        Backend::Hardware => (2, 3),
        Backend::Hybrid => (8, cores().div_ceil(2).min(8)),
        Backend::Cpu => (16, cores().min(16)),
    }
}

/// Gives each job to the first back end that may take it, and makes this thread one of the runners.
pub fn start(jobs: Vec<Job>) {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for mut job in jobs {
        let device = job.device;
        let backend = match (job.call.how.backend, job.suits_nvjpeg()) {
            (Some(Backend::Cpu), _) => Backend::Cpu,
            (Some(backend), Ok(())) => backend,
            (Some(_), Err(refusal)) => {
                job.fail(refusal);
                continue;
            }
            (None, Err(refusal)) => {
                job.refusal = Some(refusal);
                Backend::Cpu
            }
            (None, Ok(())) if Queue::of(device, Backend::Hardware).is_absent() => Backend::Hybrid,
            (None, Ok(())) => Backend::Hardware,
        };
        groups.entry((backend, device)).or_default().push(job);
    }
    // The longest first, so that none of them is left to run alone at the end.
    for jobs in groups.values_mut() {
        jobs.sort_by_key(|job| Reverse(job.bytes().len()));
    }
    let on_gpu = groups.iter().filter(|((backend, _), _)| *backend != Backend::Cpu);
    let mut files: Vec<_> =
        on_gpu.flat_map(|(_, jobs)| jobs).map(|job| job.file().clone()).collect();
    files.sort_by_key(|file| Reverse(file.bytes().len()));
    let wanted: Vec<_> = groups
        .into_iter()
        .flat_map(|((backend, device), jobs)| Queue::of(device, backend).enqueue(jobs))
        .collect();
    let own = wanted.first().copied();
    // The engines' runner verifies a lone picture while it waits for them.
    if files.len() == 1 && own.is_some_and(|queue| queue.backend == Backend::Hardware) {
        files.clear();
    }
    wanted.into_iter().skip(1).for_each(|queue| WORKERS.run(|| queue.serve()));
    let verifiers = verify_soon(files.iter());
    drop(files);
    match own {
        Some(queue) => {
            verifiers.start();
            queue.serve();
        }
        None => verifiers.join(),
    }
}

impl Queue {
    fn of(device: Device, backend: Backend) -> &'static Self {
        static ALL: Mutex<BTreeMap<(Device, Backend), &Queue>> = Mutex::new(BTreeMap::new());
        ALL.lock().entry((device, backend)).or_insert_with(|| {
            let (loads, state) = Default::default();
            Box::leak(Box::new(Self { device, backend, loads, state }))
        })
    }

    fn is_absent(&self) -> bool {
        self.state.lock().absence().is_some()
    }

    /// Adds jobs, and yields this queue once for each runner that should start. The caller must see
    /// that `serve` is called on each, because they are already counted as running.
    fn enqueue(&'static self, jobs: Vec<Job>) -> impl Iterator<Item = &'static Self> {
        let mut state = self.state.lock();
        state.jobs.extend(jobs);
        let (at_once, in_all) = most_runners(self.backend);
        let rounds = state.jobs.len().div_ceil(state.round());
        let wanted = rounds.min(at_once).min(in_all.saturating_sub(state.running));
        state.running += wanted;
        std::iter::repeat_n(self, wanted)
    }

    fn serve(&'static self) {
        while let Some(mut jobs) = self.take() {
            jobs.retain(|job| !job.call.is_abandoned());
            if jobs.is_empty() {
                continue;
            }
            // A panic answers its own jobs by dropping them, and must not end this runner.
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| match self.backend {
                Backend::Cpu => jobs.into_iter().for_each(cpu::run),
                _ => self.on_gpu(jobs),
            }));
        }
    }

    /// Takes a batch: the oldest job, and those of its mode and subsampling that are nearest to it in
    /// size, since a round lasts as long as its largest picture. If the queue is empty, counts this
    /// runner out and returns `None`.
    fn take(&self) -> Option<Vec<Job>> {
        let mut state = self.state.lock();
        let Some(oldest) = state.jobs.front() else {
            state.running -= 1;
            return None;
        };
        if state.engines == 0 {
            return state.jobs.pop_front().map(|job| vec![job]);
        }
        let kind = |job: &Job| (job.call.how.mode, job.file().header.subsampling());
        let window = state.jobs.iter().take(WINDOW);
        let alike = window.enumerate().filter(|(_, job)| kind(job) == kind(oldest));
        let mut alike: Vec<_> = alike.map(|(index, job)| (index, job.file().pixels())).collect();
        let size = oldest.file().pixels();
        alike.sort_by_key(|&(_, pixels)| pixels.max(size) / pixels.min(size));
        let (mut count, mut pixels) = (0, 0);
        while count < alike.len() && !state.is_batch(count, pixels) {
            (count, pixels) = (count + 1, pixels + alike[count].1);
        }
        alike.truncate(count);
        alike.sort_by_key(|&(index, _)| Reverse(index));
        alike.into_iter().map(|(index, _)| state.jobs.remove(index)).collect()
    }

    fn on_gpu(&self, jobs: Vec<Job>) {
        let subsampling =
            jobs[0].file().header.subsampling().filter(|_| self.backend == Backend::Hardware);
        let named = jobs.iter().any(|job| job.call.how.backend.is_some());
        let mut decoder = match self.decoder(subsampling, named) {
            Ok(decoder) => decoder,
            Err(refusal) => {
                return jobs.into_iter().for_each(|job| self.pass_on(job, refusal.clone()));
            }
        };
        let begin = |job: Job| {
            let header = &job.file().header;
            let admitted = match decoder.interpolates() || !job.needs_interpolation() {
                true => decoder.admit(job.bytes(), [header.height, header.width]),
                false => Err(Reason::Unavailable.because(TOO_OLD)),
            };
            if let Err(refusal) = admitted {
                self.pass_on(job, refusal);
                return None;
            }
            with_target(job)
        };
        let mut jobs: Vec<_> = jobs.into_iter().filter_map(begin).collect();
        let booking = self
            .loads
            .book(decoder.engines().max(1), &mut jobs, |(job, _)| job.file().header.samples());
        let outcomes: Vec<_> = match decode(&mut decoder, &jobs) {
            // One bad file fails a whole batch.
            Err(error) if jobs.len() > 1 && !nvjpeg::spoils_instance(&error) => {
                jobs.chunks(1).map(|job| decode(&mut decoder, job)).collect()
            }
            outcome => vec![outcome; jobs.len()],
        };
        drop(booking);
        if !outcomes.iter().any(|outcome| outcome.as_ref().is_err_and(nvjpeg::spoils_instance)) {
            self.state.lock().idle.entry(subsampling).or_default().push(decoder);
        }
        for ((job, target), outcome) in jobs.into_iter().zip(outcomes) {
            match outcome.and_then(|()| self.trust(&job)) {
                Ok(()) => job.finish(target, self.backend),
                Err(refusal) => {
                    drop(target);
                    self.pass_on(job, refusal);
                }
            }
        }
    }

    /// Fails unless this back end is sure to have written every block, as libjpeg would.
    fn trust(&self, job: &Job) -> Result<()> {
        match (job.file().verdict()?, self.backend) {
            (Form::Flawed, _) => Err(Reason::Unavailable
                .because("nvJPEG is not used for JPEGs that depart from the standard")),
            (Form::Standard, Backend::Hardware) => Err(Reason::Unavailable
                .because("the engines are not used for JPEGs that depart from the baseline rules")),
            _ => Ok(()),
        }
    }

    /// A back end that was `named` is tried even if it seemed unsupported.
    fn decoder(&self, subsampling: Option<Subsampling>, named: bool) -> Result<Decoder> {
        let mut state = self.state.lock();
        if let Some(idle) = state.idle.get_mut(&subsampling).and_then(Vec::pop) {
            return Ok(idle);
        }
        if let Some(why) = state.absence().filter(|_| !named) {
            return Err(why.clone());
        }
        drop(state);
        let new =
            if self.backend == Backend::Hardware { Decoder::hardware } else { Decoder::hybrid };
        let made = new(self.device);
        let mut state = self.state.lock();
        match &made {
            Ok(decoder) => (state.engines, state.absent) = (decoder.engines(), None),
            Err(error) if state.engines == 0 && nvjpeg::is_unsupported(error) => {
                state.absent = Some((error.clone(), Instant::now()));
            }
            Err(_) => {}
        }
        made
    }

    fn pass_on(&self, mut job: Job, refusal: Error) {
        if job.call.how.backend.is_some() || refusal.reason == Reason::InvalidImage {
            return job.fail(refusal);
        }
        job.refusal = Some(refusal);
        let next = if self.backend == Backend::Hardware { Backend::Hybrid } else { Backend::Cpu };
        Self::of(self.device, next)
            .enqueue(vec![job])
            .for_each(|queue| WORKERS.run(|| queue.serve()));
    }
}

/// The job with its buffer, or `None` if it has failed for lack of one.
fn with_target(job: Job) -> Option<(Job, Mat)> {
    match job.target(job.size) {
        Ok(target) => Some((job, target)),
        Err(error) => {
            job.fail(error);
            None
        }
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

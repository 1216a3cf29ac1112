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
use super::cpu;
use super::file::verify_meanwhile;
use super::job::Job;
use super::verify::Form;
use crate::cores::cores;
use crate::nvidia::nvjpeg::{self, Decoder, Planes};

/// The most pixels in a batch. It bounds the buffers that nvJPEG keeps for its largest batch.
const BATCH_PIXELS: u64 = 128 << 20;
/// The pixels per engine at which a batch is full. With fewer, a batch's fixed cost shows. With more,
/// the engines stand idle for longer while the first batch is prepared.
const ENGINE_PIXELS: u64 = 600_000;
/// The hybrid back end takes up to 5 times as long for a picture as an engine does. Beside fewer
/// rounds than this it would be the last to finish.
const ROUNDS_BESIDE_HYBRID: usize = 6;
/// How long a back end that seems unsupported is passed over. Not for good, since a shortage of memory
/// can look the same.
const ABSENCE: Duration = Duration::from_secs(10);

struct Queue {
    device: Device,
    backend: Backend,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    /// How many runners there are.
    running: usize,
    /// The GPU's JPEG engines. 0 until a decoder has been made, and for the other back ends.
    engines: usize,
    idle: Vec<Decoder>,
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

fn most_runners(backend: Backend) -> usize {
    match backend {
        // One prepares a batch while the other's is decoded. More get in each other's way.
        Backend::Hardware => 2,
        Backend::Hybrid => cores().div_ceil(2).min(8),
        Backend::Cpu => cores().min(16),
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
    if let Some((&(Backend::Hardware, device), jobs)) = groups.iter_mut().next() {
        let spare = spare_for_hybrid(device, jobs);
        groups.entry((Backend::Hybrid, device)).or_default().extend(spare);
    }
    let mut wanted = groups
        .into_iter()
        .flat_map(|((backend, device), jobs)| Queue::of(device, backend).enqueue(jobs));
    let own = wanted.next();
    wanted.for_each(|queue| WORKERS.run(|| queue.serve()));
    own.into_iter().for_each(Queue::serve);
}

/// Removes some jobs from a long batch for the engines, so that the hybrid back end works beside
/// them. It takes the shortest files, at most one per free runner, and leaves whole rounds.
fn spare_for_hybrid(device: Device, jobs: &mut Vec<Job>) -> Vec<Job> {
    let engines = Queue::of(device, Backend::Hardware).state.lock().engines;
    let least = engines * ROUNDS_BESIDE_HYBRID;
    if engines == 0 || jobs.len() <= least || jobs[0].call.how.backend.is_some() {
        return Vec::new();
    }
    let busy = Queue::of(device, Backend::Hybrid).state.lock().running;
    let kept = jobs.len().saturating_sub(most_runners(Backend::Hybrid) - busy);
    jobs.sort_by_key(|job| Reverse(job.file.bytes().len()));
    jobs.split_off(kept.next_multiple_of(engines).clamp(least, jobs.len()))
}

impl Queue {
    fn of(device: Device, backend: Backend) -> &'static Self {
        static ALL: Mutex<BTreeMap<(Device, Backend), &Queue>> = Mutex::new(BTreeMap::new());
        ALL.lock().entry((device, backend)).or_insert_with(|| {
            Box::leak(Box::new(Self { device, backend, state: Mutex::default() }))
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
        let wanted = state
            .jobs
            .len()
            .div_ceil(state.round())
            .min(most_runners(self.backend) - state.running);
        state.running += wanted;
        std::iter::repeat_n(self, wanted)
    }

    fn serve(&'static self) {
        while let Some(mut jobs) = self.take() {
            jobs.retain(|job| !job.call.is_abandoned());
            if jobs.is_empty() {
                continue;
            }
            verify_meanwhile(jobs.iter().map(|job| &job.file));
            // A panic answers its own jobs by dropping them, and must not end this runner.
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| match self.backend {
                Backend::Cpu => jobs.into_iter().for_each(on_cpu),
                _ => self.on_gpu(jobs),
            }));
        }
    }

    /// Takes a batch: the oldest job, and later ones with the same mode. If the queue is empty,
    /// counts this runner out and returns `None`.
    fn take(&self) -> Option<Vec<Job>> {
        let mut state = self.state.lock();
        let Some(mode) = state.jobs.front().map(|job| job.call.how.mode) else {
            state.running -= 1;
            return None;
        };
        let (mut jobs, mut pixels) = (Vec::new(), 0);
        while !state.is_batch(jobs.len(), pixels)
            && let Some(index) = state.jobs.iter().position(|job| job.call.how.mode == mode)
        {
            let job = state.jobs.remove(index)?;
            pixels += job.file.pixels();
            jobs.push(job);
        }
        Some(jobs)
    }

    fn on_gpu(&self, jobs: Vec<Job>) {
        let mut decoder = match self.decoder(jobs.iter().any(|job| job.call.how.backend.is_some()))
        {
            Ok(decoder) => decoder,
            Err(refusal) => {
                return jobs.into_iter().for_each(|job| self.pass_on(job, refusal.clone()));
            }
        };
        let begin = |job: Job| {
            let header = &job.file.header;
            if let Err(refusal) = decoder.admit(job.file.bytes(), [header.height, header.width]) {
                self.pass_on(job, refusal);
                return None;
            }
            with_target(job)
        };
        let jobs: Vec<_> = jobs.into_iter().filter_map(begin).collect();
        let outcomes: Vec<_> = match decode(&mut decoder, &jobs) {
            // One bad file fails a whole batch.
            Err(error) if jobs.len() > 1 && !nvjpeg::spoils_instance(&error) => {
                jobs.chunks(1).map(|job| decode(&mut decoder, job)).collect()
            }
            outcome => vec![outcome; jobs.len()],
        };
        if !outcomes.iter().any(|outcome| outcome.as_ref().is_err_and(nvjpeg::spoils_instance)) {
            self.state.lock().idle.push(decoder);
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

    /// Fails unless this back end is sure to have written every block of the picture.
    fn trust(&self, job: &Job) -> Result<()> {
        match (job.file.verdict()?, self.backend) {
            (Form::Irregular, Backend::Hardware) => Err(Reason::Unavailable
                .because("the engines are not used for JPEGs that depart from the baseline rules")),
            _ => Ok(()),
        }
    }

    /// A back end that was `named` is tried even if it seemed unsupported.
    fn decoder(&self, named: bool) -> Result<Decoder> {
        let mut state = self.state.lock();
        if let Some(idle) = state.idle.pop() {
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
    match job.target() {
        Ok(target) => Some((job, target)),
        Err(error) => {
            job.fail(error);
            None
        }
    }
}

fn decode(decoder: &mut Decoder, jobs: &[(Job, Mat)]) -> Result<()> {
    let Some((first, _)) = jobs.first() else { return Ok(()) };
    let jpegs: Vec<_> = jobs.iter().map(|(job, _)| job.file.bytes()).collect();
    let mut targets = jobs.iter().map(|(_, it)| Planes::of(it)).collect::<Result<Vec<_>>>()?;
    // SAFETY: each JPEG was admitted at the size of its target, which is new, is ours alone, and
    // has this mode's channels.
    unsafe { decoder.decode(&jpegs, &mut targets, first.call.how.mode) }
}

fn on_cpu(job: Job) {
    let Some((job, target)) = with_target(job) else { return };
    let pixels = cpu::decode(job.file.bytes(), &job.file.header, job.call.how.mode);
    match pixels.and_then(|pixels| job.call.node.initialize(&target.reference, 0, &pixels)) {
        Ok(()) => job.finish(target, Backend::Cpu),
        Err(error) => {
            drop(target);
            job.fail(error);
        }
    }
}

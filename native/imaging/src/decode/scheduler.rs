//! Decides which back end decodes each job, on which thread, and in which batch.
//!
//! Each back end of each device has a queue. A *runner* is a thread that takes batches from a queue
//! until it is empty, and a queue has only a few runners at a time.
//!
//! Nothing waits for a batch to fill. If its queue may have another runner, a job runs at once on
//! its caller's thread. Jobs that arrive while every runner is busy go together in the next batch.
//! A back end may hand a job on to another.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use gpu_mat_core::{Device, WORKERS};
use parking_lot::Mutex;

use super::backend::Backend;
use super::job::{HandedOn, Job};
use super::{cpu, cuda, hardware};
use crate::jpeg::file::verify_soon;
use gpu_mat_core::cores;

struct Queue {
    device: Device,
    backend: Backend,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    /// The `cuda::weight` of the jobs, now and when the last ones were added.
    weight: usize,
    latest_weight: usize,
    /// How many runners there are.
    running: usize,
}

/// Gives each job to the first back end that may take it, and makes this thread one of the runners.
pub fn start(mut jobs: Vec<Job>) {
    // The longest first, so that none of them is left to run alone at the end.
    jobs.sort_by_key(|job| Reverse(job.bytes().len()));
    let jobs: Vec<_> = jobs.into_iter().filter_map(Job::with_first_backend).collect();
    // The engines' runner verifies a lone picture while it waits for them.
    let unchecked = jobs.iter().filter(|it| it.0 == Backend::Hardware && jobs.len() > 1);
    verify_soon(unchecked.map(|(_, job)| job.file())).start();
    serve(enqueue(jobs));
}

/// Gives each queue once for each runner that it should get. They are already counted as running.
fn enqueue(jobs: HandedOn) -> Vec<&'static Queue> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (backend, job) in jobs {
        groups.entry((backend, job.device)).or_default().push(job);
    }
    groups
        .into_iter()
        .flat_map(|((backend, device), jobs)| Queue::of(device, backend).add(jobs))
        .collect()
}

/// Serves the first queue on this thread. Each new thread starts half of the others, since waking
/// one takes a while.
fn serve(mut queues: Vec<&'static Queue>) {
    while queues.len() > 1 {
        let half = queues.split_off(queues.len() / 2);
        WORKERS.run(move || serve(half));
    }
    queues.into_iter().for_each(Queue::serve);
}

impl Queue {
    fn of(device: Device, backend: Backend) -> &'static Self {
        static ALL: Mutex<BTreeMap<(Device, Backend), &Queue>> = Mutex::new(BTreeMap::new());
        let new = || &*Box::leak(Box::new(Self { device, backend, state: Mutex::default() }));
        ALL.lock().entry((device, backend)).or_insert_with(new)
    }

    fn add(&'static self, jobs: Vec<Job>) -> impl Iterator<Item = &'static Self> {
        let mut state = self.state.lock();
        state.weight += jobs.iter().map(cuda::weight).sum::<usize>();
        state.latest_weight = state.weight;
        state.jobs.extend(jobs);
        let (wanted, most) = match self.backend {
            Backend::Cuda => cuda::runners(state.weight),
            Backend::Hardware => hardware::runners(self.device, state.jobs.len()),
            Backend::Hybrid | Backend::Cpu => (state.jobs.len(), cores().min(16)),
        };
        let more = wanted.min(state.jobs.len()).min(most.saturating_sub(state.running));
        state.running += more;
        std::iter::repeat_n(self, more)
    }

    fn serve(&'static self) {
        while let Some(mut jobs) = self.take() {
            jobs.retain(|job| !job.call.is_abandoned());
            let run = move || match self.backend {
                _ if jobs.is_empty() => HandedOn::new(),
                Backend::Cuda => cuda::run(jobs),
                Backend::Hybrid => jobs.into_iter().filter_map(cuda::read_codes).collect(),
                Backend::Hardware => hardware::run(jobs),
                Backend::Cpu => jobs.into_iter().filter_map(cpu::run).collect(),
            };
            // A panic answers its own jobs by dropping them, and must not end this runner.
            let rest = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run));
            enqueue(rest.unwrap_or_default()).into_iter().for_each(|it| WORKERS.run(|| it.serve()));
        }
    }

    /// Takes a batch. If the queue is empty, counts this runner out and returns `None`.
    fn take(&self) -> Option<Vec<Job>> {
        let state = &mut *self.state.lock();
        if state.jobs.is_empty() {
            state.running -= 1;
            return None;
        }
        let batch = match self.backend {
            Backend::Cuda => cuda::take(&mut state.jobs, state.latest_weight),
            Backend::Hardware => hardware::take(&mut state.jobs),
            Backend::Hybrid | Backend::Cpu => state.jobs.drain(..1).collect(),
        };
        state.weight -= batch.iter().map(cuda::weight).sum::<usize>();
        Some(batch)
    }
}

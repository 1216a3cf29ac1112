//! The library's own threads. Whatever may block runs here, never on a caller's scheduler.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crate::os::fork::PerProcess;
use crate::os::locks::{Condvar, Mutex, MutexGuard};

/// Runs the calls that may block.
pub static WORKERS: Pool = Pool::new("gpu_mat_worker", 64).lingering(Duration::from_micros(100));
/// Waits for the GPU, with a thread for each busy stream. Workers wait for these threads, so they
/// need a pool of their own.
pub(crate) static WAITERS: Pool =
    Pool::new("gpu_mat_waiter", usize::MAX).lingering(Duration::from_micros(100));
/// Drops the references that a garbage collector let go. Its jobs never block.
pub(crate) static COLLECTOR: Pool = Pool::new("gpu_mat_collect", 1);
/// Frees and unmaps memory, in order. The driver may make that wait for a kernel.
pub(crate) static REAPER: Pool = Pool::new("gpu_mat_reaper", 1);
/// Polls busy channels, and calls their subscribers and borrowers in order. Its jobs never block.
pub(crate) static CHANNELS: Pool =
    Pool::new("gpu_mat_channel", 1).lingering(Duration::from_micros(50));

/// The driver's initialisation and its PTX compiler need a deep stack.
const STACK_BYTES: usize = 8 << 20;
const MAX_QUEUED: usize = 1 << 20;
const IDLE_LIFE: Duration = Duration::from_secs(1);
/// Two processes that take turns on a GPU make their calls about this far apart.
const LONG_LINGER: Duration = Duration::from_micros(500);
const STANDBY: Duration = Duration::from_micros(300);

type Job = Box<dyn FnOnce() + Send>;

/// Threads that start on demand, up to a limit. All but one end when idle.
pub struct Pool {
    name: &'static str,
    limit: usize,
    /// How long one thread stays awake after a job. A caller's next job often comes sooner than a
    /// thread could be woken for it.
    linger: Duration,
    shared: PerProcess<(Mutex<State>, Condvar)>,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    threads: usize,
    /// Those without a job, the one that lingers included.
    idle: usize,
    lingering: bool,
    /// Whether a caller has polled for its result since a thread last began to linger.
    is_polled: bool,
}

impl State {
    fn load(&self) -> usize {
        self.jobs.len() + self.threads - self.idle
    }
}

impl Pool {
    const fn new(name: &'static str, limit: usize) -> Self {
        Self { name, limit, linger: Duration::ZERO, shared: PerProcess::new() }
    }

    const fn lingering(mut self, linger: Duration) -> Self {
        self.linger = linger;
        self
    }

    /// Queues a job.
    pub fn run(&'static self, job: impl FnOnce() + Send + 'static) {
        let (shared, work) = self.shared.get();
        let mut state = shared.lock();
        state.jobs.push_back(Box::new(job));
        let grow = state.jobs.len() > state.idle && state.threads < self.limit;
        state.threads += usize::from(grow);
        let wake = state.jobs.len() > usize::from(state.lingering);
        drop(state);
        if wake {
            work.notify_one();
        }
        if grow && spawn(self.name, || self.serve()).is_err() {
            // The job stays queued for a thread that exists, or for the next attempt.
            shared.lock().threads -= 1;
        }
    }

    /// Refuses a new call if the queue is full. Clean-up is queued regardless, since each such
    /// job stands for something that exists and is bounded already.
    pub fn check_room(&self) -> crate::Result<()> {
        if self.shared.get().0.lock().jobs.len() < MAX_QUEUED {
            return Ok(());
        }
        Err(crate::Reason::Limit.because(format!(
            "{MAX_QUEUED} calls are waiting for GpuMat's threads, which is the limit"
        )))
    }

    /// The jobs that are queued or running, for a caller that polls for its result. Such a caller
    /// has CPU time to spare, so a thread then stays awake longer for its next job. Never blocks.
    pub fn poll_load(&self) -> usize {
        let mut state = self.shared.get().0.lock();
        state.is_polled = true;
        state.load()
    }

    /// The jobs that are queued or running.
    pub(crate) fn load(&self) -> usize {
        self.shared.get().0.lock().load()
    }

    /// On a pool of one thread, waits for the jobs queued so far.
    pub(crate) fn flush(&'static self) {
        let (sender, done) = mpsc::channel::<()>();
        self.run(move || drop(sender));
        let _ = done.recv();
    }

    /// Like `flush`, but also waits for the jobs that those have queued.
    pub(crate) fn flush_twice(&'static self) {
        self.flush();
        self.flush();
    }

    fn serve(&self) {
        let (shared, work) = self.shared.get();
        let mut state = shared.lock();
        loop {
            if let Some(job) = state.jobs.pop_front() {
                MutexGuard::unlocked(&mut state, || survive(job));
                self.linger(&mut state);
                continue;
            }
            state.idle += 1;
            let deadline = (state.threads > 1).then(|| Instant::now() + IDLE_LIFE);
            let timed_out = !work.wait_until(&mut state, deadline);
            state.idle -= 1;
            if timed_out && state.jobs.is_empty() && state.threads > 1 {
                state.threads -= 1;
                return;
            }
        }
    }

    fn linger(&self, state: &mut MutexGuard<'_, State>) {
        if self.linger.is_zero() || std::mem::replace(&mut state.lingering, true) {
            return;
        }
        let is_polled = std::mem::take(&mut state.is_polled);
        let end = Instant::now() + if is_polled { LONG_LINGER } else { self.linger };
        state.idle += 1;
        while state.jobs.is_empty() && Instant::now() < end {
            MutexGuard::unlocked(state, thread::yield_now);
        }
        state.idle -= 1;
        state.lingering = false;
    }
}

/// A worker that is woken before its job is ready, so that the job starts without that delay.
#[derive(Default)]
pub(crate) struct Standby(Mutex<Slot>);

#[derive(Default)]
enum Slot {
    #[default]
    NoWorkerYet,
    WorkerWaits,
    Given(Job),
    Closed,
}

impl Standby {
    /// Has a worker call `poll` over and over, for a short time or until the job comes.
    pub fn start(self: Arc<Self>, poll: impl Fn() + Send + 'static) {
        WORKERS.run(move || {
            let since = Instant::now();
            let mut slot = self.0.lock();
            if matches!(*slot, Slot::NoWorkerYet) {
                *slot = Slot::WorkerWaits;
            }
            while matches!(*slot, Slot::WorkerWaits) && since.elapsed() < STANDBY {
                MutexGuard::unlocked(&mut slot, || (poll(), thread::yield_now()));
            }
            if let Slot::Given(job) = std::mem::replace(&mut *slot, Slot::Closed) {
                drop(slot);
                job();
            }
        });
    }

    /// Gives the job to the waiting worker or, if there is none, to any.
    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        let mut slot = self.0.lock();
        match std::mem::replace(&mut *slot, Slot::Closed) {
            Slot::WorkerWaits => *slot = Slot::Given(Box::new(job)),
            _ => WORKERS.run(job),
        }
    }
}

/// Calls a function, on a thread of its own, by the earliest time asked for.
#[derive(Default)]
pub(crate) struct Alarm {
    due: Mutex<Option<Instant>>,
    changed: Condvar,
}

impl Alarm {
    /// `callback` returns when it next wants to be called.
    pub fn start(
        &'static self,
        callback: impl Fn() -> Option<Instant> + Send + 'static,
    ) -> crate::Result<()> {
        spawn("gpu_mat_alarm", move || {
            loop {
                self.sleep();
                survive(|| callback().into_iter().for_each(|next| self.set_for(next)));
            }
        })
    }

    /// Makes sure that the callback is called no later than `time`.
    pub fn set_for(&self, time: Instant) {
        let mut due = self.due.lock();
        if due.is_none_or(|due| time < due) {
            *due = Some(time);
            self.changed.notify_one();
        }
    }

    fn sleep(&self) {
        let mut due = self.due.lock();
        loop {
            match *due {
                Some(time) if time <= Instant::now() => return *due = None,
                time => _ = self.changed.wait_until(&mut due, time),
            }
        }
    }
}

pub(crate) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> crate::Result<()> {
    match thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(body) {
        Ok(_) => Ok(()),
        Err(error) => Err(crate::Reason::Limit.because(format!("cannot start a thread: {error}"))),
    }
}

/// A panic is printed by its hook; the thread goes on serving everyone else.
pub(crate) fn survive(job: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(job));
}

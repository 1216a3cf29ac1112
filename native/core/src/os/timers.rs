//! Runs short jobs at a given time, all on one thread.

use std::collections::BTreeMap;
use std::time::Instant;

use once_cell::sync::OnceCell;

use crate::os::fork::PerProcess;
use crate::os::locks::Mutex;
use crate::os::threads::{Alarm, survive};
use crate::{Result, unique_id};

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Timers {
    jobs: Mutex<BTreeMap<(Instant, u64), Job>>,
    alarm: Alarm,
    started: OnceCell<()>,
}

static TIMERS: PerProcess<Timers> = PerProcess::new();

/// Starts the thread, unless it runs already. Jobs wait for this.
pub(crate) fn start() -> Result<()> {
    let timers = TIMERS.get();
    timers.started.get_or_try_init(|| timers.alarm.start(|| timers.run_due())).copied()
}

/// Runs `job`, which must not block, at `time` or soon after.
pub(crate) fn at(time: Instant, job: impl FnOnce() + Send + 'static) {
    let timers = TIMERS.get();
    timers.jobs.lock().insert((time, unique_id()), Box::new(job));
    timers.alarm.set_for(time);
}

impl Timers {
    /// Returns the time of the next job.
    fn run_due(&self) -> Option<Instant> {
        loop {
            let mut jobs = self.jobs.lock();
            let first = jobs.first_entry()?;
            if first.key().0 > Instant::now() {
                return Some(first.key().0);
            }
            let job = first.remove();
            drop(jobs);
            survive(job);
        }
    }
}

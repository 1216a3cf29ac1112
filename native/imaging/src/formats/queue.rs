//! Runs decoding jobs in order on a few of the shared workers, so that a burst of files leaves the
//! other workers free, and cannot grow without limit.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};

use gpu_mat_core::{Reason, Result, WORKERS};
use parking_lot::Mutex;

use crate::cores::cores;

const MOST_WAITING: usize = 65_536;
const MOST_RUNNERS: usize = 16;

/// The work for one file.
pub type Job = Box<dyn FnOnce() + Send>;

struct Queue {
    jobs: VecDeque<Job>,
    /// The jobs that are queued, or have their room and are being made.
    admitted: usize,
    runners: usize,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue { jobs: VecDeque::new(), admitted: 0, runners: 0 });

/// Queues the `count` jobs that `make` gives, or refuses them all without calling it. Never blocks.
pub fn enqueue(count: usize, make: impl FnOnce() -> Vec<Job>) -> Result<()> {
    let mut queue = QUEUE.lock();
    if queue.admitted + count > MOST_WAITING {
        return Err(Reason::Limit.because(format!(
            "the queue of pictures is full: it has {} and room for {MOST_WAITING}; \
             try again later, or decode from fewer processes",
            queue.admitted
        )));
    }
    queue.admitted += count;
    drop(queue);
    let (jobs, mut queue) = (make(), QUEUE.lock());
    queue.jobs.extend(jobs);
    let wanted = count.min(cores().min(MOST_RUNNERS) - queue.runners);
    queue.runners += wanted;
    drop(queue);
    start(wanted);
    Ok(())
}

/// Each runner starts others, so that the caller's scheduler wakes only one thread.
fn start(runners: usize) {
    if runners > 0 {
        WORKERS.run(move || {
            [runners / 2, (runners - 1) / 2].into_iter().for_each(start);
            while let Some(job) = take() {
                // A panic must not end this runner, which would stay counted.
                let _ = catch_unwind(AssertUnwindSafe(job));
            }
        });
    }
}

/// The oldest job. If there is none, counts this runner out.
fn take() -> Option<Job> {
    let mut queue = QUEUE.lock();
    let job = queue.jobs.pop_front();
    match job {
        Some(_) => queue.admitted -= 1,
        None => queue.runners -= 1,
    }
    job
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, RwLock, mpsc};

    use super::*;

    #[test]
    fn a_burst_is_bounded_and_leaves_workers_for_others() {
        let (gate, (done, finished)) = (Arc::new(RwLock::new(())), mpsc::channel());
        let closed = gate.write();
        let job = |_| -> Job {
            let (gate, done) = (gate.clone(), done.clone());
            Box::new(move || done.send(gate.read().is_ok()).unwrap())
        };
        enqueue(MOST_WAITING, || (0..MOST_WAITING).map(job).collect()).unwrap();
        let refused = enqueue(MOST_RUNNERS + 1, || unreachable!()).unwrap_err();
        assert_eq!(refused.reason, Reason::Limit);

        WORKERS.run(move || done.send(false).unwrap());
        assert_eq!(finished.recv(), Ok(false));
        drop(closed);
        assert_eq!(finished.iter().count(), MOST_WAITING);
        assert_eq!(QUEUE.lock().admitted, 0);
    }
}

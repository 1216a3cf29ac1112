//! Does small work on host memory on the scheduler, where it takes less time than a worker's turn would.

use std::time::Instant;

use gpu_mat_core::{Allocation, Device, Mat, Origin, Reason, Result, Wait};
use rustler::{Binary, Term};

use crate::call::{later, later_with, now};
use crate::terms::{IntoTerm, argument};

/// The slowest work for each element takes about 30 ns.
pub const ELEMENTS: u64 = 1 << 14;

/// Whether these mats can be copied or filled at once. Foreign memory may be a file's, which is slow to touch.
pub fn to_copy<'a>(mats: impl IntoIterator<Item = &'a Mat>) -> bool {
    let mut room = Wait::BRIEF_BYTES;
    mats.into_iter().all(|mat @ Mat { reference, layout }| {
        room = room.saturating_sub(layout.extent().end - layout.offset());
        room > 0
            && reference.device() == Device::Host
            && reference.origin() != Origin::Borrowed
            && (elements(mat) <= ELEMENTS || layout.is_contiguous())
    })
}

/// Whether a new buffer can be filled at once.
pub fn to_make(wanted: &Allocation) -> bool {
    let is_simple = wanted.bytes <= ELEMENTS || wanted.layout.is_contiguous();
    wanted.device == Device::Host && wanted.bytes < Wait::BRIEF_BYTES && is_simple
}

/// Whether these bytes can be checked and copied at once.
pub fn to_read(bytes: &[u8]) -> bool {
    (bytes.len() as u64) < Wait::BRIEF_BYTES
}

/// Whether each of their elements can be worked out at once.
pub fn to_compute(mats: [&Mat; 2]) -> bool {
    mats.iter().all(|mat| elements(mat) <= ELEMENTS) && to_copy(mats)
}

fn elements(mat: &Mat) -> u64 {
    mat.layout.bytes() / mat.layout.dtype().size()
}

/// The answer, unless the job is not brief or would have to wait.
pub fn attempt<'a, T: IntoTerm>(
    tag: Term<'a>,
    is_brief: bool,
    job: impl FnOnce() -> Result<T>,
) -> Option<Term<'a>> {
    let (env, start) = (tag.get_env(), is_brief.then(Instant::now)?);
    let result = Wait::never(job);
    if let percent @ 1.. = start.elapsed().as_micros() / 10 {
        rustler::schedule::consume_timeslice(env, percent.min(100) as i32);
    }
    let must_wait = result.as_ref().is_err_and(|error| error.reason == Reason::WouldBlock);
    (!must_wait).then(|| now(env, || result))
}

/// Answers at once if it can, and otherwise from a worker.
pub fn or_later<'a, T: IntoTerm>(
    tag: Term<'a>,
    is_brief: bool,
    job: impl Fn() -> Result<T> + Send + 'static,
) -> Term<'a> {
    attempt(tag, is_brief, &job).unwrap_or_else(|| later(tag, job))
}

/// The same for a job that reads a binary.
pub fn or_later_with<'a, T: IntoTerm>(
    (tag, binary): (Term<'a>, Term<'a>),
    is_brief: bool,
    job: impl Fn(&[u8]) -> Result<T> + Send + 'static,
) -> Term<'a> {
    attempt(tag, is_brief, || job(&argument::<Binary>(binary, "a binary")?))
        .unwrap_or_else(|| later_with(tag, binary, job))
}

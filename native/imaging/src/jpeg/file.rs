//! A JPEG file, which other threads verify while a back end decodes it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use gpu_mat_core::{Result, WORKERS};
use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use super::header::Header;
use super::mend::mended;
use super::verify::{Form, verify};
use crate::picture::Bytes;
use gpu_mat_core::cores;

/// What is worth waking one more thread for.
const BYTES_PER_VERIFIER: usize = 96 << 10;
/// Fewer bytes than this are verified in the time that it takes to wake a thread.
const LEAST_BYTES: usize = 12 << 10;
/// Few photographs have more pixels than this for each byte.
pub const PIXELS_PER_BYTE: u64 = 64;

static BACKLOG: Mutex<Backlog> = Mutex::new(Backlog { files: VecDeque::new(), verifiers: 0 });

/// The files that wait to be verified. A thread that needs a verdict before a verifier has begun
/// the file does the work itself, so a busy pool delays nobody.
struct Backlog {
    /// Weak, so that the files of a caller that has gone are not kept.
    files: VecDeque<Weak<File>>,
    /// The threads that take them.
    verifiers: usize,
}

pub struct File {
    bytes: Bytes,
    pub header: Header,
    begun: AtomicBool,
    verdict: OnceCell<Result<Form>>,
}

impl File {
    /// Refuses what no decoder reads, and mends what can be mended.
    pub fn new(bytes: Bytes, mut header: Header) -> Result<Arc<Self>> {
        header.check((*bytes).as_ref())?;
        let bytes = mended((*bytes).as_ref(), &header).map_or(bytes, |mended| Box::new(mended));
        // A lone component's factors mean nothing, so `mended` has set them to 1.
        if let [factors] = &mut header.sampling[..] {
            *factors = (1, 1);
        }
        Ok(Arc::new(Self { bytes, header, begun: false.into(), verdict: OnceCell::new() }))
    }

    pub fn bytes(&self) -> &[u8] {
        (*self.bytes).as_ref()
    }

    pub fn pixels(&self) -> u64 {
        self.header.height * self.header.width
    }

    /// Whether the header declares suspiciously many pixels for a file of this length.
    pub fn is_short(&self) -> bool {
        self.pixels() > PIXELS_PER_BYTE * self.bytes().len() as u64
    }

    /// Verifies it, or waits for the thread that does.
    pub fn verdict(&self) -> Result<Form> {
        let find = || {
            self.begun.store(true, Relaxed);
            verify(self.bytes(), &self.header)
        };
        self.verdict.get_or_init(find).clone()
    }

    /// Verifies it, unless another thread has begun to.
    pub fn verify_if_untouched(&self) {
        if !self.begun.swap(true, Relaxed) {
            let _ = self.verdict();
        }
    }
}

/// Threads that are counted as verifiers and have yet to start.
#[must_use]
pub struct Verifiers(usize);

/// Adds files to the backlog.
pub fn verify_soon<'a>(files: impl Iterator<Item = &'a Arc<File>>) -> Verifiers {
    let files: Vec<_> = files.filter(|file| !file.begun.load(Relaxed)).collect();
    let bytes: usize = files.iter().map(|file| file.bytes().len()).sum();
    // The other cores are for the decoders and the callers.
    let most = (cores() / 2).min(16);
    if bytes < LEAST_BYTES || most == 0 {
        return Verifiers(0);
    }
    let mut backlog = BACKLOG.lock();
    let wanted = bytes
        .div_ceil(BYTES_PER_VERIFIER)
        .min(files.len())
        .min(most.saturating_sub(backlog.verifiers));
    backlog.files.extend(files.into_iter().map(Arc::downgrade));
    backlog.verifiers += wanted;
    Verifiers(wanted)
}

impl Verifiers {
    /// Wakes only one thread, which starts the others.
    pub fn start(self) {
        if self.0 > 0 {
            WORKERS.run(|| self.join());
        }
    }

    /// Makes this thread one of them, until the backlog is empty.
    pub fn join(self) {
        let Some(others) = self.0.checked_sub(1) else { return };
        Self(others.div_ceil(2)).start();
        Self(others / 2).start();
        while let Some(file) = next_file() {
            // After a panic the file's decoder tries again, and this verifier must go on.
            let verify = || file.upgrade().inspect(|file| file.verify_if_untouched());
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(verify));
        }
    }
}

/// Counts this verifier out if there is none.
fn next_file() -> Option<Weak<File>> {
    let mut backlog = BACKLOG.lock();
    let file = backlog.files.pop_front();
    backlog.verifiers -= usize::from(file.is_none());
    file
}

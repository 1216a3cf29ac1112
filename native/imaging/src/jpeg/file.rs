//! A JPEG file, which other threads verify while a back end decodes it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use gpu_mat_core::{Result, WORKERS};
use once_cell::sync::OnceCell;

use super::header::Header;
use super::verify::{Form, verify};
use crate::cores::cores;

/// Fewer bytes than this are verified in the time that it takes to wake a thread.
const LEAST_BYTES: usize = 12 << 10;
/// What one thread verifies while the engines decode a batch.
const BYTES_PER_HELPER: usize = 128 << 10;
const MOST_HELPERS: usize = 8;
/// Few photographs have more pixels than this for each byte.
const PIXELS_PER_BYTE: u64 = 64;

/// A file's bytes, wherever they are kept.
pub type Bytes = Box<dyn AsRef<[u8]> + Send + Sync>;

pub(super) struct File {
    bytes: Bytes,
    pub header: Header,
    verdict: OnceCell<Result<Form>>,
}

impl File {
    pub fn new(bytes: Bytes, header: Header) -> Arc<Self> {
        Arc::new(Self { bytes, header, verdict: OnceCell::new() })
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
        self.verdict.get_or_init(|| verify(self.bytes(), &self.header)).clone()
    }
}

/// Asks worker threads to verify these files. If no worker has begun a file when its verdict is
/// needed, the thread that needs it does the work, so a busy pool delays nobody.
pub(super) fn verify_meanwhile<'a>(files: impl Iterator<Item = &'a Arc<File>>) {
    let files: Vec<_> = files.filter(|file| file.verdict.get().is_none()).collect();
    let bytes: usize = files.iter().map(|file| file.bytes().len()).sum();
    let helpers = bytes.div_ceil(BYTES_PER_HELPER).min(files.len());
    if bytes >= LEAST_BYTES && cores() > 1 {
        // Weak, so that a late worker keeps no file alive.
        let work = Arc::new((files.into_iter().map(Arc::downgrade).collect(), AtomicUsize::new(0)));
        help(work, helpers.min(MOST_HELPERS).min(cores() - 1));
    }
}

/// Each helper starts the others, so that the decoder's thread wakes only one.
fn help(work: Arc<(Vec<Weak<File>>, AtomicUsize)>, helpers: usize) {
    WORKERS.run(move || {
        for more in [helpers / 2, (helpers - 1) / 2].into_iter().filter(|&more| more > 0) {
            help(work.clone(), more);
        }
        let (files, next) = &*work;
        while let Some(file) = files.get(next.fetch_add(1, Relaxed)) {
            let _ = file.upgrade().map(|file| file.verdict());
        }
    });
}

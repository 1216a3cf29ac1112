//! Working memory on the host. Rust aborts when an allocation fails, so work on pictures makes its
//! large ones here, and checks first that there is room for those of its libraries.

use gpu_mat_core::{Error, Mat, Node, Reason, Result, Stream, check_host_room};
use parking_lot::{Condvar, Mutex};

/// The working memory of all the pictures in progress. One that needs more is worked on alone.
const WORKING_BYTES: u64 = 2 << 30;

static TAKEN: Mutex<u64> = Mutex::new(0);
static RETURNED: Condvar = Condvar::new();

pub fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| refused((len * size_of::<T>()) as u64))
}

/// A mat's dense bytes.
pub fn download(node: &Node, mat: &Mat, stream: Option<&Stream>) -> Result<Vec<u8>> {
    let (mut bytes, len) = (Vec::new(), mat.layout.bytes() as usize);
    bytes.try_reserve_exact(len).map_err(|_| refused(len as u64))?;
    node.read(mat, 0, &mut bytes.spare_capacity_mut()[..len], stream)?;
    // SAFETY: `read` has filled it.
    unsafe { bytes.set_len(len) };
    Ok(bytes)
}

/// Makes a vector longer, with zeroes.
pub fn grow<T: Default + Clone>(items: &mut Vec<T>, len: usize) -> Result<()> {
    let more = len.saturating_sub(items.len());
    items.try_reserve_exact(more).map_err(|_| refused((more * size_of::<T>()) as u64))?;
    items.resize(len, T::default());
    Ok(())
}

/// Fails if the machine lacks this much, or a limit such as `ulimit -v` would refuse it.
pub fn check(bytes: u64) -> Result<()> {
    check_host_room(bytes).and_then(|()| probe(bytes))
}

/// The allocation is never touched, so it takes no pages.
fn probe(bytes: u64) -> Result<()> {
    let mut unused = Vec::<u8>::new();
    std::hint::black_box(&mut unused).try_reserve_exact(bytes as usize).map_err(|_| refused(bytes))
}

fn refused(bytes: u64) -> Error {
    Reason::OutOfMemory.because(format!("cannot allocate {bytes} bytes to work on a picture"))
}

/// A part of `WORKING_BYTES`, until it is dropped.
pub struct Share(u64);

impl Share {
    pub fn wait_for(bytes: u64) -> Result<Self> {
        // Held while waiting, so that small pictures cannot keep overtaking a large one.
        static TURN: Mutex<()> = Mutex::new(());
        let (_turn, mut taken) = (TURN.lock(), TAKEN.lock());
        // The others may have yet to allocate theirs.
        let must_wait = |taken: &mut u64| {
            *taken > 0 && (*taken + bytes > WORKING_BYTES || probe(*taken + bytes).is_err())
        };
        RETURNED.wait_while(&mut taken, must_wait);
        check(bytes)?;
        *taken += bytes;
        Ok(Self(bytes))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        *TAKEN.lock() -= self.0;
        RETURNED.notify_all();
    }
}

//! What a forked child inherits: none of the parent's threads, and so nothing of its node.
//!
//! The child at once closes the parent's descriptors and unmaps its shared memory. A socket left
//! open would hide the parent's death from its peers, and a mapping would keep memory that the
//! parent has freed. The child never touches the rest, whose locks may have been held at the fork.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

use once_cell::race::OnceBox;
use once_cell::sync::OnceCell;
use rustix::io::Errno;

use crate::os::locks::Mutex;

static GENERATION: AtomicU32 = AtomicU32::new(0);
/// Held across each fork, and while an entry is made or removed.
static PRIVATE: Mutex<Private> = Mutex::new(Private::new());

/// What a child must not keep.
struct Private {
    descriptors: BTreeSet<RawFd>,
    /// The length of each mapping, by address, and how many outside users it has.
    mappings: BTreeMap<u64, (usize, Arc<AtomicUsize>)>,
}

impl Private {
    const fn new() -> Self {
        Self { descriptors: BTreeSet::new(), mappings: BTreeMap::new() }
    }
}

/// How many forks lie between this process and the one that first used the library.
pub(crate) fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// Must come before anything that a child may not use.
pub(crate) fn watch() {
    static WATCHING: OnceCell<()> = OnceCell::new();
    WATCHING.get_or_init(|| {
        // SAFETY: the handlers take no argument, and this library is never unloaded.
        unsafe { libc::pthread_atfork(Some(before), Some(after), Some(in_child)) };
    });
}

extern "C" fn before() {
    std::mem::forget(PRIVATE.lock());
}

extern "C" fn after() {
    // SAFETY: `before` has locked it on this thread and forgotten the guard.
    unsafe { PRIVATE.force_unlock() };
}

extern "C" fn in_child() {
    after();
    GENERATION.fetch_add(1, Relaxed);
    let inherited = std::mem::replace(&mut *PRIVATE.lock(), Private::new());
    // SAFETY: each is open, and its `Descriptor` belongs to the parent's node, which is never used
    // or dropped here.
    inherited.descriptors.iter().for_each(|&descriptor| unsafe { rustix::io::close(descriptor) });
    for (&address, (len, outside_users)) in &inherited.mappings {
        if outside_users.load(Relaxed) == 0 {
            // SAFETY: only the parent's node knows this address, and it is never used here.
            let _ = unsafe { rustix::mm::munmap(address as *mut _, *len) };
        }
    }
    // The allocator need not work yet.
    std::mem::forget(inherited);
}

/// A value for a `static`, which a forked child makes anew. The parent's is left alone.
pub struct PerProcess<T> {
    value: OnceBox<T>,
    child: OnceBox<Self>,
}

impl<T: Default> PerProcess<T> {
    /// Makes no value yet.
    #[expect(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        Self { value: OnceBox::new(), child: OnceBox::new() }
    }

    /// This process's value.
    pub fn get(&self) -> &T {
        let ours =
            (0..generation()).fold(self, |it, _| it.child.get_or_init(|| Box::new(Self::new())));
        ours.value.get_or_init(|| {
            watch();
            Box::default()
        })
    }
}

/// A descriptor that no child inherits. It must also be close-on-exec, since `vfork` and
/// `posix_spawn` run no handlers.
pub(crate) struct Descriptor(Option<OwnedFd>);

impl Descriptor {
    /// No fork can come between `make` and the listing of its result. `make` must not block.
    pub fn new(make: impl FnOnce() -> Result<OwnedFd, Errno>) -> Result<Self, Errno> {
        watch();
        let mut private = PRIVATE.lock();
        let descriptor = make()?;
        private.descriptors.insert(descriptor.as_raw_fd());
        Ok(Self(Some(descriptor)))
    }

    pub fn try_clone(&self) -> Result<Self, Errno> {
        Self::new(|| rustix::io::fcntl_dupfd_cloexec(self, 3))
    }
}

/// For a descriptor that the driver or a peer has just given us.
impl From<OwnedFd> for Descriptor {
    fn from(descriptor: OwnedFd) -> Self {
        Self::new(|| Ok(descriptor)).expect("only `make` can fail")
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("set until drop").as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let mut private = PRIVATE.lock();
        private.descriptors.remove(&self.as_fd().as_raw_fd());
        self.0 = None;
    }
}

/// While this exists, a forked child unmaps a range, unless the range has outside users.
pub(crate) struct PrivateRange {
    address: u64,
    /// Raised while other libraries may know the address: their arrays live on in a child.
    pub outside_users: Arc<AtomicUsize>,
}

impl PrivateRange {
    /// # Safety
    /// The range is a mapping that outlives the result, and that only this library's node uses
    /// while `outside_users` is zero.
    pub unsafe fn new(address: u64, len: usize) -> Self {
        watch();
        let outside_users = Arc::<AtomicUsize>::default();
        PRIVATE.lock().mappings.insert(address, (len, outside_users.clone()));
        Self { address, outside_users }
    }
}

impl Drop for PrivateRange {
    fn drop(&mut self) {
        PRIVATE.lock().mappings.remove(&self.address);
    }
}

//! Anonymous shared memory that no process can shrink under another's mapping.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::map_budget::{MapPermit, out_of_mappings};
use super::system;
use crate::memory::Region;
use crate::os::fork::{Descriptor, PrivateRange};
use crate::{Access, Error, Reason, Result};

/// A zeroed file of `len` bytes whose size is sealed.
pub(crate) fn create(name: &str, len: u64) -> Result<Descriptor> {
    let failed = |errno| Error::os("making a host buffer", errno);
    let file =
        Descriptor::new(|| fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING));
    let file = system::spare_descriptor(file.map_err(failed)?, "making a host buffer")?;
    fs::ftruncate(&file, len).map_err(failed)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
        .map_err(failed)?;
    Ok(file)
}

/// Gives the file its pages now, so that they count against what is available.
pub(crate) fn commit(file: BorrowedFd<'_>, len: u64) -> Result<()> {
    match retry_on_intr(|| fs::fallocate(file, FallocateFlags::empty(), 0, len)) {
        Ok(()) | Err(Errno::OPNOTSUPP) => Ok(()),
        Err(errno) => Err(Error::os("making a host buffer", errno)),
    }
}

/// A shared mapping, every byte of which is backed for as long as it exists.
pub(crate) struct Mapping {
    address: u64,
    len: usize,
    /// `None` only while it is dropped.
    private: Option<PrivateRange>,
    _permit: MapPermit,
}

impl Mapping {
    pub fn new(file: BorrowedFd<'_>, len: u64, access: Access) -> Result<Self> {
        let sealed = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !sealed || !fs::fstat(file).is_ok_and(|stat| stat.st_size as u64 >= len) {
            return Err(Reason::InvalidHandle.because(
                "the peer sent a file that is too short, or not sealed against shrinking",
            ));
        }
        Self::unsealed(file, len, access)
    }

    /// For foreign memory, which is backed only as long as its maker does not shrink it.
    pub(super) fn unsealed(file: BorrowedFd<'_>, len: u64, access: Access) -> Result<Self> {
        let protection = match access {
            Access::Read => ProtFlags::READ,
            Access::Write => ProtFlags::READ | ProtFlags::WRITE,
        };
        let (len, _permit) = (len as usize, MapPermit::new()?);
        // SAFETY: the kernel picks the address, so nothing that exists is replaced.
        let mapped =
            unsafe { mm::mmap(std::ptr::null_mut(), len, protection, MapFlags::SHARED, file, 0) };
        match mapped {
            Ok(pointer) => {
                let address = pointer as u64;
                // SAFETY: `drop` ends this before it unmaps, and a grant that gives the address
                // out raises the count.
                let private = Some(unsafe { PrivateRange::new(address, len) });
                Ok(Self { address, len, private, _permit })
            }
            Err(Errno::NOMEM) => Err(out_of_mappings()),
            Err(errno) => Err(Error::os("mapping shared memory", errno)),
        }
    }
}

impl Region for Mapping {
    fn address(&self) -> u64 {
        self.address
    }

    fn outside_users(&self) -> Option<&AtomicUsize> {
        self.private.as_ref().map(|range| &*range.outside_users)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.private = None;
        // SAFETY: this is the range that was mapped, and its users keep `self` alive.
        let _ = unsafe { mm::munmap(self.address as *mut _, self.len) };
    }
}

/// Words that other processes read and write at the same time.
pub(crate) struct Words(Mapping);

impl Words {
    /// Zeroed words, and the file to pass on.
    pub fn create(count: usize) -> Result<(Self, Descriptor)> {
        let file = create("gpu_mat_claims", count as u64 * 8)?;
        Ok((Self::open(file.as_fd(), count)?, file))
    }

    pub fn open(file: BorrowedFd<'_>, count: usize) -> Result<Self> {
        Mapping::new(file, count as u64 * 8, Access::Write).map(Self)
    }
}

impl std::ops::Deref for Words {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, writable, backed throughout and lives as long as
        // `self`. Any bytes are a valid `AtomicU64`, which others may change at any time.
        unsafe { std::slice::from_raw_parts(self.0.address as *const AtomicU64, self.0.len / 8) }
    }
}

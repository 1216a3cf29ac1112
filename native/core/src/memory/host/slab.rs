//! Packs small host blocks into shared files, so that each does not take a descriptor.
//!
//! A slab is one file, cut into slots of one size. To everything above, a slot is a block like any
//! other, with an id, readers and writers of its own. A peer is sent the slab's file for each slot
//! that it opens, and maps it once.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use rustix::fs::{FallocateFlags, fallocate, fstat};

use super::room::Taken;
use super::shm::{self, Mapping};
use crate::memory::{Access, Export, Region};
use crate::os::fork::Descriptor;
use crate::os::locks::Mutex;
use crate::{PerProcess, Result, unique_id};

/// The largest block that is packed.
pub(super) const LARGEST: u64 = 64 << 10;
/// Slots start at multiples of this, which is what EXLA needs of a pointer.
pub(super) const ALIGNMENT: u64 = 64;
/// A slab's pages are taken as they are first used.
const SLAB_BYTES: u64 = 4 << 20;

/// The slabs that have a free slot, by the size of their slots and then by age.
static WITH_ROOM: PerProcess<Mutex<BTreeMap<(u64, u64), Vacancies>>> = PerProcess::new();

struct Slab {
    key: (u64, u64),
    mapping: Mapping,
    file: Arc<Descriptor>,
}

struct Vacancies {
    slab: Arc<Slab>,
    /// The offsets of the slots that were used and are free again.
    freed: Vec<u64>,
    /// Slots from this offset on have never been used.
    fresh: u64,
}

/// One block in a slab. It is all zeroes when it is made.
pub(super) struct Slot {
    slab: Arc<Slab>,
    offset: u64,
    _taken: Taken,
}

impl Slot {
    /// `len` is a multiple of `ALIGNMENT`, and at most `LARGEST`.
    pub fn new(len: u64) -> Result<Self> {
        let (_taken, mut with_room) = (Taken::new(len)?, WITH_ROOM.get().lock());
        let oldest = with_room.range((len, 0)..=(len, u64::MAX)).next().map(|(&key, _)| key);
        let mut vacancies = match oldest.and_then(|key| with_room.remove(&key)) {
            Some(vacancies) => vacancies,
            None => Vacancies { slab: Slab::new(len)?, freed: Vec::new(), fresh: 0 },
        };
        let offset = vacancies.freed.pop().unwrap_or_else(|| {
            vacancies.fresh += len;
            vacancies.fresh - len
        });
        let slab = vacancies.slab.clone();
        if !vacancies.freed.is_empty() || vacancies.fresh + len <= SLAB_BYTES {
            with_room.insert(slab.key, vacancies);
        }
        Ok(Self { slab, offset, _taken })
    }

    /// Gives whole pages back to the kernel, which makes them zeroes. A smaller slot is overwritten.
    fn clear(&self) {
        let len = self.slab.key.0;
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let whole_pages = len.is_multiple_of(rustix::param::page_size() as u64);
        if !whole_pages || fallocate(&self.slab.file, punch, self.offset, len).is_err() {
            // SAFETY: the slot lies inside the slab's writable mapping, and nothing uses it any more.
            unsafe { (self.address() as *mut u8).write_bytes(0, len as usize) };
        }
    }
}

impl Slab {
    fn new(slot_len: u64) -> Result<Arc<Self>> {
        let file = shm::create("gpu_mat", SLAB_BYTES)?;
        let mapping = Mapping::new(file.as_fd(), SLAB_BYTES, Access::Write)?;
        Ok(Arc::new(Self { key: (slot_len, unique_id()), mapping, file: Arc::new(file) }))
    }
}

impl Region for Slot {
    fn address(&self) -> u64 {
        self.slab.mapping.address() + self.offset
    }

    fn export(&self) -> Result<Export> {
        Ok(Export::Descriptor(self.slab.file.clone()))
    }

    fn export_offset(&self) -> u64 {
        self.offset
    }

    fn outside_users(&self) -> Option<&AtomicUsize> {
        self.slab.mapping.outside_users()
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.clear();
        let (key @ (len, _), mut with_room) = (self.slab.key, WITH_ROOM.get().lock());
        let vacancies = with_room.entry(key).or_insert_with(|| Vacancies {
            slab: self.slab.clone(),
            freed: Vec::new(),
            fresh: SLAB_BYTES / len * len,
        });
        vacancies.freed.push(self.offset);
        if vacancies.freed.len() as u64 * len == vacancies.fresh {
            // This was its last slot, so the slab goes with it.
            with_room.remove(&key);
        }
    }
}

/// A file's device and inode. No other file gets those while this one is mapped.
type Key = (u64, u64, Access);

/// The slabs of peers that this process has mapped.
static IMPORTED: PerProcess<Mutex<BTreeMap<Key, Weak<Imported>>>> = PerProcess::new();

/// The one mapping of a peer's slab, which all of its open slots share.
pub(super) struct Imported {
    key: Key,
    mapping: Mapping,
}

/// The mapping for a block that ends after `len` bytes of a file. `None` if that is no slab.
pub(super) fn import(file: BorrowedFd, len: u64, access: Access) -> Result<Option<Arc<Imported>>> {
    let is_slab = |size| size == SLAB_BYTES as i64 && len <= SLAB_BYTES;
    let Some(stat) = fstat(file).ok().filter(|it| is_slab(it.st_size)) else { return Ok(None) };
    let (key, mut imported) = ((stat.st_dev, stat.st_ino, access), IMPORTED.get().lock());
    if let Some(slab) = imported.get(&key).and_then(Weak::upgrade) {
        return Ok(Some(slab));
    }
    let slab = Arc::new(Imported { key, mapping: Mapping::new(file, SLAB_BYTES, access)? });
    imported.insert(key, Arc::downgrade(&slab));
    Ok(Some(slab))
}

impl Region for Arc<Imported> {
    fn address(&self) -> u64 {
        self.mapping.address()
    }

    fn shared_len(&self) -> Option<u64> {
        Some(SLAB_BYTES)
    }

    fn outside_users(&self) -> Option<&AtomicUsize> {
        self.mapping.outside_users()
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        let mut imported = IMPORTED.get().lock();
        // Another thread may have mapped the slab again by now.
        if imported.get(&self.key).is_some_and(|it| it.strong_count() == 0) {
            imported.remove(&self.key);
        }
    }
}

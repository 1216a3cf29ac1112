//! Packs small host blocks into shared files, so that each does not take a descriptor.
//!
//! A slab is one file, cut into slots of one size. To everything above, a slot is a block like any
//! other, with an id, readers and writers of its own. A peer maps the slab's file once for each
//! slot that it opens, so peers that know nothing of slabs can open them too.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use rustix::fs::{FallocateFlags, fallocate};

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
}

impl Slot {
    /// `len` is a multiple of `ALIGNMENT`, and at most `LARGEST`.
    pub fn new(len: u64) -> Result<Self> {
        let mut with_room = WITH_ROOM.get().lock();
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
        Ok(Self { slab, offset })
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

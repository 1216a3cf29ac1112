//! What the kernel can tell about memory and descriptors.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Errno;
use rustix::mm::{Advice, madvise};
use rustix::process::{Resource, getrlimit};

use super::cgroup;
use crate::{Access, Error, Reason, Result};

/// Descriptors left to the rest of the process, which needs some even to report an error.
const SPARE_DESCRIPTORS: u64 = 32;

pub(crate) fn total_bytes() -> u64 {
    let info = rustix::system::sysinfo();
    info.totalram * u64::from(info.mem_unit)
}

/// What can be allocated before the machine, or this process's control group, runs out.
pub(crate) fn available_bytes() -> u64 {
    machine_room().into_iter().chain(cgroup::room()).min().unwrap_or_else(total_bytes)
}

fn machine_room() -> Option<u64> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kib = text.split_once("MemAvailable:")?.1.split_whitespace().next()?;
    kib.parse().ok().map(|kib: u64| kib << 10)
}

pub(crate) fn descriptor_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Passes a new descriptor on unless it is among the process's last. The kernel hands out the
/// lowest free number, so a high number means that all below it are taken.
pub(crate) fn spare_descriptor<F: AsFd>(file: F, doing: &str) -> Result<F> {
    if file.as_fd().as_raw_fd() as u64 + SPARE_DESCRIPTORS < descriptor_limit() {
        Ok(file)
    } else {
        Err(Error::descriptors(doing))
    }
}

/// The access that this process has to the whole of a range of its address space.
pub(crate) fn probe(range: &Range<u64>) -> Result<Access> {
    let maps = std::fs::read("/proc/self/maps").map_err(|error| {
        Error::os("reading /proc/self/maps", Errno::from_io_error(&error).unwrap_or(Errno::IO))
    })?;
    let mut reached = range.start;
    let mut access = Access::Write;
    for (mapped, rights) in String::from_utf8_lossy(&maps).lines().filter_map(readable_mapping) {
        if mapped.contains(&reached) {
            reached = mapped.end;
            access = access.min(rights);
            if reached >= range.end {
                return check_backed(range).map(|()| access);
            }
        }
    }
    Err(if reached == range.start {
        Reason::InvalidPointer.because(format!("no readable host memory is mapped at {reached:#x}"))
    } else {
        Reason::OutOfBounds.because(format!(
            "the layout needs {} bytes at {:#x}, but only {} are mapped",
            range.end - range.start,
            range.start,
            reached - range.start
        ))
    })
}

/// Whether eight bytes are in writable memory. From Linux 5.14 on, `madvise` confirms that
/// quickly; otherwise the slower `probe` decides.
pub(crate) fn is_writable(address: u64) -> bool {
    let page = rustix::param::page_size();
    let start = address as usize / page * page;
    // SAFETY: this advice only faults a page in; it changes no contents.
    unsafe { madvise(start as *mut _, page, Advice::LinuxPopulateWrite) }.is_ok()
        || probe(&(address..address.saturating_add(8))).is_ok_and(|it| it == Access::Write)
}

fn readable_mapping(line: &str) -> Option<(Range<u64>, Access)> {
    let (range, rest) = line.split_once(' ')?;
    let (start, end) = range.split_once('-')?;
    let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
    match rest.as_bytes() {
        // The kernel's own pages are listed as readable, but some fault.
        _ if rest.contains("[vvar") => None,
        [b'r', b'w', ..] => Some((range, Access::Write)),
        [b'r', ..] => Some((range, Access::Read)),
        _ => None,
    }
}

/// Refuses a range that runs past the end of a mapped file, where a touch would be a bus error.
/// Kernels before Linux 5.14 cannot tell, and the range is accepted.
fn check_backed(range: &Range<u64>) -> Result<()> {
    let page = rustix::param::page_size() as u64;
    let last = range.end.saturating_sub(1).max(range.start) / page * page;
    // SAFETY: this advice only faults a page in; it changes no contents.
    match unsafe { madvise(last as *mut _, page as usize, Advice::LinuxPopulateRead) } {
        Err(Errno::FAULT) => {
            Err(Reason::OutOfBounds.because("the layout runs past the end of a mapped file"))
        }
        _ => Ok(()),
    }
}

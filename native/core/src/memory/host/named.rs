//! Maps POSIX shared memory that another library has made, given its name.

use std::os::fd::AsFd;

use rustix::fs::{FileType, Mode};
use rustix::io::Errno;
use rustix::shm::{self, OFlags};

use super::shm::Mapping;
use crate::memory::Region;
use crate::{Access, Error, Reason, Result};

/// Maps the first `len` bytes, with no more access than is wanted. An object whose mode lets
/// nobody write is mapped read-only even for root, whom the kernel would allow to write.
pub(crate) fn open(
    name: &[u8],
    len: u64,
    wanted: Option<Access>,
) -> Result<(Box<dyn Region>, Access)> {
    let shown = String::from_utf8_lossy(name);
    let failed = |errno| match errno {
        Errno::MFILE | Errno::NFILE => Error::descriptors("opening shared memory"),
        _ => Reason::InvalidPointer.because(format!(
            "the shared memory object {shown:?} cannot be opened ({errno}): its tensor is gone, or \
             belongs to another user or machine"
        )),
    };
    // The name could be that of a symbolic link, or of a pipe, which would block the open.
    let careful = OFlags::from_bits_retain((libc::O_NOFOLLOW | libc::O_NONBLOCK) as u32);
    let open =
        |flags, access| shm::open(name, flags | careful, Mode::empty()).map(|it| (it, access));
    let (file, opened) = open(OFlags::RDWR, Access::Write)
        .or_else(|_| open(OFlags::RDONLY, Access::Read))
        .map_err(failed)?;
    let stat = rustix::fs::fstat(&file).map_err(failed)?;
    if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile {
        return Err(failed(Errno::INVAL));
    }
    if (stat.st_size as u64) < len {
        return Err(Reason::OutOfBounds.because(format!(
            "the layout needs {len} bytes, but the shared memory object {shown:?} has {}",
            stat.st_size
        )));
    }
    let writable = stat.st_mode & 0o222 != 0 && wanted != Some(Access::Read);
    let access = if writable { opened } else { Access::Read };
    Ok((Box::new(Mapping::unsealed(file.as_fd(), len.max(1), access)?), access))
}

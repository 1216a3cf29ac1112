//! Where an owner listens, and how a holder finds it.
//!
//! Every owner has an abstract socket name, which needs no file and vanishes with the process
//! but is visible in one network namespace only. A socket directory adds a file for the others.

use std::fs;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use siphasher::sip::SipHasher13;

use crate::memory::host::system::spare_descriptor;
use crate::os::fork::Descriptor;
use crate::wire::OwnerId;
use crate::{Error, Reason, Result};

const PREFIX: &str = "gpu_mat-";
const SUFFIX: &str = ".sock";
const QUEUE: i32 = 4096;

/// How this process presents itself to its peers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Site {
    /// For a BEAM, the node name. At most 1,024 bytes.
    pub name: String,
    /// A directory that processes in other network namespaces can see too.
    pub socket_dir: Option<PathBuf>,
}

/// Equal in processes that see the same abstract names: one kernel, one network namespace.
pub(crate) fn network() -> Option<u64> {
    let mut identity = fs::read("/proc/sys/kernel/random/boot_id").ok()?;
    identity.extend(fs::metadata("/proc/self/ns/net").ok()?.ino().to_le_bytes());
    Some(SipHasher13::new().hash(&identity))
}

/// Listens on the abstract name or, given a directory, on a file there.
pub(crate) fn listen(owner: OwnerId, dir: Option<&Path>) -> Result<Descriptor> {
    let socket = new_socket()?;
    let bind = |address: SocketAddrUnix| {
        net::bind(&socket, &address).and_then(|()| net::listen(&socket, QUEUE))
    };
    let Some(dir) = dir else {
        bind(abstract_address(owner)).map_err(|errno| Error::os("listening for peers", errno))?;
        return Ok(socket);
    };
    let publish = || {
        let _ = fs::create_dir_all(dir);
        let folder = open_folder(dir)?;
        remove_stale(dir, &folder);
        // Until it listens, the file has a name that others will not take for stale.
        let (early, name) = (format!(".{owner:032x}"), file_name(owner));
        bind(file_address(&folder, &early)?)?;
        rustix::fs::renameat(&folder, &early, &folder, name)
    };
    publish().map_err(|errno| {
        Error::os(&format!("listening in :socket_dir {}", dir.display()), errno)
    })?;
    Ok(socket)
}

/// Connects to an owner of our own user. `same_network` says that its abstract name is visible.
/// Fails with `WouldBlock` if the owner's queue of connections is full.
pub(crate) fn connect(
    owner: OwnerId,
    same_network: bool,
    dir: Option<&Path>,
) -> Result<Descriptor> {
    let socket = new_socket()?;
    let attempt = |address: SocketAddrUnix| net::connect(&socket, &address);
    let outcome = match (attempt(abstract_address(owner)), dir) {
        (Err(Errno::CONNREFUSED), Some(dir)) if !same_network => {
            open_folder(dir).and_then(|folder| attempt(file_address(&folder, &file_name(owner))?))
        }
        (Err(Errno::CONNREFUSED), None) if !same_network => Err(Errno::NOENT),
        (outcome, _) => outcome,
    };
    match outcome {
        Ok(()) if is_own_user(&socket) => Ok(socket),
        Ok(()) | Err(Errno::ACCESS) => {
            Err(Reason::Unreachable.because("the buffer's owner runs as another user"))
        }
        Err(Errno::CONNREFUSED) => Err(owner_down()),
        Err(Errno::AGAIN | Errno::INTR) => Err(Error::would_block()),
        Err(Errno::NOENT) => Err(Reason::Unreachable.because(
            "the buffer's owner is on another machine, or in another network namespace with no \
             common :socket_dir",
        )),
        Err(errno) => Err(Error::os("connecting to a buffer's owner", errno)),
    }
}

/// Not through rustix, which cannot represent the pid 0 of a peer in another PID namespace.
pub(crate) fn is_own_user(socket: &Descriptor) -> bool {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (level, option, mut len) = (libc::SOL_SOCKET, libc::SO_PEERCRED, size_of_val(&peer) as u32);
    // SAFETY: the pointers are to locals, and the length is that of the first.
    let status = unsafe {
        libc::getsockopt(
            socket.as_fd().as_raw_fd(),
            level,
            option,
            (&raw mut peer).cast(),
            &mut len,
        )
    };
    status == 0 && peer.uid == rustix::process::geteuid().as_raw()
}

pub(crate) fn owner_down() -> Error {
    Reason::OwnerDown.because("the OS process that owned the buffer has ended")
}

fn new_socket() -> Result<Descriptor> {
    const DOING: &str = "making a socket for a peer";
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = Descriptor::new(|| {
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)
    });
    spare_descriptor(socket.map_err(|errno| Error::os(DOING, errno))?, DOING)
}

fn abstract_address(owner: OwnerId) -> SocketAddrUnix {
    SocketAddrUnix::new_abstract_name(format!("{PREFIX}{owner:032x}").as_bytes())
        .expect("a short name")
}

fn file_name(owner: OwnerId) -> String {
    format!("{PREFIX}{owner:032x}{SUFFIX}")
}

fn open_folder(dir: &Path) -> Result<OwnedFd, Errno> {
    rustix::fs::open(dir, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
}

/// Goes by way of the descriptor, because a socket's address holds only 108 bytes.
fn file_address(folder: &OwnedFd, name: &str) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new(format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()))
}

/// Deletes the files of owners that have ended.
fn remove_stale(dir: &Path, folder: &OwnedFd) {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    for name in entries.filter_map(|entry| entry.file_name().into_string().ok()) {
        let refuses = || {
            let (socket, address) = (new_socket().ok()?, file_address(folder, &name).ok()?);
            Some(net::connect(&socket, &address) == Err(Errno::CONNREFUSED))
        };
        if name.starts_with(PREFIX) && name.ends_with(SUFFIX) && refuses() == Some(true) {
            let _ = fs::remove_file(dir.join(name));
        }
    }
}

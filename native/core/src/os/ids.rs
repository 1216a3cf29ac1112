//! Numbers that tell things apart: a counter for this process, its pid, and random bytes.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use once_cell::sync::OnceCell;
use rustix::rand::{GetRandomFlags, getrandom};

use super::fork::PerProcess;
use crate::{Error, Result};

/// A number that this process never uses again. Never zero.
pub fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// This process's pid, without a system call.
pub(crate) fn own_pid() -> u32 {
    static PID: PerProcess<OnceCell<u32>> = PerProcess::new();
    *PID.get().get_or_init(std::process::id)
}

/// Bytes that another process cannot guess.
pub(crate) fn random() -> Result<[u8; 16]> {
    let mut bytes = [0; 16];
    // The kernel never cuts short a request this small.
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(|errno| Error::os("getting random bytes", errno))?;
    Ok(bytes)
}

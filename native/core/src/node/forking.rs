//! Keeping the memory that a forked child can still read through other libraries' arrays.

use std::io::Read;
use std::os::fd::OwnedFd;

use super::facade::Node;
use crate::buffer::Grant;
use crate::os::threads::spawn;
use crate::{Device, Reason, Result};

impl Node {
    /// Call this before a fork. The host memory whose address has been given out is kept, with its
    /// leases, until every copy of the result is closed. So the parent closes its own after the
    /// fork, and the child's ends with the child or at its `exec`.
    pub fn keep_for_child(&self) -> Result<Option<OwnedFd>> {
        let mut kept = Grant::listed();
        kept.retain(|grant| grant.buffer().device == Device::Host);
        if kept.is_empty() {
            return Ok(None);
        }
        let failed = |error| Reason::Limit.because(format!("cannot watch a forked child: {error}"));
        let (mut end, childs) = std::io::pipe().map_err(failed)?;
        spawn("gpu_mat_fork", move || {
            let _ = end.read_to_end(&mut Vec::new());
            drop(kept);
        })?;
        Ok(Some(childs.into()))
    }
}

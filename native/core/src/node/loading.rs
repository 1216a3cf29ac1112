//! Filling a new buffer from a file, or from anything else that can be read at any position.

use std::ops::Range;

use super::facade::Node;
use crate::buffer::{Origin, Reference, Scope};
use crate::{DType, Layout, Reason, Result, Source, Wait};

impl Node {
    /// Like [`Self::initialize`], with the bytes that `source` has at the same positions. It writes
    /// straight into host memory, or into the pinned buffers from which a GPU copies.
    pub fn initialize_from(
        &self,
        dst: &Reference,
        range: Range<u64>,
        source: Source<'_>,
    ) -> Result<()> {
        let to = dst.acquire()?;
        let (span, buffer) = (to.span(&Layout::dense(DType::U8, vec![range.end])?)?, to.buffer());
        if to.origin != Origin::Allocated {
            return Err(Reason::ReadOnly.because("only a new buffer can be initialised"));
        }
        let _writing = self.exclude_readers(buffer)?;
        buffer.settle(Scope::All, None, Wait::Yes)?;
        let len = range.end.saturating_sub(range.start);
        // SAFETY: `to` keeps the checked span, which is in our own writable block and has no readers.
        unsafe { buffer.device.backend()?.read_in(&span, range.start, len, source) }
    }
}

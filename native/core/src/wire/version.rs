//! How two processes agree on a version of the peer protocol.
//!
//! A handle names the newest version that its owner speaks. The holder greets the owner with its
//! own version, so a newer owner can go on serving it. Each side refuses a version that it lacks.

use crate::{Reason, Result};

pub(crate) type Version = u16;

/// The version that this build speaks.
pub(crate) const CURRENT: Version = 3;

/// For a holder: refuses an owner whose newest version is `theirs`, if that is too old.
pub(crate) fn check_owner(theirs: Version, name: &str) -> Result<()> {
    if theirs >= CURRENT {
        return Ok(());
    }
    Err(Reason::Unsupported.because(format!(
        "the buffer's owner, {name}, runs an older GpuMat, with peer protocol {theirs} and not \
         {CURRENT}: upgrade it"
    )))
}

/// For an owner: refuses a greeting in another version.
pub(crate) fn check_holder(theirs: Version) -> Result<()> {
    if theirs == CURRENT {
        return Ok(());
    }
    let older = if theirs < CURRENT { "this side" } else { "the owner" };
    Err(Reason::Unsupported.because(format!(
        "the buffer's owner speaks peer protocol {CURRENT}, not {theirs}: upgrade GpuMat on {older}"
    )))
}

//! How two processes agree on a version of the peer protocol, and what each version can say.
//!
//! A handle names the newest version that its owner speaks. The holder greets the owner with that
//! version or its own newest, whichever is lower, and an owner accepts every version up to its own.
//!
//! A packet that cannot be decoded ends the connection, and all its leases with it. So nothing is
//! sent that the agreed version lacks: that one call fails with `Unsupported` instead.

use super::message::ToOwner;
use crate::{DType, Reason, Result};

pub(crate) type Version = u16;

/// The newest version that this build speaks. It speaks all the older ones too.
pub(crate) const NEWEST: Version = 3;
/// The first version in which other processes can attach to a channel.
pub(super) const CHANNELS: Version = 3;

/// The version to speak with an owner whose newest is `theirs`.
pub(crate) fn agree(theirs: Version) -> Version {
    theirs.clamp(1, NEWEST)
}

/// For an owner: refuses a greeting in a version that it does not speak.
pub(crate) fn accept(version: Version) -> Result<()> {
    if (1..=NEWEST).contains(&version) {
        return Ok(());
    }
    Err(Reason::Unreachable
        .because(format!("the buffer's owner speaks protocols up to {NEWEST}, not {version}")))
}

/// For a holder: refuses a message that an owner who speaks `agreed` could not decode.
pub(crate) fn check(message: &ToOwner, agreed: Version, owner: &str) -> Result<()> {
    let (needed, feature) = match message {
        ToOwner::Forward { layout, .. } => (of_dtype(layout.dtype()), layout.dtype().python_name()),
        ToOwner::Attach { .. }
        | ToOwner::Detach { .. }
        | ToOwner::Bell { .. }
        | ToOwner::Ask { .. }
        | ToOwner::Explain { .. } => (CHANNELS, "attaching to a channel"),
        ToOwner::Hello { .. }
        | ToOwner::Open { .. }
        | ToOwner::Confirm { .. }
        | ToOwner::Undo { .. }
        | ToOwner::Release { .. }
        | ToOwner::Revoke { .. }
        | ToOwner::RevokeTag { .. }
        | ToOwner::Resume { .. }
        | ToOwner::Sync { .. }
        | ToOwner::Unmapped { .. }
        | ToOwner::Collected { .. }
        | ToOwner::Wake => (1, "this request"),
    };
    if needed <= agreed {
        return Ok(());
    }
    let other_remedy = if needed < CHANNELS { ", or share a clone of the mat" } else { "" };
    Err(Reason::Unsupported.because(format!(
        "the buffer's owner, {owner}, speaks peer protocol {agreed}, and {feature} needs {needed}: \
         upgrade GpuMat there{other_remedy}"
    )))
}

/// The first version that has an element type.
pub(super) fn of_dtype(dtype: DType) -> Version {
    use DType::*;
    match dtype {
        U8 | U16 | U32 | U64 | S8 | S16 | S32 | S64 | F16 | F32 | F64 | BF16 => 1,
        BOOL | F8 | F8_E4M3FN | C64 | C128 => 2,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_owner_accepts_what_a_holder_agrees_to_whichever_is_newer() {
        for theirs in [1, NEWEST, NEWEST + 1, Version::MAX] {
            assert_eq!(agree(theirs), theirs.min(NEWEST));
            accept(agree(theirs)).unwrap();
        }
    }

    #[test]
    fn a_message_from_a_later_version_is_refused_with_the_peer_and_the_remedy() {
        let error = check(&ToOwner::Wake, 0, "camera@host").unwrap_err();
        assert_eq!(error.reason, Reason::Unsupported);
        assert!(error.message.contains("camera@host") && error.message.contains("upgrade"));
    }
}

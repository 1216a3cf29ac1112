//! An error, as it travels between processes.

use serde::{Deserialize, Serialize};

use super::codec::MAX_PACKET;
use crate::{Error, Reason};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Refusal {
    reason: String,
    message: String,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { reason: error.reason.name().into(), message: shortened(error.message.into()) }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match Reason::from_name(&refusal.reason) {
            Reason::WouldBlock => Reason::System,
            reason => reason,
        }
        .because(refusal.message)
    }
}

/// As much of a text as is sure to fit into a packet.
pub(crate) fn shortened(mut text: String) -> String {
    text.truncate(text.floor_char_boundary(MAX_PACKET / 2));
    text
}

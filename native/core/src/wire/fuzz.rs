//! What must hold for any bytes at all. The fuzz targets and the property tests call these.

use super::channel::{FromChannel, ToChannel};
use super::codec::{decode, encode};
use super::handle::{Handle, frame};
use super::message::{ToHolder, ToOwner};

/// Whatever decodes as a message encodes to the same bytes.
pub fn message(bytes: &[u8]) {
    if let Some(message) = decode::<ToOwner>(bytes) {
        assert_eq!(encode(&message), bytes);
    }
    if let Some(message) = decode::<ToHolder>(bytes) {
        assert_eq!(encode(&message), bytes);
    }
    if let Some(message) = decode::<ToChannel>(bytes) {
        assert_eq!(encode(&message), bytes);
    }
    if let Some(message) = decode::<FromChannel>(bytes) {
        assert_eq!(encode(&message), bytes);
    }
}

/// The same for a handle, with and without a valid checksum. Its layout's sizes do not overflow.
pub fn handle(bytes: &[u8]) {
    for bytes in [bytes, &frame(1, bytes), &frame(2, bytes)] {
        if let Ok(handle) = Handle::parse(bytes) {
            let layout = handle.layout();
            assert_eq!(layout.extent().is_empty(), layout.bytes() == 0);
            assert!(!(layout.is_contiguous() && layout.repeats()));
            assert_eq!(Handle::new(handle.body).bytes(), bytes);
        }
    }
}

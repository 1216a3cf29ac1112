//! Turns values into bytes and back: little-endian, with integers of fixed width.

use bincode::config::{self, Configuration, Fixint, Limit, LittleEndian};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The longest message. Decoding allocates no more than this, whatever a length field says.
pub(crate) const MAX_PACKET: usize = 4096;

const CONFIG: Configuration<LittleEndian, Fixint, Limit<MAX_PACKET>> =
    config::standard().with_fixed_int_encoding().with_limit();

pub(crate) fn encode_into(value: &impl Serialize, bytes: &mut Vec<u8>) {
    bincode::serde::encode_into_std_write(value, bytes, CONFIG).expect("a Vec takes any value");
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(64);
    encode_into(value, &mut bytes);
    bytes
}

/// `None` unless the bytes are exactly one value.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let (value, used) = bincode::serde::decode_from_slice(bytes, CONFIG).ok()?;
    (used == bytes.len()).then_some(value)
}

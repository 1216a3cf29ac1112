//! The bytes of a handle: who owns the buffer, which view of it is shared, and the secret that
//! proves the right to open it.

use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

use super::codec::{decode, encode_into};
use super::ids::{HandleId, OwnerId, Ticket};
use crate::memory::cache::BlockId;
use crate::memory::cuda;
use crate::{Access, DType, Device, Error, Layout, Memory, Reason, Result};

const MAGIC: &[u8; 4] = b"GMAT";
/// The newest format. Format 2 has the same fields as format 1, and more element types.
const FORMAT: u16 = 2;
const HEADER: usize = 6;
/// Where the id lies, which the secret follows.
const ID_AT: usize = 32;
const DIGEST: usize = 8;
const MAX_BYTES: usize = 2048;

/// Everything that a handle says. The order of the fields is the format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Body {
    pub owner: OwnerId,
    /// The newest version of the peer protocol that the owner speaks.
    pub protocol: u16,
    /// Equal for processes that share abstract socket names.
    pub network: u64,
    pub id: HandleId,
    pub secret: u128,
    pub block: BlockId,
    /// The GPU's UUID, or `None` on the host.
    pub gpu: Option<[u8; 16]>,
    pub memory: Memory,
    pub access: Access,
    pub moved: bool,
    /// Its offset counts from the start of the block.
    pub layout: Layout,
    /// What the owner calls itself: for a BEAM, its node name.
    pub name: String,
}

impl Body {
    /// The oldest format that has its type. Readers refuse a handle that names any other.
    fn format(&self) -> u16 {
        use DType::*;
        match self.layout.dtype() {
            U8 | U16 | U32 | U64 | S8 | S16 | S32 | S64 | F16 | F32 | F64 | BF16 => 1,
            BOOL | F8 | F8_E4M3FN | C64 | C128 => 2,
        }
    }
}

/// The right to open a view of a buffer.
#[derive(Clone, Debug)]
pub struct Handle {
    pub(crate) body: Body,
    bytes: Vec<u8>,
}

impl Handle {
    pub(crate) fn new(body: Body) -> Self {
        let mut bytes = Vec::with_capacity(256);
        bytes.extend(MAGIC);
        bytes.extend(body.format().to_le_bytes());
        encode_into(&body, &mut bytes);
        bytes.extend(digest(&bytes).to_le_bytes());
        Self { body, bytes }
    }

    /// The bytes and the ticket of a handle that is like this one, but for its id and secret.
    pub(crate) fn sibling(&self, id: HandleId, secret: u128) -> (Vec<u8>, Ticket) {
        let mut bytes = self.bytes.clone();
        bytes[ID_AT..][..8].copy_from_slice(&id.to_le_bytes());
        bytes[ID_AT + 8..][..16].copy_from_slice(&secret.to_le_bytes());
        let (signed, end) = bytes.split_at_mut(self.bytes.len() - DIGEST);
        let digest = digest(signed);
        end.copy_from_slice(&digest.to_le_bytes());
        (bytes, Ticket { id, secret, digest })
    }

    /// Reads a handle, and refuses one that is damaged in any way.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let invalid = |why: String| Reason::InvalidHandle.because(why);
        if !(HEADER + DIGEST..=MAX_BYTES).contains(&bytes.len()) || !bytes.starts_with(MAGIC) {
            return Err(invalid(format!("these {} bytes are not a GpuMat handle", bytes.len())));
        }
        let (signed, claimed) = bytes.split_at(bytes.len() - DIGEST);
        if claimed != digest(signed).to_le_bytes() {
            return Err(invalid("the handle is damaged: its checksum does not match".into()));
        }
        let format = u16::from_le_bytes([bytes[4], bytes[5]]);
        if format > FORMAT {
            return Err(invalid(format!(
                "the handle has format {format} and this GpuMat reads up to {FORMAT}: upgrade this side"
            )));
        }
        let body = decode(&signed[HEADER..])
            .filter(|body: &Body| body.format() == format)
            .ok_or_else(|| invalid("the handle is malformed".into()))?;
        Ok(Self { body, bytes: bytes.to_vec() })
    }

    /// The form that travels.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The layout that an opened mat has.
    pub fn layout(&self) -> &Layout {
        &self.body.layout
    }

    /// The access that an opened mat has.
    pub fn access(&self) -> Access {
        self.body.access
    }

    /// Whether the sender gave up its own reference.
    pub fn moved(&self) -> bool {
        self.body.moved
    }

    /// What the owner calls itself.
    pub fn owner_name(&self) -> &str {
        &self.body.name
    }

    /// The memory's device by this process's numbering, if it can see it. May initialise CUDA.
    pub fn device(&self) -> Result<Device> {
        let Some(uuid) = self.body.gpu else { return Ok(Device::Host) };
        let gpu = cuda::gpus().unwrap_or_default().iter().find(|gpu| gpu.uuid == uuid);
        gpu.map(cuda::Gpu::device).ok_or_else(unseen_gpu)
    }

    pub(crate) fn ticket(&self) -> Ticket {
        let digest =
            u64::from_le_bytes(*self.bytes.last_chunk().expect("a handle ends in its digest"));
        Ticket { id: self.body.id, secret: self.body.secret, digest }
    }
}

fn unseen_gpu() -> Error {
    Reason::WrongDevice.because("the buffer is on a GPU that this process cannot see")
}

/// Detects damage. It has no key: the secret is what proves possession.
fn digest(bytes: &[u8]) -> u64 {
    SipHasher13::new().hash(bytes)
}

/// Frames any bytes as a handle would be, so that a fuzzer gets past the checksum.
pub(super) fn frame(format: u16, body: &[u8]) -> Vec<u8> {
    let mut bytes = [MAGIC, &format.to_le_bytes()[..], body].concat();
    bytes.extend(digest(&bytes).to_le_bytes());
    bytes
}

#[cfg(test)]
mod tests;

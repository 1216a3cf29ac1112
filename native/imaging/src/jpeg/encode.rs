//! Encodes a mat with the one nvJPEG encoder of its GPU, or else on the CPU.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpu_mat_core::{Allocation, DType, Device, Error, Mat, Node, Reason, Result, Stream, Wait};
use parking_lot::Mutex;

use super::libjpeg;
use crate::checks::require;
use crate::nvidia::nvjpeg::{self, Encoder, Planes};
use crate::picture::Encoding;
use crate::scratch::{self, Share};

/// libjpeg reads no larger picture, although the format allows 65,535.
const MOST_SIDE: u64 = 65_500;

/// Empty until an encoder has been made, and after a failure has spoilt it.
type Slot = Arc<Mutex<Option<Encoder>>>;

static ENCODERS: Mutex<BTreeMap<Device, Slot>> = Mutex::new(BTreeMap::new());

/// The JPEG of an `{h, w, c}` u8 mat and, if a GPU's mat was encoded on the CPU, why.
pub fn encode(
    node: &Node,
    mat: &Mat,
    encoding: Encoding,
    stream: Option<&Stream>,
) -> Result<(Vec<u8>, Option<Error>)> {
    let layout = &mat.layout;
    let usable = matches!(*layout.shape(), [1..=MOST_SIDE, 1..=MOST_SIDE, c] if c == encoding.mode.channels());
    require(usable && layout.dtype() == DType::U8, "a u8 picture with sides of 1 to 65,500")?;
    let size = [0, 1].map(|axis| layout.shape()[axis] as u16);
    let why = match mat.reference.device() {
        Device::Host => None,
        _ => match on_gpu(node, mat, size, encoding, stream) {
            Err(why) if why.reason == Reason::Unavailable => Some(why),
            result => return result.map(|bytes| (bytes, None)),
        },
    };
    mat.check()?;
    // The pixels, and a file that may be larger than they are, in a vector that doubles.
    let _share = Share::wait_for(5 * layout.bytes())?;
    Ok((libjpeg::encode(&scratch::download(node, mat, stream)?, size, encoding)?, why))
}

fn on_gpu(
    node: &Node,
    mat: &Mat,
    size: [u16; 2],
    encoding: Encoding,
    stream: Option<&Stream>,
) -> Result<Vec<u8>> {
    let device = mat.reference.device();
    let slot = ENCODERS.lock().entry(device).or_default().clone();
    // Make sure that there is an encoder before paying for a copy. If the lock is held, there is one.
    if let Some(mut slot) = slot.try_lock() {
        encoder(&mut slot, device)?;
    }
    // The copy is dense, and a write to the mat while we wait for the encoder cannot change it.
    let copy = node.clone_into_new(mat, &Allocation::like(&mat.layout, device)?, stream)?;
    // Wait before locking the encoder, so that one caller's slow kernel holds up no other.
    node.synchronize(&copy.reference, None, Wait::Yes)?;
    let (source, mut slot) = (Planes::of(&copy)?, slot.lock());
    // SAFETY: the copy is ours alone, has this size and mode, and is complete.
    let bytes = unsafe { encoder(&mut slot, device)?.encode(source, size, encoding) };
    slot.take_if(|_| bytes.as_ref().is_err_and(nvjpeg::spoils_instance));
    drop(slot);
    node.release(&copy.reference, None, Wait::Yes).and(bytes)
}

/// The slot's encoder, made if need be. A failure is not remembered, as memory may be short only now.
fn encoder(slot: &mut Option<Encoder>, device: Device) -> Result<&mut Encoder> {
    let encoder = slot.take().map_or_else(|| Encoder::new(device), Ok)?;
    Ok(slot.insert(encoder))
}

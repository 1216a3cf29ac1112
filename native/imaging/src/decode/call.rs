//! One call of the decoder: its options and inputs, and the results that it gathers.

use std::sync::Arc;

use gpu_mat_core::{
    Allocation, DType, Device, Error, Layout, Mat, Memory, Node, Note, Result, Stream, Wait,
};
use parking_lot::Mutex;

use super::admission::Admission;
use super::backend::Backend;
use crate::picture::{Bytes, Mode, Window};

/// How to decode.
pub struct Decoding {
    /// Whether other formats are refused.
    pub only_jpeg: bool,
    /// The channels of the result.
    pub mode: Mode,
    /// Whether to apply the EXIF orientation.
    pub orient: bool,
    /// Larger pictures are refused.
    pub max_pixels: u64,
    /// The only back end to try, if one is given.
    pub backend: Option<Backend>,
    /// Where a picture goes if it has no `into`.
    pub device: Device,
    /// The kind of memory for a picture that has no `into`.
    pub memory: Memory,
    /// For [`Node::buffers`].
    pub note: Option<Note>,
    /// For the copy that turns a picture upright, or fills `into`.
    pub stream: Option<Stream>,
}

/// One file.
pub struct Input {
    /// The file.
    pub bytes: Bytes,
    /// Where it goes, if not into a new mat.
    pub into: Option<Mat>,
    /// The pixels that are needed, if not all. The others may be anything, and the picture may share
    /// its reference with the call's other pictures.
    pub window: Option<Window>,
}

/// One picture.
pub struct Decoded {
    /// `None` if it went into a mat that was given.
    pub mat: Option<Mat>,
    /// Why the CPU decoded for a GPU, if it did.
    pub fallback: Option<Error>,
}

/// Whoever waits for a call's results.
pub trait Client: Send + 'static {
    /// Whether the client has stopped waiting. If so, its pictures that are still queued are dropped.
    fn is_gone(&self) -> bool;
    /// Takes a result for each input, in order.
    fn deliver(self: Box<Self>, results: Vec<Result<Decoded>>);
}

/// One call. It is answered when its last job is dropped.
pub(super) struct Call {
    pub node: &'static Node,
    pub how: Decoding,
    results: Mutex<Vec<Result<Decoded>>>,
    client: Mutex<Option<(Box<dyn Client>, Admission)>>,
}

impl Call {
    pub fn new(
        node: &'static Node,
        admission: Admission,
        pictures: usize,
        how: Decoding,
        client: Box<dyn Client>,
    ) -> Arc<Self> {
        let results = Mutex::new((0..pictures).map(|_| Err(Error::panicked())).collect());
        Arc::new(Self { node, how, results, client: Mutex::new(Some((client, admission))) })
    }

    pub fn answer(&self, index: usize, result: Result<Decoded>) {
        self.results.lock()[index] = result;
    }

    pub fn is_abandoned(&self) -> bool {
        self.client.lock().as_ref().is_none_or(|(client, _)| client.is_gone())
    }

    /// A picture of this height and width.
    pub fn allocate(&self, size: [u64; 2], device: Device) -> Result<Mat> {
        self.allocate_like(&self.layout(size)?, device)
    }

    /// Several pictures in one buffer, whose size is rounded up so that it is found in the cache.
    pub fn allocate_together(&self, sizes: &[[u64; 2]], device: Device) -> Result<Vec<Mat>> {
        let (mut layouts, mut end) = (Vec::new(), 0);
        for &size in sizes {
            let it = self.layout(size)?;
            layouts.push(Layout::new(DType::U8, it.shape().into(), it.strides().into(), end)?);
            end += it.bytes().next_multiple_of(256);
        }
        let all =
            self.allocate_like(&Layout::dense(DType::U8, vec![end.next_power_of_two()])?, device)?;
        Ok(layouts.into_iter().map(|layout| Mat { layout, ..all.clone() }).collect())
    }

    fn layout(&self, [height, width]: [u64; 2]) -> Result<Layout> {
        Layout::dense(DType::U8, vec![height, width, self.how.mode.channels()])
    }

    fn allocate_like(&self, layout: &Layout, device: Device) -> Result<Mat> {
        let (memory, note) = (self.how.memory, self.how.note.clone());
        let wanted = Allocation { memory, note, ..Allocation::like(layout, device)? };
        self.node.allocate(&wanted, None, Wait::Yes)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if let Some((client, admission)) = self.client.get_mut().take() {
            // Leave the queue before answering, so that the client's next call finds the room.
            drop(admission);
            if !client.is_gone() {
                client.deliver(std::mem::take(self.results.get_mut()));
            }
        }
    }
}

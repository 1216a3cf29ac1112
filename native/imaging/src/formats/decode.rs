//! Decodes one file into a mat, within a limit on the memory of all the files in progress.

use std::panic::{AssertUnwindSafe, catch_unwind};

use gpu_mat_core::{
    Allocation, DType, Device, Layout, Mat, Memory, Node, Note, Reason, Result, Stream, Tuple, Wait,
};

use super::file::File;
use crate::picture::Mode;
use crate::scratch::Share;

/// How to decode.
pub struct Decoding {
    /// The channels of the result.
    pub mode: Mode,
    /// Whether to apply the EXIF orientation.
    pub orient: bool,
    /// Larger pictures are refused.
    pub max_pixels: u64,
    /// Whether the caller allows the CPU to decode. If not, a usable file gives `Unavailable`.
    pub on_cpu: bool,
    /// Where a picture goes if it has no `into`.
    pub device: Device,
    /// The kind of memory for a picture that has no `into`.
    pub memory: Memory,
    /// For [`Node::buffers`].
    pub note: Option<Note>,
    /// For the copy that fills `into`.
    pub stream: Option<Stream>,
}

/// Gives a new mat, or fills `into` and gives `None`. A file that fails leaves `into` as it was.
pub fn decode(
    node: &Node,
    bytes: &[u8],
    into: Option<&Mat>,
    how: &Decoding,
) -> Result<Option<Mat>> {
    let file = guarded(|| File::open(bytes, how.max_pixels, how.orient))?;
    if !how.on_cpu {
        return Err(
            Reason::Unavailable.because("only the :cpu back end takes other files than JPEGs")
        );
    }
    let [height, width] = file.size();
    let layout = Layout::dense(DType::U8, vec![height, width, how.mode.channels()])?;
    if let Some(into) = into.filter(|into| into.layout.shape() != layout.shape()) {
        return Err(Reason::OutOfBounds.because(format!(
            "the picture has shape {}, and :into has {}",
            Tuple(layout.shape()),
            Tuple(into.layout.shape())
        )));
    }
    let device = into.map_or(how.device, |into| into.reference.device());
    Stream::check(how.stream.as_ref(), &[device])?;
    let wanted = Allocation {
        memory: how.memory,
        note: how.note.clone(),
        ..Allocation::like(&layout, device)?
    };
    let mat = {
        let _share = Share::wait_for(file.working_bytes())?;
        let pixels = guarded(|| file.read(how.mode))?;
        let mat = node.allocate(&wanted, None, Wait::Yes)?;
        node.initialize(&mat.reference, 0, &pixels)?;
        mat
    };
    match into {
        Some(into) => node.copy(&mat, into, how.stream.as_ref()).map(|()| None),
        None => Ok(Some(mat)),
    }
}

/// A decoder that panics has met a file that it does not understand.
fn guarded<T>(read: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| {
        Err(Reason::InvalidImage.because("the picture cannot be decoded: its data is damaged"))
    })
}

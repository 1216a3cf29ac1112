//! WebP, through libwebp, which Pillow uses too.

use std::ffi::CStr;
use std::ptr::{NonNull, null_mut};

use gpu_mat_core::Result;
use libwebp_sys::{
    WebPChunkIterator, WebPData, WebPDecodeRGBInto, WebPDemuxDelete, WebPDemuxGetChunk,
    WebPDemuxGetFrame, WebPDemuxGetI, WebPDemuxInternal, WebPDemuxer, WebPFormatFeature,
    WebPGetDemuxABIVersion, WebPIterator,
};

use super::reader::{Reader, Rgb, invalid};
use crate::exif;

pub struct WebP<'a> {
    /// The demuxer points into these.
    bytes: &'a [u8],
    demuxer: NonNull<WebPDemuxer>,
}

impl<'a> WebP<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self> {
        let data = WebPData { bytes: bytes.as_ptr(), size: bytes.len() };
        // SAFETY: `data` describes a slice that outlives the demuxer.
        let demuxer = unsafe { WebPDemuxInternal(&data, 0, null_mut(), WebPGetDemuxABIVersion()) };
        NonNull::new(demuxer).map(|demuxer| Self { bytes, demuxer }).ok_or_else(damaged)
    }

    fn chunk(&self, name: &CStr) -> Option<&'a [u8]> {
        // SAFETY: zeroes are a valid iterator, which needs no release. A chunk lies in `bytes`.
        unsafe {
            let mut it: WebPChunkIterator = std::mem::zeroed();
            let found = WebPDemuxGetChunk(self.demuxer.as_ptr(), name.as_ptr(), 1, &mut it) != 0;
            found.then(|| std::slice::from_raw_parts(it.chunk.bytes, it.chunk.size))
        }
    }
}

impl Reader for WebP<'_> {
    fn size(&self) -> [u64; 2] {
        [WebPFormatFeature::WEBP_FF_CANVAS_HEIGHT, WebPFormatFeature::WEBP_FF_CANVAS_WIDTH]
            // SAFETY: the demuxer is alive.
            .map(|side| unsafe { WebPDemuxGetI(self.demuxer.as_ptr(), side) }.into())
    }

    fn orientation(&self) -> u8 {
        exif::orientation(self.chunk(c"EXIF"), self.chunk(c"XMP "))
    }

    /// A lossless picture is first decoded to four bytes a pixel, and so may a lossy one's alpha be.
    fn working_bytes(&self) -> u64 {
        5 * self.size().iter().product::<u64>() + self.bytes.len() as u64
    }

    /// An animation's first frame has nothing to be blended with.
    fn read(&mut self, pixels: &mut [Rgb]) -> Result<()> {
        let width = self.size()[1] as usize;
        // SAFETY: zeroes are a valid iterator, which needs no release. The frame lies in `bytes`, and
        // libwebp checks it against the size and the stride that it is given.
        let decoded = unsafe {
            let mut frame: WebPIterator = std::mem::zeroed();
            if WebPDemuxGetFrame(self.demuxer.as_ptr(), 1, &mut frame) == 0 {
                return Err(damaged());
            }
            let corner = frame.y_offset as usize * width + frame.x_offset as usize;
            let out = pixels.get_mut(corner..).ok_or_else(damaged)?.as_flattened_mut();
            let WebPData { bytes, size } = frame.fragment;
            WebPDecodeRGBInto(bytes, size, out.as_mut_ptr(), out.len(), 3 * width as i32)
        };
        if decoded.is_null() { Err(damaged()) } else { Ok(()) }
    }
}

impl Drop for WebP<'_> {
    fn drop(&mut self) {
        // SAFETY: it is ours, and is not used again.
        unsafe { WebPDemuxDelete(self.demuxer.as_ptr()) }
    }
}

fn damaged() -> gpu_mat_core::Error {
    invalid("it is truncated or damaged")
}

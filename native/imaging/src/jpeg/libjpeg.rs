//! Decodes with libjpeg-turbo's own code, as MozJPEG has it. This is the decoder that Pillow and
//! OpenCV use, so it settles what an unusual file means.

use std::ffi::{CStr, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use gpu_mat_core::Result;
use mozjpeg_sys::{
    J_COLOR_SPACE, jpeg_common_struct, jpeg_create_decompress, jpeg_decompress_struct,
    jpeg_destroy_decompress, jpeg_error_mgr, jpeg_mem_src, jpeg_read_header, jpeg_read_scanlines,
    jpeg_start_decompress, jpeg_std_error,
};

use super::header::{Header, invalid};
use crate::picture::{to_rgb, without_ink};
use crate::scratch;

/// `JMSG_LENGTH_MAX`. The binding's type says 80, which is too short.
const MESSAGE_BYTES: usize = 200;

/// Reads the header, and then calls `read`, which returns false if the data does not match it.
pub fn with_decoder(
    bytes: &[u8],
    header: &Header,
    read: impl FnOnce(&mut jpeg_decompress_struct) -> bool,
) -> Result<()> {
    // SAFETY: zeros are valid for both structs, which stay in place until the decoder is destroyed.
    // libjpeg is built to let `fail` unwind through it, and may be destroyed in any state.
    let outcome = unsafe {
        let mut errors: jpeg_error_mgr = std::mem::zeroed();
        let mut it: jpeg_decompress_struct = std::mem::zeroed();
        jpeg_std_error(&mut errors);
        errors.error_exit = Some(fail);
        errors.emit_message = Some(ignore);
        it.common.err = &raw mut errors;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            jpeg_create_decompress(&mut it);
            jpeg_mem_src(&mut it, bytes.as_ptr(), bytes.len() as _);
            jpeg_read_header(&mut it, 1);
            [it.image_height, it.image_width].map(u64::from) == [header.height, header.width]
                && it.num_components as usize == header.sampling.len()
                && read(&mut it)
        }));
        jpeg_destroy_decompress(&mut it);
        outcome
    };
    match outcome {
        Ok(true) => Ok(()),
        Ok(false) => Err(invalid("its data does not match its header")),
        Err(why) => Err(invalid(why.downcast_ref::<String>().map_or("it is damaged", |it| it))),
    }
}

/// Gives dense rows of grey pixels for a grey file, and of RGB for any other. The file must have
/// been verified, because libjpeg makes up the blocks that it lacks.
pub fn decode(bytes: &[u8], header: &Header) -> Result<Vec<u8>> {
    let channels = header.sampling.len();
    let row = header.width as usize * channels;
    let mut pixels = scratch::zeroed(row * header.height as usize)?;
    // SAFETY: each row has the length that the decoder has been checked to write.
    with_decoder(bytes, header, |it| unsafe {
        it.out_color_space = match channels {
            1 => J_COLOR_SPACE::JCS_GRAYSCALE,
            3 => J_COLOR_SPACE::JCS_RGB,
            _ => J_COLOR_SPACE::JCS_CMYK,
        };
        jpeg_start_decompress(it);
        it.output_width as usize * it.output_components as usize == row
            && pixels
                .chunks_exact_mut(row)
                .all(|row| jpeg_read_scanlines(it, &mut row.as_mut_ptr(), 1) == 1)
    })?;
    match channels {
        // A JPEG stores its inks inverted.
        4 => to_rgb(&pixels, |inks: [u8; 4]| without_ink(inks.map(|it| !it))),
        _ => Ok(pixels),
    }
}

/// libjpeg's handler of errors must not return. This one unwinds, without printing a panic.
unsafe extern "C-unwind" fn fail(decoder: &mut jpeg_common_struct) {
    type Format = unsafe extern "C-unwind" fn(&mut jpeg_common_struct, *mut u8);
    let mut text = [0; MESSAGE_BYTES];
    // SAFETY: `err` is the manager that `with_decoder` has set. Its function takes a pointer to
    // `MESSAGE_BYTES`, which it writes to, whatever the binding's type says.
    unsafe {
        if let Some(format) = (*decoder.err).format_message {
            std::mem::transmute::<*const (), Format>(format as _)(decoder, text.as_mut_ptr());
        }
    }
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
    resume_unwind(Box::new(format!("libjpeg says \"{text}\"")))
}

extern "C-unwind" fn ignore(_: &mut jpeg_common_struct, _level: c_int) {}

//! Decodes and encodes with libjpeg-turbo's own code, as MozJPEG has it. This is the decoder that Pillow and
//! OpenCV use, so it settles what an unusual file means.

use std::ffi::{CStr, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use gpu_mat_core::{Reason, Result};
use mozjpeg_sys::{
    J_COLOR_SPACE, JCP_FASTEST, JINT_COMPRESS_PROFILE, jpeg_c_set_int_param, jpeg_common_struct,
    jpeg_compress_struct, jpeg_create_compress, jpeg_create_decompress, jpeg_decompress_struct,
    jpeg_destroy_compress, jpeg_destroy_decompress, jpeg_error_mgr, jpeg_finish_compress,
    jpeg_mem_dest, jpeg_mem_src, jpeg_read_header, jpeg_read_scanlines, jpeg_set_defaults,
    jpeg_set_quality, jpeg_start_compress, jpeg_start_decompress, jpeg_std_error,
    jpeg_write_scanlines,
};

use super::header::{Header, invalid};
use crate::picture::{Encoding, Mode, to_rgb, without_ink};
use crate::scratch;

/// `JMSG_LENGTH_MAX`. The binding's type says 80, which is too short.
const MESSAGE_BYTES: usize = 200;

/// Reads the header, and then calls `read`, which returns false if the data does not match it.
pub fn with_decoder(
    bytes: &[u8],
    header: &Header,
    read: impl FnOnce(&mut jpeg_decompress_struct) -> bool,
) -> Result<()> {
    // SAFETY: zeros are valid for the decoder, and both structs stay in place until it is destroyed.
    // libjpeg is built to let `fail` unwind through it, and may be destroyed in any state.
    let outcome = unsafe {
        let (mut errors, mut it) = (error_manager(), std::mem::zeroed::<jpeg_decompress_struct>());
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

/// Gives dense rows of grey pixels for a grey file, and of RGB for any other. The file must also
/// be verified, because libjpeg makes up the blocks that it lacks.
pub fn decode(bytes: &[u8], header: &Header) -> Result<Vec<u8>> {
    let channels = header.sampling.len();
    let mut pixels = scratch::zeroed((header.width * header.height) as usize * channels)?;
    let space = match channels {
        1 => J_COLOR_SPACE::JCS_GRAYSCALE,
        3 => J_COLOR_SPACE::JCS_RGB,
        _ => J_COLOR_SPACE::JCS_CMYK,
    };
    decode_as(bytes, header, space, &mut pixels)?;
    match channels {
        // A JPEG stores its inks inverted.
        4 => to_rgb(&pixels, |inks: [u8; 4]| without_ink(inks.map(|it| !it))),
        _ => Ok(pixels),
    }
}

/// Like `decode`, into dense rows of three channels, for a file that has no more.
pub fn decode_into(bytes: &[u8], header: &Header, mode: Mode, pixels: &mut [u8]) -> Result<()> {
    decode_as(bytes, header, colour_space(mode), pixels)
}

fn decode_as(bytes: &[u8], header: &Header, space: J_COLOR_SPACE, pixels: &mut [u8]) -> Result<()> {
    let row = pixels.len() / header.height as usize;
    // SAFETY: each row has the length that the decoder has been checked to write.
    with_decoder(bytes, header, |it| unsafe {
        it.out_color_space = space;
        jpeg_start_decompress(it);
        it.output_width as usize * it.output_components as usize == row
            && pixels
                .chunks_exact_mut(row)
                .all(|row| jpeg_read_scanlines(it, &mut row.as_mut_ptr(), 1) == 1)
    })
}

fn colour_space(mode: Mode) -> J_COLOR_SPACE {
    match mode {
        Mode::Rgb => J_COLOR_SPACE::JCS_RGB,
        Mode::Bgr => J_COLOR_SPACE::JCS_EXT_BGR,
        Mode::Gray => J_COLOR_SPACE::JCS_GRAYSCALE,
    }
}

/// Gives the file that Pillow would make of these dense rows.
pub fn encode(pixels: &[u8], [height, width]: [u16; 2], encoding: Encoding) -> Result<Vec<u8>> {
    let (mut file, mut len, channels) =
        (std::ptr::null_mut(), 0, encoding.mode.channels() as usize);
    // SAFETY: as in `with_decoder`. Each row has the declared length, and is only read. The file is
    // from `malloc`. Ending the destination, after a failure too, tells where it is now.
    unsafe {
        let (mut errors, mut it) = (error_manager(), std::mem::zeroed::<jpeg_compress_struct>());
        it.common.err = &raw mut errors;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            jpeg_create_compress(&mut it);
            jpeg_mem_dest(&mut it, &mut file, &mut len);
            (it.image_height, it.image_width) = (height.into(), width.into());
            it.input_components = channels as c_int;
            it.in_color_space = colour_space(encoding.mode);
            // MozJPEG's own profile is many times as slow.
            jpeg_c_set_int_param(&mut it, JINT_COMPRESS_PROFILE, JCP_FASTEST as c_int);
            jpeg_set_defaults(&mut it);
            jpeg_set_quality(&mut it, encoding.quality.into(), 1);
            let factor = if encoding.subsample && channels > 1 { 2 } else { 1 };
            ((*it.comp_info).h_samp_factor, (*it.comp_info).v_samp_factor) = (factor, factor);
            jpeg_start_compress(&mut it, 1);
            for row in pixels.chunks_exact(usize::from(width) * channels) {
                jpeg_write_scanlines(&mut it, &row.as_ptr(), 1);
            }
            jpeg_finish_compress(&mut it);
            std::slice::from_raw_parts(file, len as usize).to_vec()
        }));
        if let Some(end) = it.dest.as_ref().and_then(|dest| dest.term_destination) {
            end(&mut it);
        }
        jpeg_destroy_compress(&mut it);
        libc::free(file.cast());
        outcome
            .map_err(|_| Reason::OutOfMemory.because("libjpeg has no memory to encode the picture"))
    }
}

fn error_manager() -> jpeg_error_mgr {
    // SAFETY: zeros are valid for the struct, which has no pointer to itself.
    unsafe {
        let mut errors: jpeg_error_mgr = std::mem::zeroed();
        jpeg_std_error(&mut errors);
        jpeg_error_mgr { error_exit: Some(fail), emit_message: Some(ignore), ..errors }
    }
}

/// libjpeg's handler of errors must not return. This one unwinds, without printing a panic.
unsafe extern "C-unwind" fn fail(decoder: &mut jpeg_common_struct) {
    type Format = unsafe extern "C-unwind" fn(&mut jpeg_common_struct, *mut u8);
    let mut text = [0; MESSAGE_BYTES];
    // SAFETY: `err` is the manager that `error_manager` has made. Its function takes a pointer to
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

//! Decodes with libjpeg-turbo's own code, as MozJPEG has it. This is the decoder that Pillow and
//! OpenCV use, so it settles what an unusual file means.

use std::ffi::{CStr, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use gpu_mat_core::Result;
use mozjpeg_sys::{
    J_COLOR_SPACE, JBLOCK, jpeg_common_struct, jpeg_create_decompress, jpeg_decompress_struct,
    jpeg_destroy_decompress, jpeg_error_mgr, jpeg_mem_src, jpeg_read_coefficients,
    jpeg_read_header, jpeg_read_scanlines, jpeg_start_decompress, jpeg_std_error,
};

use super::file::File;
use super::header::{Header, invalid};
use crate::picture::{to_rgb, without_ink};
use crate::scratch::{self, Share};

/// `JMSG_LENGTH_MAX`. The binding's type says 80, which is too short.
const MESSAGE_BYTES: usize = 200;

/// libjpeg's decoder, and the error manager that it points to.
struct Decoder(Box<(jpeg_decompress_struct, jpeg_error_mgr)>);

impl Decoder {
    /// Reads the header, and then calls `read`, which returns false if the data does not match it.
    /// libjpeg does not look at `bytes` again afterwards.
    fn run(
        bytes: &[u8],
        header: &Header,
        read: impl FnOnce(&mut jpeg_decompress_struct) -> bool,
    ) -> Result<Self> {
        // SAFETY: zeros are valid for both structs.
        let mut decoder = Self(Box::new(unsafe { std::mem::zeroed() }));
        let (it, errors) = &mut *decoder.0;
        // SAFETY: the box keeps both structs in place, and libjpeg is built to let `fail` unwind
        // through it.
        let outcome = catch_unwind(AssertUnwindSafe(|| unsafe {
            it.common.err = jpeg_std_error(errors);
            errors.error_exit = Some(fail);
            errors.emit_message = Some(ignore);
            jpeg_create_decompress(it);
            jpeg_mem_src(it, bytes.as_ptr(), bytes.len() as _);
            jpeg_read_header(it, 1);
            [it.image_height, it.image_width].map(u64::from) == [header.height, header.width]
                && it.num_components as usize == header.sampling.len()
                && read(it)
        }));
        match outcome {
            Ok(true) => Ok(decoder),
            Ok(false) => Err(invalid("its data does not match its header")),
            Err(why) => Err(invalid(why.downcast_ref::<String>().map_or("it is damaged", |it| it))),
        }
    }
}

impl Drop for Decoder {
    fn drop(&mut self) {
        // SAFETY: a decoder may be destroyed in any state.
        unsafe { jpeg_destroy_decompress(&mut self.0.0) };
    }
}

/// Gives dense rows of grey pixels for a grey file, and of RGB for any other. The file must have
/// been verified, because libjpeg makes up the blocks that it lacks.
pub fn decode(bytes: &[u8], header: &Header) -> Result<Vec<u8>> {
    let channels = header.sampling.len();
    let row = header.width as usize * channels;
    let mut pixels = scratch::zeroed(row * header.height as usize)?;
    // SAFETY: each row has the length that the decoder has been checked to write.
    Decoder::run(bytes, header, |it| unsafe {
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

/// A file's coefficients, in libjpeg's own memory.
pub struct Coefficients {
    components: Vec<Component>,
    _decoder: Decoder,
    _share: Share,
}

struct Component {
    rows: Vec<*const JBLOCK>,
    blocks_across: usize,
    steps: [u16; 64],
}

// SAFETY: the rows belong to the decoder, which nothing else has, and they are only read.
unsafe impl Send for Coefficients {}

impl Coefficients {
    /// As for [`decode`], the file must be verified before these are used.
    pub fn read(file: &Arc<File>) -> Result<Self> {
        let (_share, mut components) = (Share::wait_for(2 * file.header.samples())?, Vec::new());
        // SAFETY: libjpeg has an array and a description for each component. It is built without
        // backing store, so the arrays are wholly in memory, and each row stays where it is.
        let _decoder = Decoder::run(file.bytes(), &file.header, |it| unsafe {
            let arrays = jpeg_read_coefficients(it);
            let Some(access) = (*it.common.mem).access_virt_barray.filter(|_| !arrays.is_null())
            else {
                return false;
            };
            (0..it.num_components as usize).all(|index| {
                let (info, array) = (&*it.comp_info.add(index), *arrays.add(index));
                let Some(table) = info.quant_table.as_ref() else { return false };
                let row = |y| (*access(&mut it.common, array, y, 1, 0)).cast_const();
                let rows = (0..info.height_in_blocks).map(row).collect();
                let blocks_across = info.width_in_blocks as usize;
                components.push(Component { rows, blocks_across, steps: table.quantval });
                true
            })
        })?;
        Ok(Self { components, _decoder, _share })
    }

    pub fn bytes(&self) -> usize {
        self.components
            .iter()
            .map(|it| it.rows.len() * it.blocks_across * size_of::<JBLOCK>())
            .sum()
    }

    /// A component's quantisation table, row by row.
    pub fn steps(&self, component: usize) -> [u16; 64] {
        self.components[component].steps
    }

    /// Fills `out` with a component's blocks from one on, along its row.
    pub fn copy(&self, component: usize, [x, y]: [u32; 2], out: &mut [JBLOCK]) {
        let it = &self.components[component];
        // SAFETY: the decoder keeps each row, which has at least this many blocks.
        let row = unsafe { std::slice::from_raw_parts(it.rows[y as usize], it.blocks_across) };
        out.copy_from_slice(&row[x as usize..][..out.len()]);
    }
}

/// libjpeg's handler of errors must not return. This one unwinds, without printing a panic.
unsafe extern "C-unwind" fn fail(decoder: &mut jpeg_common_struct) {
    type Format = unsafe extern "C-unwind" fn(&mut jpeg_common_struct, *mut u8);
    let mut text = [0; MESSAGE_BYTES];
    // SAFETY: `err` is the manager that `Decoder::run` has set. Its function takes a pointer to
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

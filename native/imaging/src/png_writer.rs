//! Encodes a picture as a PNG, for speed before size.

use gpu_mat_core::{DType, Mat, Node, Reason, Result, Stream};
use png::{ColorType, Compression, Encoder};

use crate::checks::require;
use crate::scratch::{self, Share};

/// The picture is `{h, w, c}` u8: grey or RGB, with or without alpha.
pub fn encode_png(node: &Node, picture: &Mat, stream: Option<&Stream>) -> Result<Vec<u8>> {
    let layout = &picture.layout;
    let usable = matches!(layout.shape(), [1..=65_535, 1..=65_535, 1..=4]);
    require(usable && layout.dtype() == DType::U8, "a u8 picture")?;
    // The pixels, and a file that may be larger than they are, twice.
    let _share = Share::wait_for(5 * layout.bytes())?;
    let (pixels, mut file) = (scratch::download(node, picture, stream)?, Vec::new());
    let [height, width, channels] = [0, 1, 2].map(|axis| layout.shape()[axis] as u32);
    let mut encoder = Encoder::new(&mut file, width, height);
    let colours =
        [ColorType::Grayscale, ColorType::GrayscaleAlpha, ColorType::Rgb, ColorType::Rgba];
    encoder.set_color(colours[channels as usize - 1]);
    encoder.set_compression(Compression::Fast);
    let written =
        encoder.write_header().and_then(|mut it| it.write_image_data(&pixels).and(it.finish()));
    written.map_err(|error| Reason::Argument.because(error.to_string()))?;
    Ok(file)
}

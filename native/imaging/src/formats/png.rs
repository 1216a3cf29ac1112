//! PNG. The `png` crate is given only the chunks that make the pixels, so a flaw in another cannot
//! refuse the file.

use std::borrow::Cow;
use std::io::Cursor;
use std::iter::successors;

use gpu_mat_core::Result;
use miniz_oxide::inflate::decompress_to_vec_zlib_with_limit;
use png::{DecodeOptions, Decoder, DecodingError, InterlaceInfo, Transformations};

use super::reader::{Reader, Rgb, invalid, truncated};
use crate::exif;

const SIGNATURE: &[u8] = b"\x89PNG\r\n\x1a\n";
/// Pillow reads no longer text either.
const LONGEST_TEXT: usize = 1 << 20;
/// For the crate's window and its rows.
const DECODER_BYTES: u64 = 4 << 20;

pub struct Png<'a> {
    bytes: &'a [u8],
    header: [u8; 13],
}

struct Chunk<'a> {
    name: &'a [u8; 4],
    /// The last may be cut short.
    body: &'a [u8],
    checksum: Option<u32>,
}

impl<'a> Png<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self> {
        if !bytes.starts_with(SIGNATURE) {
            return Err(invalid("its signature is damaged, as by a transfer in text mode"));
        }
        let header = intact(bytes, b"IHDR")?.and_then(<[u8]>::first_chunk).ok_or_else(truncated)?;
        Ok(Self { bytes, header: *header })
    }

    /// A file with the same pixels, and zeroes for its checksums.
    fn essentials(&self) -> Result<Vec<u8>> {
        let (mut file, mut header) = (Vec::with_capacity(self.bytes.len() + 64), self.header);
        file.extend(SIGNATURE);
        let mut add = |name: &[u8; 4], body: &[u8]| {
            for part in [&(body.len() as u32).to_be_bytes(), name, body, &[0; 4]] {
                file.extend_from_slice(part);
            }
        };
        // There is one method of compression, and one of interlacing.
        (header[10], header[12]) = (0, header[12].min(1));
        add(b"IHDR", &header);
        if header[9] == 3 {
            let colours =
                intact(self.bytes, b"PLTE")?.ok_or_else(|| invalid("it has no palette"))?;
            add(b"PLTE", &colours[..(colours.len() / 3).min(256) * 3]);
        }
        let data = chunks(self.bytes).filter(|it| it.name == b"IDAT");
        data.for_each(|it| add(it.name, it.body));
        add(b"IEND", &[]);
        Ok(file)
    }

    /// The last text with this keyword.
    fn text(&self, keyword: &str) -> Option<Cow<'a, [u8]>> {
        let texts = chunks(self.bytes).filter(|it| matches!(it.name, b"tEXt" | b"zTXt" | b"iTXt"));
        let keyed = |it: Chunk<'a>| {
            Some((it.name, it.body.strip_prefix(keyword.as_bytes())?.strip_prefix(b"\0")?))
        };
        let (is_compressed, text) = match texts.filter_map(keyed).last()? {
            (b"tEXt", text) => (false, text),
            (b"zTXt", rest) => (true, rest.get(1..)?),
            (_, rest) => (*rest.first()? != 0, rest.get(2..)?.splitn(3, |&it| it == 0).nth(2)?),
        };
        match is_compressed {
            true => decompress_to_vec_zlib_with_limit(text, LONGEST_TEXT).ok().map(Cow::Owned),
            false => Some(text.into()),
        }
    }

    /// ImageMagick writes it as text: three lines, and then hexadecimal digits.
    fn exif_in_text(&self) -> Option<Cow<'a, [u8]>> {
        let text = self.text("Raw profile type exif")?;
        let digits = text.splitn(4, |&it| it == b'\n').nth(3)?.iter().take(LONGEST_TEXT);
        let digits: Vec<_> = digits.filter_map(|&it| char::from(it).to_digit(16)).collect();
        Some(digits.as_chunks().0.iter().map(|[high, low]| (high << 4 | low) as u8).collect())
    }
}

impl Reader for Png<'_> {
    fn size(&self) -> [u64; 2] {
        [1, 0].map(|at| u32::from_be_bytes(self.header.as_chunks().0[at]).into())
    }

    fn orientation(&self) -> u8 {
        let chunk = chunks(self.bytes).filter(|it| it.name == b"eXIf").last();
        let exif = chunk.map(|it| it.body.into()).or_else(|| self.text("exif"));
        let exif = exif.or_else(|| self.exif_in_text());
        exif::orientation(exif.as_deref(), self.text("XML:com.adobe.xmp").as_deref())
    }

    fn working_bytes(&self) -> u64 {
        self.bytes.len() as u64 + DECODER_BYTES
    }

    fn read(&mut self, pixels: &mut [Rgb]) -> Result<()> {
        // The data has a checksum of its own, which Pillow goes by too.
        let mut options = DecodeOptions::default();
        options.set_ignore_crc(true);
        options.set_ignore_adler32(false);
        let mut decoder = Decoder::new_with_options(Cursor::new(self.essentials()?), options);
        decoder.set_transformations(Transformations::normalize_to_color8());
        let mut rows = decoder.read_info().map_err(failure)?;
        let (width, channels) = (self.size()[1] as usize, rows.output_color_type().0.samples());
        let (mut filled, mut pass) = (0, vec![[0; 3]; width]);
        while filled < pixels.len() {
            let row = rows.next_interlaced_row().map_err(failure)?.ok_or_else(truncated)?;
            let count = row.data().len() / channels;
            if let InterlaceInfo::Adam7(place) = row.interlace() {
                to_rgb(row.data(), channels, &mut pass[..count]);
                let (all, pass) = (pixels.as_flattened_mut(), pass[..count].as_flattened());
                png::expand_interlaced_row(all, 3 * width, pass, place, 24);
            } else {
                to_rgb(row.data(), channels, &mut pixels[filled..][..count]);
            }
            filled += count;
        }
        // The file may end before that checksum. The crate tells its errors apart only in words.
        match rows.next_row() {
            Err(error) if error.to_string().contains("WrongChecksum") => Err(failure(error)),
            _ => Ok(()),
        }
    }
}

fn to_rgb(row: &[u8], channels: usize, pixels: &mut [Rgb]) {
    if channels == 3 {
        return pixels.as_flattened_mut().copy_from_slice(row);
    }
    for (pixel, levels) in pixels.iter_mut().zip(row.chunks_exact(channels)) {
        *pixel = if channels < 3 { [levels[0]; 3] } else { [levels[0], levels[1], levels[2]] };
    }
}

fn chunks(file: &[u8]) -> impl Iterator<Item = Chunk<'_>> {
    let chunk = |at: usize| {
        let (length, rest) = file.get(at..)?.split_first_chunk()?;
        let ((name, rest), length) = (rest.split_first_chunk()?, u32::from_be_bytes(*length));
        let (body, rest) = rest.split_at(rest.len().min(length as usize));
        let checksum = rest.first_chunk().copied().map(u32::from_be_bytes);
        (name != b"IEND").then_some((Chunk { name, body, checksum }, at + 12 + body.len()))
    };
    successors(chunk(SIGNATURE.len()), move |&(_, next)| chunk(next)).map(|(chunk, _)| chunk)
}

/// The body of a chunk that no other checksum covers.
fn intact<'a>(file: &'a [u8], name: &[u8; 4]) -> Result<Option<&'a [u8]>> {
    let Some(chunk) = chunks(file).find(|it| it.name == name) else { return Ok(None) };
    let mut sum = crc32fast::Hasher::new();
    [name, chunk.body].into_iter().for_each(|part| sum.update(part));
    match chunk.checksum.ok_or_else(truncated)? == sum.finalize() {
        true => Ok(Some(chunk.body)),
        false => Err(invalid(format!("its {} chunk is damaged", name.escape_ascii()))),
    }
}

fn failure(error: DecodingError) -> gpu_mat_core::Error {
    match error {
        DecodingError::IoError(_) => truncated(),
        error => invalid(format!("its data is truncated or damaged: {error}")),
    }
}

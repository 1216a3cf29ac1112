//! Reads the first directory of a TIFF file, which is also the form of EXIF data, and finds a
//! picture's orientation where Pillow does.

use memchr::memmem;

const ORIENTATION: u64 = 0x112;

/// From 1 to 8. XMP counts only if the EXIF data has none.
pub fn orientation(exif: Option<&[u8]>, xmp: Option<&[u8]>) -> u8 {
    let in_exif = |mut exif: &[u8]| {
        // Some writers keep the prefix that it has in a JPEG.
        while let Some(rest) = exif.strip_prefix(b"Exif\0\0") {
            exif = rest;
        }
        let directory = Directory::of(exif)?;
        directory.value(&directory.entries().filter(|it| it.tag == ORIENTATION).last()?)
    };
    let in_xmp = |xmp: &[u8]| {
        const NAME: &[u8] = b"tiff:Orientation";
        memmem::find_iter(xmp, NAME).find_map(|at| match xmp[at + NAME.len()..] {
            [b'=', b'"', digit, ..] | [b'>', digit, ..] => char::from(digit).to_digit(10),
            _ => None,
        })
    };
    match exif.and_then(in_exif).or_else(|| xmp.and_then(in_xmp).map(u64::from)) {
        Some(known @ 1..=8) => known as u8,
        _ => 1,
    }
}

pub struct Directory<'a> {
    bytes: &'a [u8],
    /// The size of a count or an offset: 4, or 8 in a BigTIFF.
    word: usize,
}

pub struct Entry {
    pub tag: u64,
    pub kind: u64,
    pub count: u64,
    /// Where its value is, or else the offset of that.
    pub at: usize,
}

impl<'a> Directory<'a> {
    pub fn of(bytes: &'a [u8]) -> Option<Self> {
        match bytes.first_chunk()? {
            b"II*\0" | b"MM\0*" | b"II\0*" | b"MM*\0" => Some(Self { bytes, word: 4 }),
            b"II+\0" | b"MM\0+" => Some(Self { bytes, word: 8 }),
            _ => None,
        }
    }

    /// Those that are whole.
    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        let (word, counter) = (self.word, if self.word == 4 { 2 } else { 8 });
        let start = self.number(word, word).map_or(usize::MAX, |it| it as usize);
        (0..self.number(start, counter).unwrap_or(0) as usize).map_while(move |index| {
            let at = start + counter + index * (4 + 2 * word);
            let (tag, kind) = (self.number(at, 2)?, self.number(at + 2, 2)?);
            Some(Entry { tag, kind, count: self.number(at + 4, word)?, at: at + 4 + word })
        })
    }

    /// The value of an entry that holds one integer. Writers use every width for it.
    pub fn value(&self, entry: &Entry) -> Option<u64> {
        self.number(entry.at, entry.width()?)
    }

    /// The data of an entry that holds many bytes.
    pub fn data(&self, entry: &Entry) -> Option<&'a [u8]> {
        self.bytes.get(self.number(entry.at, self.word)? as usize..)?.get(..entry.count as usize)
    }

    fn number(&self, at: usize, len: usize) -> Option<u64> {
        let bytes = self.bytes.get(at..)?.get(..len)?.iter();
        let push = |sum, &byte| sum << 8 | u64::from(byte);
        Some(if self.bytes[0] == b'M' { bytes.fold(0, push) } else { bytes.rev().fold(0, push) })
    }
}

impl Entry {
    /// The bytes in each of its values, if they are integers.
    pub fn width(&self) -> Option<usize> {
        match self.kind {
            1 | 6 => Some(1),
            3 | 8 => Some(2),
            4 | 9 => Some(4),
            _ => None,
        }
    }
}

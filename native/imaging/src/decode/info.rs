//! Reads the header of a file of any format.

use gpu_mat_core::Result;

use crate::formats::{File, Format};
use crate::jpeg::Header;
use crate::orientation::Orientation;

/// What a file's header says.
pub struct Info {
    /// The file's format.
    pub format: Format,
    /// The height and the width, as stored.
    pub size: [u64; 2],
    /// From 1 to 8, as in EXIF.
    pub orientation: u8,
    /// A JPEG's whole header.
    pub jpeg: Option<Header>,
}

impl Info {
    /// Allocates nothing for the pixels.
    pub fn of(bytes: &[u8], only_jpeg: bool) -> Result<Self> {
        let format = Format::of(bytes, only_jpeg)?;
        let (size, orientation, jpeg) = match format {
            Format::Jpeg => {
                Header::parse(bytes).map(|it| ([it.height, it.width], it.orientation, Some(it)))?
            }
            _ => File::open(format, bytes).map(|it| (it.size(), it.orientation, None))?,
        };
        Ok(Self { format, size, orientation, jpeg })
    }

    /// The height and the width of the upright picture.
    pub fn upright(&self) -> [u64; 2] {
        Orientation(self.orientation).arrange(self.size)
    }
}

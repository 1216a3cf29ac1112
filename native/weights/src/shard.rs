//! One safetensors file: a little-endian `u64` length, a JSON header of that length, and the data.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use gpu_mat_core::{Error, Reason, Result};
use safetensors::tensor::Metadata;

/// The format's own limit.
pub const MAX_HEADER: u64 = 100_000_000;
const LENGTH_BYTES: u64 = 8;
const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// An open file. It stays the same file even if its path is replaced.
pub struct Shard {
    pub path: PathBuf,
    file: File,
    opened: fs::Metadata,
    data_start: u64,
}

pub fn invalid(path: &Path, why: impl Display) -> Error {
    Reason::InvalidFile.because(format!("{} {why}", path.display()))
}

pub fn failed(doing: &str, path: &Path, error: io::Error) -> Error {
    let reason =
        if error.kind() == ErrorKind::NotFound { Reason::NotFound } else { Reason::System };
    reason.because(format!("cannot {doing} {}: {error}", path.display()))
}

/// Refuses a pipe or a device, since opening one could wait for ever.
pub fn open_regular(path: &Path) -> Result<(File, fs::Metadata)> {
    let unreadable = |error| failed("read", path, error);
    if !fs::metadata(path).map_err(unreadable)?.is_file() {
        return Err(invalid(path, "is not a regular file"));
    }
    let file = File::open(path).map_err(unreadable)?;
    let status = file.metadata().map_err(unreadable)?;
    Ok((file, status))
}

impl Shard {
    /// Opens a file, and checks its header against its size.
    pub fn open(path: &Path) -> Result<(Self, Metadata)> {
        let (file, opened) = open_regular(path)?;
        let size = opened.len();
        let mut shard = Self { path: path.into(), file, opened, data_start: 0 };
        let mut start = vec![0; size.min(64) as usize];
        shard.read(0, &mut start)?;
        let length = header_length(&start, size).map_err(|why| invalid(path, why))?;
        let mut json = vec![0; length as usize];
        shard.read(LENGTH_BYTES, &mut json)?;
        let header: Metadata = serde_json::from_slice(&json).map_err(|error| {
            let why = error.to_string().replace("unknown variant", "unknown element type");
            invalid(path, format!("has an invalid header: {why:.400}"))
        })?;
        shard.data_start = LENGTH_BYTES + length;
        let (promised, found) = (header.data_len() as u64, size - shard.data_start);
        if promised != found {
            let fault = if promised > found { "is truncated" } else { "is too long" };
            let why = format!("its header describes {promised} bytes of data, and it has {found}");
            return Err(invalid(path, format!("{fault}: {why}")));
        }
        Ok((shard, header))
    }

    /// Fills `out` from this position in the data.
    pub fn read(&self, position: u64, out: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(out, self.data_start + position).map_err(|error| {
            match error.kind() {
                ErrorKind::UnexpectedEof => invalid(&self.path, "shrank while it was being read"),
                _ => failed("read", &self.path, error),
            }
        })
    }

    /// Fails if the file was written since it was opened, since we may have read parts of both versions.
    pub fn check_unchanged(&self) -> Result<()> {
        let now = self.file.metadata().map_err(|error| failed("read", &self.path, error))?;
        let version = |it: &fs::Metadata| (it.len(), it.modified().ok());
        if version(&now) == version(&self.opened) {
            return Ok(());
        }
        Err(invalid(&self.path, "changed while it was being read"))
    }
}

/// Reads the header's length from a file's first bytes, or says what the file is instead.
fn header_length(start: &[u8], size: u64) -> Result<u64, String> {
    let split = start.split_first_chunk().map(|(first, rest)| (u64::from_le_bytes(*first), rest));
    let is_json = |rest: &[u8]| rest.trim_ascii_start().first().is_none_or(|&byte| byte == b'{');
    // A valid length can start with the same bytes as another format, so it is tried first.
    let why = match (split, start) {
        (Some((length, rest)), _) if length <= MAX_HEADER && is_json(rest) => {
            if length <= size - LENGTH_BYTES {
                return Ok(length);
            }
            format!("is truncated: its header alone should have {length} bytes, and it has {size}")
        }
        _ if start.starts_with(LFS_POINTER) => {
            "is a Git LFS pointer, and not the weights: run `git lfs pull`".into()
        }
        (_, [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..]) => {
            "is a pickle or a zip archive, as torch.save writes. GpuMat reads no pickles, since \
             they can run code: convert it with safetensors.torch.save_file"
                .into()
        }
        (_, [b'G', b'G', b'U', b'F', ..]) => "is a GGUF file, and not a safetensors file".into(),
        (None, _) => format!("is truncated: it has only {size} bytes"),
        (Some((length, rest)), _) if rest.starts_with(b"{") => {
            format!("claims a header of {length} bytes, and the format's limit is {MAX_HEADER}")
        }
        _ => "is not a safetensors file: it does not start with a length and a JSON header".into(),
    };
    Err(why)
}

//! Writes mats to a safetensors file, which appears whole or not at all.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io::{BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use gpu_mat_core::{Mat, Node, Reason, Result};
use safetensors::tensor::{Metadata, TensorInfo};

use crate::shard::{MAX_HEADER, failed};
use crate::types;

const CHUNK: u64 = 16 << 20;

/// Writes a temporary file beside `path`, and renames it once it is on the disk. If `is_wanted`
/// turns false before that, the save is given up. The names must differ.
pub fn save(
    node: &Node,
    path: &Path,
    mut tensors: Vec<(&str, &Mat)>,
    metadata: HashMap<String, String>,
    is_wanted: impl Fn() -> bool,
) -> Result<()> {
    // With the widest elements first, every tensor is aligned in the file.
    tensors.sort_by_key(|&(name, mat)| (Reverse(mat.layout.dtype().size()), name));
    let header = header(&tensors, metadata)?;
    let unwritable = |error| failed("write", path, error);
    let go_on = || is_wanted().then_some(()).ok_or(Reason::Timeout.because("the caller has gone"));
    let folder = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let temporary = tempfile::Builder::new()
        .prefix(".gpu_mat-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)
        .map_err(unwritable)?;
    if let Ok(old) = fs::metadata(path) {
        temporary.as_file().set_permissions(old.permissions()).map_err(unwritable)?;
    }

    let mut file = BufWriter::new(temporary.as_file());
    file.write_all(&(header.len() as u64).to_le_bytes()).map_err(unwritable)?;
    file.write_all(&header).map_err(unwritable)?;
    let mut chunk = Box::new_uninit_slice(CHUNK as usize);
    for (_, mat) in tensors {
        for first in (0..mat.layout.bytes()).step_by(CHUNK as usize) {
            go_on()?;
            let out = &mut chunk[..CHUNK.min(mat.layout.bytes() - first) as usize];
            node.read(mat, first, out, None)?;
            // SAFETY: `read` has filled all of `out`.
            let bytes = unsafe { std::slice::from_raw_parts(out.as_ptr().cast(), out.len()) };
            file.write_all(bytes).map_err(unwritable)?;
        }
    }
    file.into_inner().map_err(|it| it.into_error()).and_then(File::sync_all).map_err(unwritable)?;
    go_on()?;
    temporary.persist(path).map_err(|it| unwritable(it.error))?;
    // This makes the rename last through a power cut. Some file systems cannot sync a folder.
    let _ = File::open(folder).and_then(|it| it.sync_all());
    Ok(())
}

fn header(tensors: &[(&str, &Mat)], metadata: HashMap<String, String>) -> Result<Vec<u8>> {
    let malformed = |why: String| Reason::Argument.because(why);
    let (mut infos, mut end) = (Vec::new(), 0usize);
    for &(name, mat) in tensors {
        mat.check()?;
        let dtype = types::theirs(mat.layout.dtype()).ok_or_else(|| {
            let dtype = mat.layout.dtype().python_name();
            malformed(format!("{name:?} is {dtype}, a type that safetensors files cannot have"))
        })?;
        let shape = mat.layout.shape().iter().map(|&length| length as usize).collect();
        let data_offsets = (end, end.saturating_add(mat.layout.bytes() as usize));
        end = data_offsets.1;
        infos.push((name.to_owned(), TensorInfo { dtype, shape, data_offsets }));
    }
    let header = Metadata::new((!metadata.is_empty()).then_some(metadata), infos)
        .map_err(|error| malformed(error.to_string()))?;
    let mut json = serde_json::to_vec(&header).map_err(|error| malformed(error.to_string()))?;
    json.resize(json.len().next_multiple_of(8), b' ');
    if json.len() as u64 > MAX_HEADER {
        let why =
            format!("the header would have {} bytes, and the limit is {MAX_HEADER}", json.len());
        return Err(Reason::Limit.because(why));
    }
    Ok(json)
}

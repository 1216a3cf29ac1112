//! Finds the files and the tensors that a path stands for.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{BufReader, Read};
use std::path::{Component, Path, PathBuf};

use gpu_mat_core::{DType, Error, Reason, Result};
use safetensors::tensor::TensorInfo;
use serde::Deserialize;

use crate::shard::{MAX_HEADER, Shard, failed, invalid, open_regular};
use crate::types;

const FILE: &str = ".safetensors";
const INDEX: &str = ".safetensors.index.json";
const USUAL_NAMES: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];

/// The headers of one file, or of the shards that an index names.
#[derive(Default)]
pub struct Checkpoint {
    pub(crate) shards: Vec<Shard>,
    /// In the order of the files and of their data.
    pub tensors: Vec<Tensor>,
    /// That of all the shards. The first to have a key decides its value.
    pub metadata: BTreeMap<String, String>,
}

/// One tensor of a checkpoint.
pub struct Tensor {
    /// Its name in the header.
    pub name: String,
    pub(crate) shard: usize,
    pub(crate) info: TensorInfo,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Tensor {
    /// Its element type, or else the format's name for a type that we lack.
    pub fn dtype(&self) -> Result<DType, String> {
        types::ours(self.info.dtype).ok_or_else(|| self.info.dtype.to_string())
    }

    /// The length of each axis.
    pub fn shape(&self) -> Vec<u64> {
        self.info.shape.iter().map(|&length| length as u64).collect()
    }
}

impl Checkpoint {
    /// Opens a file, an index or a folder. With `only`, shards without those tensors are not opened.
    pub fn open(path: &Path, only: Option<&[String]>) -> Result<Self> {
        let path = if path.is_dir() { find_in(&snapshot(path))? } else { path.into() };
        let (mut checkpoint, only) = (Self::default(), only.map(BTreeSet::from_iter));
        if path.extension().is_none_or(|it| it != "json") {
            checkpoint.add(&path, only, |name| no_tensor(&path, name))?;
        } else {
            let index = read_index(&path)?.weight_map;
            let mut shards = BTreeMap::<_, BTreeSet<_>>::new();
            for name in only.unwrap_or_else(|| index.keys().collect()) {
                let file = index.get(name).ok_or_else(|| no_tensor(&path, name))?;
                shards.entry(file).or_default().insert(name);
            }
            for (file, names) in shards {
                let shard = shard_path(&path, file)?;
                checkpoint.add(&shard, Some(names), |name| {
                    invalid(&shard, format!("lacks {name:?}, which its index says that it has"))
                })?;
            }
        }
        checkpoint.tensors.sort_by_key(|it| (it.shard, it.info.data_offsets));
        Ok(checkpoint)
    }

    fn add(
        &mut self,
        path: &Path,
        names: Option<BTreeSet<&String>>,
        missing: impl Fn(&str) -> Error,
    ) -> Result<()> {
        let (shard, header) = Shard::open(path)?;
        let names =
            names.map_or_else(|| header.offset_keys(), |it| it.into_iter().cloned().collect());
        for name in names {
            let info = header.info(&name).ok_or_else(|| missing(&name))?.clone();
            self.tensors.push(Tensor { name, shard: self.shards.len(), info });
        }
        for (key, value) in header.metadata().iter().flatten() {
            self.metadata.entry(key.clone()).or_insert_with(|| value.clone());
        }
        self.shards.push(shard);
        Ok(())
    }
}

fn no_tensor(path: &Path, name: &str) -> Error {
    Reason::NotFound.because(format!("{} has no tensor {name:?}", path.display()))
}

/// For a model's folder in the Hugging Face cache, the snapshot of its main branch.
fn snapshot(folder: &Path) -> PathBuf {
    let mut commit = String::new();
    if let Ok((file, _)) = open_regular(&folder.join("refs/main"))
        && file.take(128).read_to_string(&mut commit).is_ok()
        && commit.trim().bytes().all(|byte| byte.is_ascii_hexdigit())
    {
        return folder.join("snapshots").join(commit.trim());
    }
    folder.into()
}

/// The folder's one file or index. It never picks among several, unless one has the usual name.
fn find_in(folder: &Path) -> Result<PathBuf> {
    let entries = fs::read_dir(folder).map_err(|error| failed("read", folder, error))?;
    let names: BTreeSet<_> =
        entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
    let ending = |end| names.iter().map(String::as_str).filter(|it| it.ends_with(end)).collect();
    let indexes: Vec<_> = names.iter().map(String::as_str).filter(|it| is_index(it)).collect();
    let files: Vec<_> = ending(FILE);
    let usual = USUAL_NAMES.into_iter().find(|&name| names.contains(name));
    let why = match (usual, &indexes[..], &files[..]) {
        (Some(name), ..) | (_, &[name], _) => return Ok(folder.join(name)),
        (_, [], [first, ..]) if first.contains("-of-0") => {
            format!("has shards such as {first}, but not their index, *{INDEX}")
        }
        (_, [], [name]) => return Ok(folder.join(name)),
        (_, [], []) if [".bin", ".pt", ".pth"].iter().any(|end| !ending(end).is_empty()) => {
            format!(
                "has no {FILE} file, and GpuMat does not read pickles such as .bin or .pt files"
            )
        }
        (_, [], []) => format!("has no {FILE} file"),
        (_, [], several) | (_, several, _) => {
            format!("has several checkpoints, so name one of them: {:.400}", several.join(", "))
        }
    };
    Err(Reason::NotFound.because(format!("{} {why}", folder.display())))
}

/// Transformers puts a variant, such as `fp16`, before the last dot. Diffusers once put it earlier.
fn is_index(name: &str) -> bool {
    let parts: Vec<_> = name.split('.').skip_while(|&it| it != "safetensors").skip(1).collect();
    matches!(parts[..], ["index", "json"] | ["index", _, "json"] | [_, "index", "json"])
}

fn read_index(path: &Path) -> Result<Index> {
    let (file, _) = open_regular(path)?;
    serde_json::from_reader(BufReader::new(file.take(MAX_HEADER))).map_err(|error| {
        invalid(path, format!("is not an index of shards: {:.400}", error.to_string()))
    })
}

/// An index comes from a download, so it may name only files in its own folder or below. Those can
/// be links, as they are in the Hugging Face cache.
fn shard_path(index: &Path, name: &str) -> Result<PathBuf> {
    if !Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) {
        return Err(invalid(index, format!("names a shard outside its folder: {name:?}")));
    }
    let path = index.with_file_name(name);
    if path.try_exists().is_ok_and(|exists| !exists) {
        let why = format!("the shard {name:?} is missing, which {} names", index.display());
        return Err(Reason::NotFound.because(why));
    }
    Ok(path)
}

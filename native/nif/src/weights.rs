//! Loading and saving safetensors files.
//!
//! A load is several calls, so that Elixir can allocate with its usual retries and report progress,
//! and so that the work stops when the caller exits: `plan_weights`, then `read_weights` for each
//! part, then `close_weights`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use gpu_mat_core::{Mat, Promise, Reason, Result, WORKERS};
use gpu_mat_weights::{Checkpoint, Plan, Tensor};
use parking_lot::Mutex;
use rustler::{Binary, Encoder, Env, NifMap, OwnedEnv, Resource, ResourceArc, Term};

use crate::call::{Orphan, checked, later};
use crate::lists::with_list;
use crate::resource;
use crate::runtime::node;
use crate::terms::{IntoTerm, argument, kind, map, tuple};

/// A plan and its open files, until `close_weights`.
struct Loading(Mutex<Option<Arc<Plan>>>);

#[rustler::resource_impl]
impl Resource for Loading {}

impl Drop for Loading {
    fn drop(&mut self) {
        // Closing a file can block.
        if let Some(plan) = self.0.get_mut().take() {
            WORKERS.run(move || drop(plan));
        }
    }
}

/// `{loading, [{bytes, [{name, layout}]}]}`
impl IntoTerm for Plan {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        let packs = self.packs.iter().map(|pack| {
            let tensors = pack.tensors.iter().map(|(name, layout)| (name, layout.into_term(env)));
            (pack.bytes, tensors.collect::<Vec<_>>()).encode(env)
        });
        let packs: Vec<_> = packs.collect();
        (ResourceArc::new(Loading(Mutex::new(Some(Arc::new(self))))), packs).encode(env)
    }
}

/// `{[{name, type, axes}], [{key, value}]}`
impl IntoTerm for Checkpoint {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        let describe = |tensor: &Tensor| {
            let dtype = match tensor.dtype() {
                Ok(dtype) => (kind(env, dtype), dtype.bits()).encode(env),
                Err(name) => name.encode(env),
            };
            (&tensor.name, map(env, &[("type", dtype), ("shape", tuple(env, &tensor.shape()))]))
                .encode(env)
        };
        let tensors: Vec<_> = self.tensors.iter().map(describe).collect();
        let metadata = Vec::from_iter(self.metadata);
        map(env, &[("tensors", tensors.encode(env)), ("metadata", metadata.encode(env))])
    }
}

fn path(bytes: Binary<'_>) -> PathBuf {
    OsStr::from_bytes(&bytes).into()
}

fn text(term: Term<'_>) -> Result<String> {
    argument(term, "names and metadata to be UTF-8 strings")
}

#[rustler::nif]
fn describe_weights<'a>(tag: Term<'a>, place: Binary<'a>) -> Term<'a> {
    let path = path(place);
    later(tag, move || Checkpoint::open(&path, None))
}

/// Plans for every tensor if `all`, and otherwise for `names`.
#[rustler::nif]
fn plan_weights<'a>(tag: Term<'a>, place: Binary<'a>, all: bool, names: Term<'a>) -> Term<'a> {
    let path = path(place);
    with_list((tag, Orphan::Drop), names, text, move |names, wait| {
        wait.allowed()?;
        Plan::new(Checkpoint::open(&path, (!all).then_some(names))?).map(Promise::ready)
    })
}

/// Bytes of one of a plan's packs.
#[derive(NifMap)]
struct Part {
    pack: usize,
    from: u64,
    to: u64,
}

#[rustler::nif]
fn read_weights<'a>(
    tag: Term<'a>,
    loading: ResourceArc<Loading>,
    part: Part,
    dst: Term<'a>,
) -> Term<'a> {
    checked(tag.get_env(), || {
        let plan =
            loading.0.lock().clone().ok_or(Reason::Released.because("the load has ended"))?;
        let dst = resource::reference(dst)?;
        Ok(later(tag, move || plan.read(node(), part.pack, &dst, part.from..part.to)))
    })
}

/// Fails if a file has changed since the plan was made.
#[rustler::nif]
fn close_weights(tag: Term<'_>, loading: ResourceArc<Loading>) -> Term<'_> {
    later(tag, move || {
        let plan = loading.0.lock().take();
        plan.map_or(Ok(()), |plan| plan.check_unchanged())
    })
}

enum Saved {
    Tensor(Mat),
    Metadata(String),
}

/// `{name, mat}` or `{key, text}`
fn saved(term: Term<'_>) -> Result<(String, Saved)> {
    let (name, value): (Term, Term) = argument(term, "a name and a value")?;
    let value = match value.is_binary() {
        true => Saved::Metadata(text(value)?),
        false => Saved::Tensor(resource::mat(value)?),
    };
    Ok((text(name)?, value))
}

#[rustler::nif]
fn save_weights<'a>(tag: Term<'a>, place: Binary<'a>, items: Term<'a>) -> Term<'a> {
    let (path, caller) = (path(place), tag.get_env().pid());
    with_list((tag, Orphan::Drop), items, saved, move |items, wait| {
        wait.allowed()?;
        let (mut tensors, mut metadata) = (Vec::new(), Vec::new());
        for (name, value) in items {
            match value {
                Saved::Tensor(mat) => tensors.push((name.as_str(), mat)),
                Saved::Metadata(text) => metadata.push((name.clone(), text.clone())),
            }
        }
        let env = OwnedEnv::new();
        let is_wanted = || env.run(|env| env.is_process_alive(caller));
        gpu_mat_weights::save(node(), &path, tensors, metadata.into_iter().collect(), is_wanted)
            .map(Promise::ready)
    })
}

//! Decodes picture files of any format, reads their headers, and encodes JPEGs.

use std::sync::Arc;

use gpu_mat_core::{Result, WORKERS};
use gpu_mat_imaging::decode::{self, Admission, Backend, Client, Decoded, Decoding, Info, Input};
use gpu_mat_imaging::{Encoding, Mode, jpeg};
use parking_lot::Mutex;
use rustler::{Atom, Binary, Encoder, Env, NifMap, NifUnitEnum, OwnedBinary, OwnedEnv, Term};

use crate::buffers::filled_binary;
use crate::call::{Caller, checked, later, later_from};
use crate::resource::{self, Maker};
use crate::runtime::node;
use crate::streams;
use crate::terms::{self, IntoTerm, Plain, argument};

#[derive(NifUnitEnum)]
enum ModeName {
    Rgb,
    Bgr,
    Gray,
}

#[derive(NifUnitEnum)]
enum BackendName {
    Auto,
    Cuda,
    Hardware,
    Hybrid,
    Cpu,
}

#[derive(NifMap)]
struct Options<'a> {
    only_jpeg: bool,
    mode: ModeName,
    orient: bool,
    max_pixels: u64,
    backend: BackendName,
    device: Term<'a>,
    memory: Atom,
    label: Option<Binary<'a>>,
}

impl From<ModeName> for Mode {
    fn from(name: ModeName) -> Self {
        match name {
            ModeName::Rgb => Self::Rgb,
            ModeName::Bgr => Self::Bgr,
            ModeName::Gray => Self::Gray,
        }
    }
}

/// A binary's bytes, without a copy.
struct Lent {
    start: usize,
    len: usize,
    _env: Arc<Mutex<OwnedEnv>>,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the binary is in the environment, which is never cleared and does not move its terms.
        unsafe { std::slice::from_raw_parts(self.start as *const u8, self.len) }
    }
}

type Edges = (u32, u32, u32, u32);

struct Waiting(Caller);

impl Client for Waiting {
    fn is_gone(&self) -> bool {
        self.0.is_gone()
    }

    fn deliver(self: Box<Self>, results: Vec<Result<Decoded>>) {
        self.0.reply(Ok(results));
    }
}

/// Each input is `{binary, into, window}`. Gives a result for each.
#[rustler::nif]
fn picture_decode<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    inputs: Term<'a>,
    options: Options<'a>,
    stream: Term<'a>,
) -> Term<'a> {
    checked(env, || {
        let how = Decoding {
            only_jpeg: options.only_jpeg,
            mode: options.mode.into(),
            orient: options.orient,
            max_pixels: options.max_pixels,
            backend: match options.backend {
                BackendName::Auto => None,
                BackendName::Cuda => Some(Backend::Cuda),
                BackendName::Hardware => Some(Backend::Hardware),
                BackendName::Hybrid => Some(Backend::Hybrid),
                BackendName::Cpu => Some(Backend::Cpu),
            },
            device: terms::device(options.device)?,
            memory: terms::memory(options.memory),
            note: Some(Maker::note(env.pid(), options.label.map(|label| label.to_vec()))),
            stream: streams::decode(stream)?,
        };
        let admission = Admission::new(inputs.list_length().unwrap_or(0))?;
        let (kept, (caller, pending)) = (OwnedEnv::new(), Caller::new(tag));
        let (saved, kept) = (kept.save(inputs), Arc::new(Mutex::new(kept)));
        WORKERS.run(move || {
            if caller.is_gone() {
                return;
            }
            let lend = |(binary, into, window): (Binary, Term, Option<Edges>)| {
                let bytes = Box::new(Lent {
                    start: binary.as_ptr() as usize,
                    len: binary.len(),
                    _env: kept.clone(),
                });
                let into = terms::present(into).map(resource::mat).transpose()?;
                Ok(Input { bytes, into, window: window.map(Into::into) })
            };
            let inputs: Result<Vec<_>> = kept.lock().run(|env| {
                argument::<Vec<_>>(saved.load(env), "binaries")?.into_iter().map(lend).collect()
            });
            drop(kept);
            match inputs {
                Ok(inputs) => decode::decode(node(), admission, inputs, how, Waiting(caller)),
                Err(error) => caller.reply::<()>(Err(error)),
            }
        });
        Ok(pending)
    })
}

/// `{{made, layout} | nil, why_on_the_cpu | nil}`
impl IntoTerm for Decoded {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        let mat = self.mat.map(|mat| (mat.reference.into_term(env), (&mat.layout).into_term(env)));
        (mat, self.fallback.map(|why| why.to_string())).encode(env)
    }
}

/// Gives a result for each file.
#[rustler::nif]
fn picture_info<'a>(tag: Term<'a>, files: Term<'a>, only_jpeg: bool) -> Term<'a> {
    later_from(tag, files, move |files| {
        let files: Vec<Binary> = argument(files, "binaries")?;
        Ok(files.iter().map(|file| Info::of(file, only_jpeg)).collect::<Vec<_>>())
    })
}

impl IntoTerm for Info {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        let atom = |name: &str| Atom::from_str(env, &name.to_lowercase()).expect("a short name");
        let jpeg = self.jpeg.as_ref().map(|header| {
            let fields = [
                ("color", atom(&format!("{:?}", header.colour)).encode(env)),
                ("sampling", header.sampling.encode(env)),
                ("progressive", header.is_progressive().encode(env)),
            ];
            terms::map(env, &fields)
        });
        let [height, width] = self.upright();
        let fields = [
            ("format", atom(self.format.name()).encode(env)),
            ("height", height.encode(env)),
            ("width", width.encode(env)),
            ("orientation", self.orientation.encode(env)),
            ("jpeg", jpeg.encode(env)),
        ];
        terms::map(env, &fields)
    }
}

fn binary(bytes: &[u8]) -> Result<OwnedBinary> {
    filled_binary(bytes.len() as u64, |out| {
        out.iter_mut().zip(bytes).for_each(|(out, &byte)| _ = out.write(byte));
        Ok(())
    })
}

#[rustler::nif]
fn png_encode<'a>(env: Env<'a>, tag: Term<'a>, mat: Term<'a>, stream: Term<'a>) -> Term<'a> {
    checked(env, || {
        let (mat, stream) = (resource::mat(mat)?, streams::decode(stream)?);
        Ok(later(tag, move || binary(&gpu_mat_imaging::encode_png(node(), &mat, stream.as_ref())?)))
    })
}

#[derive(NifMap)]
struct EncodingOptions {
    mode: ModeName,
    quality: u8,
    subsample: bool,
}

/// `{binary, why_on_the_cpu | nil}`
#[rustler::nif]
fn jpeg_encode<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    mat: Term<'a>,
    options: EncodingOptions,
    stream: Term<'a>,
) -> Term<'a> {
    let EncodingOptions { mode, quality, subsample } = options;
    checked(env, || {
        let (mat, stream) = (resource::mat(mat)?, streams::decode(stream)?);
        Ok(later(tag, move || {
            let (bytes, why) = jpeg::encode(
                node(),
                &mat,
                Encoding { mode: mode.into(), quality, subsample },
                stream.as_ref(),
            )?;
            Ok((binary(&bytes)?, Plain(why.map(|why| why.to_string()))))
        }))
    })
}

#[rustler::nif]
fn jpeg_counts(env: Env<'_>) -> Term<'_> {
    let all = [
        ("cuda", Backend::Cuda),
        ("hardware", Backend::Hardware),
        ("hybrid", Backend::Hybrid),
        ("cpu", Backend::Cpu),
    ];
    terms::map(env, &all.map(|(name, backend)| (name, backend.count().encode(env))))
}

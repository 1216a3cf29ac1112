//! The native side of `GpuMat.Image.decode`, for files other than JPEGs.

use std::sync::Arc;

use gpu_mat_core::{Error, Mat, Result};
use gpu_mat_imaging::formats::{self, Decoding, Job};
use gpu_mat_imaging::jpeg::Mode;
use parking_lot::Mutex;
use rustler::{Atom, Binary, Env, NifTuple, NifUnitEnum, OwnedEnv, Term};

use crate::call::{Caller, checked, now};
use crate::resource::{self, Maker};
use crate::runtime::node;
use crate::streams;
use crate::terms::{self, argument};

#[derive(NifUnitEnum)]
enum ModeName {
    Rgb,
    Bgr,
    Gray,
}

#[derive(NifTuple)]
struct Options<'a> {
    mode: ModeName,
    orient: bool,
    max_pixels: u64,
    on_cpu: bool,
    device: Term<'a>,
    memory: Atom,
    label: Option<Binary<'a>>,
}

/// What a call's jobs share.
struct Call {
    /// `None` once it has been answered.
    caller: Option<Caller>,
    results: Vec<Result<Option<Mat>>>,
    unfinished: usize,
}

impl Call {
    fn is_abandoned(&self) -> bool {
        self.caller.as_ref().is_none_or(Caller::is_gone)
    }

    /// Keeps a result, and answers the caller if it was the last.
    fn finish(&mut self, index: usize, result: Result<Option<Mat>>) {
        self.results[index] = result;
        self.unfinished -= 1;
        if let Some(caller) = self.caller.take_if(|_| self.unfinished == 0) {
            let parts = |mat: Option<Mat>| mat.map(|mat| (mat.reference, mat.layout));
            caller.reply(Ok(self.results.drain(..).map(|it| it.map(parts)).collect::<Vec<_>>()));
        }
    }
}

/// Each input is `{binary, into}`. Gives a result for each: `{made, layout}`, or nil if it had `into`.
#[rustler::nif]
fn picture_decode<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    inputs: Vec<Term<'a>>,
    options: Options<'a>,
    stream: Term<'a>,
) -> Term<'a> {
    if inputs.is_empty() {
        return now(env, || Ok(Vec::<()>::new()));
    }
    checked(env, || {
        let how = Arc::new(Decoding {
            mode: match options.mode {
                ModeName::Rgb => Mode::Rgb,
                ModeName::Bgr => Mode::Bgr,
                ModeName::Gray => Mode::Gray,
            },
            orient: options.orient,
            max_pixels: options.max_pixels,
            on_cpu: options.on_cpu,
            device: terms::device(options.device)?,
            memory: terms::memory(options.memory),
            note: Some(Maker::note(env.pid(), options.label.map(|label| label.to_vec()))),
            stream: streams::decode(stream)?,
        });
        let mut answer = tag;
        formats::enqueue(inputs.len(), || {
            let (caller, pending) = Caller::new(tag);
            answer = pending;
            let results = inputs.iter().map(|_| Err(Error::panicked())).collect();
            let call = Call { caller: Some(caller), results, unfinished: inputs.len() };
            let call = Arc::new(Mutex::new(call));
            let job = |(index, &input)| job(call.clone(), index, input, how.clone());
            inputs.iter().enumerate().map(job).collect()
        })?;
        Ok(answer)
    })
}

/// Keeps the input's binary without copying it. The job does nothing if its caller has exited.
fn job(call: Arc<Mutex<Call>>, index: usize, input: Term<'_>, how: Arc<Decoding>) -> Job {
    let kept = OwnedEnv::new();
    let saved = kept.save(input);
    Box::new(move || {
        if call.lock().is_abandoned() {
            return;
        }
        let result = kept.run(|env| {
            let (binary, into): (Binary, Term) = argument(saved.load(env), "a binary")?;
            let into = terms::present(into).map(resource::mat).transpose()?;
            formats::decode(node(), &binary, into.as_ref(), &how)
        });
        drop(kept);
        call.lock().finish(index, result);
    })
}

//! The native side of `GpuMat.CudaStream`: making, borrowing and waiting for CUDA streams.

use gpu_mat_core::{Reason, Result, Stream};
use rustler::{Encoder, Env, Resource, ResourceArc, Term};

use crate::call::{checked, later, now};
use crate::terms::{self, IntoTerm, Plain};

/// Collecting it only queues work for the core's threads, so it never blocks a scheduler.
struct StreamResource(Stream);

#[rustler::resource_impl]
impl Resource for StreamResource {}

/// `{resource, device}`
impl IntoTerm for Stream {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        let device = self.device().into_term(env);
        (ResourceArc::new(StreamResource(self)), device).encode(env)
    }
}

/// A resource or nil.
pub fn decode(term: Term<'_>) -> Result<Option<Stream>> {
    terms::present(term).map(stream).transpose()
}

fn stream(term: Term<'_>) -> Result<Stream> {
    let elsewhere =
        |_| Reason::WrongNode.because("the stream belongs to another node: make one here");
    term.decode::<&StreamResource>().map(|resource| resource.0.clone()).map_err(elsewhere)
}

#[rustler::nif]
fn stream_new<'a>(env: Env<'a>, tag: Term<'a>, device: Term<'a>) -> Term<'a> {
    checked(env, || terms::device(device).map(|device| later(tag, move || Stream::new(device))))
}

#[rustler::nif]
fn stream_borrow<'a>(env: Env<'a>, tag: Term<'a>, address: u64, device: Term<'a>) -> Term<'a> {
    checked(env, || {
        let device = terms::present(device).map(terms::device).transpose()?;
        // SAFETY: `GpuMat.CudaStream.from_pointer/2` passes the contract on to its caller.
        Ok(later(tag, move || unsafe { Stream::borrow(address, device) }))
    })
}

#[rustler::nif]
fn stream_address<'a>(env: Env<'a>, resource: Term<'a>) -> Term<'a> {
    now(env, || stream(resource).map(|stream| Plain(stream.address())))
}

#[rustler::nif]
fn stream_synchronize<'a>(env: Env<'a>, tag: Term<'a>, resource: Term<'a>) -> Term<'a> {
    checked(env, || stream(resource).map(|stream| later(tag, move || stream.synchronize())))
}

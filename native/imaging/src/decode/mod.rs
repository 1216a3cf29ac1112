//! Decodes picture files of any format into mats.
//!
//! A `call` reads each file's `info` and makes a `job` of it. The `scheduler` queues the jobs and
//! gives them to a back end: JPEGs to a GPU in batches, and everything else to the `cpu`. While a
//! JPEG is decoded, other threads verify that it is complete, and its pixels are handed over only
//! if it is.

mod admission;
mod backend;
mod balance;
mod call;
mod cpu;
mod info;
mod job;
mod orientation;
mod scheduler;

pub use admission::Admission;
pub use backend::Backend;
use call::Call;
pub use call::{Client, Decoded, Decoding, Input};
pub use info::Info;
use job::Job;

/// Decodes each file, and gives the client all the results. Some of that may happen on this
/// thread, and it may serve other calls too before it returns.
pub fn decode(
    node: &'static gpu_mat_core::Node,
    admission: Admission,
    inputs: Vec<Input>,
    how: Decoding,
    client: impl Client,
) {
    let call = Call::new(node, admission, inputs.len(), how, Box::new(client));
    let jobs = inputs.into_iter().enumerate().filter_map(|(index, input)| {
        Job::new(&call, index, input).map_err(|error| call.answer(index, Err(error))).ok()
    });
    let jobs = jobs.collect();
    drop(call);
    scheduler::start(jobs);
}

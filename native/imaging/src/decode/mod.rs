//! Decodes picture files of any format into mats.
//!
//! A `call` reads each file's `info` and makes a `job` of it. The `scheduler` queues the jobs and
//! gives them to a back end: our `cuda` kernels, the GPU's `hardware` engines, or the `cpu`.

mod admission;
mod backend;
mod balance;
mod call;
mod cpu;
mod cuda;
mod hardware;
mod info;
mod job;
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

//! The entry point for decoding: makes a job of each of a call's files, and schedules them.

use gpu_mat_core::Node;

use super::admission::Admission;
use super::job::{Call, Client, Decoding, Input, Job};
use super::scheduler;

/// Decodes each JPEG, and gives the client all the results. Some of that may happen on this
/// thread, and it may serve other calls too before it returns.
pub fn decode(
    node: &'static Node,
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

//! GpuMat's core as a NIF: terms in, terms out. `GpuMat.Native` lists the functions.
//!
//! Every function runs on a normal scheduler and returns within microseconds. What may take
//! longer goes to the core's threads, which answer by message: see `call`.

mod batches;
mod brief;
mod buffers;
mod call;
mod cell;
mod channel;
mod events;
mod handles;
mod imaging;
mod lists;
mod message;
mod pictures;
mod pointers;
mod report;
mod resource;
mod runtime;
mod streams;
mod subscription;
mod terms;
mod values;
mod watches;
mod weights;

use rustler::{Env, Term};

fn load(_env: Env, _info: Term) -> bool {
    runtime::start(|node| {
        node.on_collect(events::ask_to_collect);
        node.on_event(events::relay);
    })
    .inspect_err(|error| eprintln!("GpuMat cannot start: {error}"))
    .is_ok()
}

rustler::init!("Elixir.GpuMat.Native", load = load);

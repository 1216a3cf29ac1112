//! GpuMat's core as a NIF: terms in, terms out. `GpuMat.Native` lists the functions.
//!
//! Every function runs on a normal scheduler and returns within microseconds. What may take
//! longer goes to the core's threads, which answer by message: see `call`.

mod buffers;
mod call;
mod channel;
mod events;
mod handles;
mod imaging;
mod jpeg;
mod pointers;
mod report;
mod resource;
mod streams;
mod terms;
mod watches;

use gpu_mat_core::{Limits, Node};
use once_cell::sync::OnceCell;
use rustler::{Env, Term};

static NODE: OnceCell<&'static Node> = OnceCell::new();

fn node() -> &'static Node {
    NODE.get().expect("set when the library is loaded")
}

fn load(_env: Env, _info: Term) -> bool {
    let start = || {
        Node::start(Limits::default()).inspect(|node| {
            node.on_collect(events::ask_to_collect);
            node.on_event(events::relay);
        })
    };
    NODE.get_or_try_init(start)
        .inspect_err(|error| eprintln!("GpuMat cannot start: {error}"))
        .is_ok()
}

rustler::init!("Elixir.GpuMat.Native", load = load);

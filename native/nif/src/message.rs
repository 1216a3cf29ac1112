//! Functions that write terms as messages, and read them back.

mod bare;
mod read;
mod write;

use rustler::{Env, Term};

use crate::call::later_with;
use crate::terms::Plain;

mod atoms {
    rustler::atoms! {
        __struct__, access, bytes, done, improper, integer, limit, more, pairs, shape, token, value,
        type_ = "type",
        handle = "Elixir.GpuMat.Handle",
        mat = "Elixir.GpuMat",
        tensor = "Elixir.Nx.Tensor",
    }
}

/// Counts work as a share of a time slice, which is about this many values.
fn charge(env: Env<'_>, values: usize) {
    rustler::schedule::consume_timeslice(env, (values / 200).clamp(1, 100) as i32);
}

#[rustler::nif]
fn is_utf8<'a>(tag: Term<'a>, binary: Term<'a>) -> Term<'a> {
    later_with(tag, binary, |bytes| Ok(Plain(gpu_mat_message::text(bytes).is_some())))
}

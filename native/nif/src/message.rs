//! Functions that write terms as messages, and read them back.

mod bare;
mod read;
mod write;

use rustler::{Binary, Term};

use crate::brief;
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

#[rustler::nif]
fn is_utf8<'a>(tag: Term<'a>, binary: Term<'a>) -> Term<'a> {
    let is_brief = Binary::from_term(binary).is_ok_and(|it| brief::to_read(&it));
    brief::or_later_with((tag, binary), is_brief, |bytes| {
        Ok(Plain(gpu_mat_message::text(bytes).is_some()))
    })
}

//! A place for one term, which can be replaced, and which is freed when no process refers to it.

use parking_lot::Mutex;
use rustler::env::SavedTerm;
use rustler::{Encoder, Env, OwnedEnv, Resource, ResourceArc, Term};

struct Cell(Mutex<(OwnedEnv, SavedTerm)>);

#[rustler::resource_impl]
impl Resource for Cell {}

fn save(term: Term<'_>) -> (OwnedEnv, SavedTerm) {
    let env = OwnedEnv::new();
    let saved = env.save(term);
    (env, saved)
}

#[rustler::nif]
fn cell_new(term: Term<'_>) -> Term<'_> {
    ResourceArc::new(Cell(Mutex::new(save(term)))).encode(term.get_env())
}

/// Nil for a term that is no cell of this node.
#[rustler::nif]
fn cell_get<'a>(env: Env<'a>, cell: Term<'a>) -> Term<'a> {
    let get = |cell: ResourceArc<Cell>| {
        let (owned, saved) = &*cell.0.lock();
        owned.run(|inside| saved.load(inside).in_env(env))
    };
    cell.decode().ok().map(get).encode(env)
}

/// Gives the term that the cell had.
#[rustler::nif]
fn cell_swap<'a>(env: Env<'a>, cell: ResourceArc<Cell>, term: Term<'a>) -> Term<'a> {
    let (owned, saved) = std::mem::replace(&mut *cell.0.lock(), save(term));
    owned.run(|inside| saved.load(inside).in_env(env))
}

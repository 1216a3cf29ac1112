//! Calls that take a list of any length.
//!
//! A short list is passed as it is, and decoded on the scheduler. Even copying a long one would
//! hold the scheduler for too long, so Elixir first passes it to `stage` a piece at a time, and a
//! worker decodes it.

use gpu_mat_core::{LONG_LIST, Promise, Result, Wait};
use parking_lot::Mutex;
use rustler::env::SavedTerm;
use rustler::{Encoder, Env, OwnedEnv, Resource, ResourceArc, Term};

use crate::call::{Orphan, checked, eventually};
use crate::terms::{IntoTerm, argument};

#[derive(Default)]
struct Staged(Mutex<Option<(OwnedEnv, Vec<SavedTerm>)>>);

#[rustler::resource_impl]
impl Resource for Staged {}

#[rustler::nif]
fn long_list() -> usize {
    LONG_LIST
}

/// Adds a piece to a staged list, or starts one.
#[rustler::nif]
fn stage<'a>(env: Env<'a>, piece: Term<'a>, staged: Option<ResourceArc<Staged>>) -> Term<'a> {
    rustler::schedule::consume_timeslice(env, 2);
    let staged = staged.unwrap_or_else(|| ResourceArc::new(Staged::default()));
    let mut contents = staged.0.lock();
    let (owned, pieces) = contents.get_or_insert_with(|| (OwnedEnv::new(), Vec::new()));
    pieces.push(owned.save(piece));
    staged.encode(env)
}

/// Like `eventually`, for a job on the items of a list or of a staged list.
pub fn with_list<'a, T: Send + 'static, R: IntoTerm + Send + 'static>(
    (tag, orphan): (Term<'a>, Orphan),
    list: Term<'a>,
    decode: fn(Term<'_>) -> Result<T>,
    job: impl Fn(&[T], Wait) -> Result<Promise<R>> + Send + 'static,
) -> Term<'a> {
    let decode_piece = move |piece: Term<'_>| -> Result<Vec<T>> {
        argument::<Vec<Term>>(piece, "a list")?.into_iter().map(decode).collect()
    };
    let Ok(staged) = list.decode::<ResourceArc<Staged>>() else {
        return checked(tag.get_env(), || {
            let items = decode_piece(list)?;
            Ok(eventually(tag, orphan, move |wait| job(&items, wait)))
        });
    };
    eventually(tag, orphan, move |wait| {
        wait.allowed()?;
        let mut items = Vec::new();
        if let Some((env, pieces)) = staged.0.lock().take() {
            for piece in pieces {
                items.extend(env.run(|env| decode_piece(piece.load(env)))?);
            }
        }
        job(&items, wait)
    })
}

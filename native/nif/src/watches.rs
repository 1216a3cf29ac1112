//! What `GpuMat.Sharing.Watcher` must remember across its restarts.

use std::collections::BTreeMap;

use gpu_mat_core::{Tag, unique_id};
use parking_lot::Mutex;
use rustler::types::atom::ok;
use rustler::{Atom, Binary, Env, Term};

use crate::terms::{IntoTerm, Plain};

/// The tag of each process that `GpuMat.Sharing.Watcher` monitors. Kept here because the handles that
/// carry these tags outlive the application.
static WATCHES: Mutex<BTreeMap<Vec<u8>, Tag>> = Mutex::new(BTreeMap::new());

#[rustler::nif]
fn watch_get(key: Binary<'_>) -> Option<Tag> {
    WATCHES.lock().get(key.as_slice()).copied()
}

#[rustler::nif]
fn watch_put(key: Binary<'_>) -> Tag {
    *WATCHES.lock().entry(key.to_vec()).or_insert_with(unique_id)
}

#[rustler::nif]
fn watch_delete(key: Binary<'_>, tag: Tag) -> Atom {
    let mut watches = WATCHES.lock();
    if watches.get(key.as_slice()) == Some(&tag) {
        watches.remove(key.as_slice());
    }
    ok()
}

/// The entry after `key`, or nil.
#[rustler::nif]
fn watch_next<'a>(env: Env<'a>, key: Binary<'a>) -> Term<'a> {
    use std::ops::Bound::{Excluded, Unbounded};
    let watches = WATCHES.lock();
    let next = watches.range::<[u8], _>((Excluded(key.as_slice()), Unbounded)).next();
    next.map(|(key, &tag)| (&key[..], Plain(tag))).into_term(env)
}

//! The one node of this BEAM, which every function of the library uses.

use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStringExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpu_mat_core::{Limits, Node, Result};
use once_cell::sync::OnceCell;

static NODE: OnceCell<&'static Node> = OnceCell::new();
static RELOADED: AtomicBool = AtomicBool::new(false);

/// Starts the node and runs `set_up` on it, unless an earlier load of the library has done so.
pub fn start(set_up: impl FnOnce(&'static Node)) -> Result<()> {
    gpu_mat_core::read_variables_with(variable);
    RELOADED.store(NODE.get().is_some(), Relaxed);
    NODE.get_or_try_init(|| Node::start(Limits::default()).inspect(|node| set_up(node))).map(drop)
}

/// Whether the module has been purged and loaded again. The VM has then made new resource types, and
/// the resources from before can no longer be read.
pub fn was_reloaded() -> bool {
    RELOADED.load(Relaxed)
}

pub fn node() -> &'static Node {
    NODE.get().expect("set when the library is loaded")
}

/// What `System.get_env` gives.
fn variable(name: &str) -> Option<OsString> {
    let (name, mut value) = (CString::new(name).ok()?, vec![0; 256]);
    loop {
        let mut len = value.len();
        // SAFETY: the name is a C string, and `value` has room for `len` bytes. Any thread may call it.
        let status = unsafe {
            rustler::sys::enif_getenv(name.as_ptr(), value.as_mut_ptr().cast(), &mut len)
        };
        match status {
            0 => return Some(OsString::from_vec(value[..len].to_vec())),
            1.. => value.resize(len + 1, 0),
            _ => return None,
        }
    }
}

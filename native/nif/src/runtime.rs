//! The one node of this BEAM, which every function of the library uses.

use gpu_mat_core::{Limits, Node, Result};
use once_cell::sync::OnceCell;

static NODE: OnceCell<&'static Node> = OnceCell::new();

/// Starts the node and runs `set_up` on it, unless an earlier load of the library has done so.
pub fn start(set_up: impl FnOnce(&'static Node)) -> Result<()> {
    NODE.get_or_try_init(|| Node::start(Limits::default()).inspect(|node| set_up(node))).map(drop)
}

pub fn node() -> &'static Node {
    NODE.get().expect("set when the library is loaded")
}

//! Prints shapes and strides in errors the way that the caller's language writes them.

use std::fmt::{self, Display};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Each binding links its own copy of this crate, so one language has the flag to itself.
static PYTHON: AtomicBool = AtomicBool::new(false);

/// Prints as `{2, 3}`, or as `(2, 3)` after [`print_python_tuples`].
pub struct Tuple<'a, T>(pub &'a [T]);

/// Makes every [`Tuple`] print in Python's form.
pub fn print_python_tuples() {
    PYTHON.store(true, Relaxed);
}

impl<T: Display> Display for Tuple<'_, T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items = self.0.iter().map(T::to_string).collect::<Vec<_>>().join(", ");
        match (PYTHON.load(Relaxed), self.0.len()) {
            (false, _) => write!(out, "{{{items}}}"),
            (true, 1) => write!(out, "({items},)"),
            (true, _) => write!(out, "({items})"),
        }
    }
}

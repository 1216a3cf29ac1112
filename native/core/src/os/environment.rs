//! Environment variables. A runtime may keep a table of its own, which C libraries do not see: the
//! BEAM's `System.put_env` changes only that.

use std::env;
use std::ffi::OsString;

use once_cell::race::OnceBox;

type Reader = fn(&str) -> Option<OsString>;

static READER: OnceBox<Reader> = OnceBox::new();

/// Has variables read from the runtime's own table from now on.
pub fn read_variables_with(reader: Reader) {
    let _ = READER.set(Box::new(reader));
}

/// A variable, as the program that uses this library sees it.
pub fn variable(name: &str) -> Option<OsString> {
    READER.get().map_or_else(|| env::var_os(name), |read| read(name))
}

/// Gives C libraries those values of these variables.
pub(crate) fn export(names: &[&str]) {
    for name in names.iter().filter(|name| variable(name) != env::var_os(name)) {
        // SAFETY: only a `getenv` by another thread at this very moment could see a table that has
        // moved. A runtime with its own table makes none, and this runs once, before the driver has
        // threads. There is no other way to give the driver its settings.
        unsafe {
            match variable(name) {
                Some(value) => env::set_var(name, value),
                None => env::remove_var(name),
            }
        }
    }
}

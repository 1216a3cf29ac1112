//! Finds one of NVIDIA's libraries at run time, and looks up its functions.

use std::env;
use std::path::PathBuf;

use gpu_mat_core::{Reason, Result};
use libloading::Library;

/// Loads the file that the environment variable `variable` names. If that is not set, loads the
/// newest version on the loader's path or in the CUDA toolkit's folder. It is never unloaded.
pub fn load(name: &str, variable: &str) -> Result<&'static Library> {
    let toolkit =
        env::var_os("CUDA_HOME").map_or("/usr/local/cuda".into(), PathBuf::from).join("lib64");
    let files = [".so.13", ".so.12", ".so"].map(|suffix| format!("lib{name}{suffix}"));
    let named = env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
    let paths: Vec<_> = match &named {
        Some(path) => vec![path.clone()],
        None => files.iter().flat_map(|file| [file.into(), toolkit.join(file)]).collect(),
    };
    // SAFETY: these libraries' initialisers ask nothing of their host.
    let library = paths.iter().find_map(|path| unsafe { Library::new(path) }.ok());
    library.map(|library| &*Box::leak(Box::new(library))).ok_or_else(|| {
        Reason::Unavailable.because(match named {
            Some(path) => format!("{variable} names {}, which cannot be loaded", path.display()),
            None => format!(
                "lib{name} 12 or 13 was not found: install it, or set {variable} to its path"
            ),
        })
    })
}

/// Declares a struct of a library's functions, all of which return a status.
macro_rules! functions {
    ($api:ident in $name:literal or $variable:literal: $($function:ident($($argument:ty),*);)*) => {
        #[expect(non_snake_case)]
        pub struct $api {
            $(pub $function: unsafe extern "C" fn($($argument),*) -> std::ffi::c_int,)*
        }

        impl $api {
            pub fn get() -> gpu_mat_core::Result<&'static Self> {
                static API: once_cell::sync::OnceCell<gpu_mat_core::Result<$api>> = once_cell::sync::OnceCell::new();
                let load = || {
                    let library = $crate::nvidia::loader::load($name, $variable)?;
                    let missing = |function| gpu_mat_core::Reason::Unavailable.because(format!("lib{} has no {function}", $name));
                    Ok(Self {$(
                        // SAFETY: the signature is that of the library's header.
                        $function: *unsafe { library.get(stringify!($function)) }.map_err(|_| missing(stringify!($function)))?,
                    )*})
                };
                API.get_or_init(load).as_ref().map_err(Clone::clone)
            }
        }
    };
}
pub(crate) use functions;

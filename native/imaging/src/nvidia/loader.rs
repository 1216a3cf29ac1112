//! Finds one of NVIDIA's libraries at run time, and looks up its functions.

use std::path::PathBuf;

use gpu_mat_core::{Device, Reason, Result, capability, driver_info};
use libloading::Library;

/// The oldest compute capability that CUDA 13 supports: that of Turing.
const OLDEST_FOR_13: i32 = 75;

/// Loads the file that the environment variable `variable` names. If that is not set, loads the
/// newest version that the driver and every GPU support: from `CUDA_HOME`, or else from the loader's
/// path or the toolkit's usual folder. It is never unloaded.
pub fn load(name: &str, variable: &str) -> Result<&'static Library> {
    let set =
        |variable| gpu_mat_core::variable(variable).filter(|it| !it.is_empty()).map(PathBuf::from);
    // SAFETY: these libraries' initialisers ask nothing of their host.
    let open = |path: &PathBuf| unsafe { Library::new(path) }.ok();
    let first =
        |suffixes: &[&str]| candidates(name, suffixes, set("CUDA_HOME")).iter().find_map(open);
    let found = match (set(variable), why_not_13()) {
        (Some(path), _) => open(&path)
            .ok_or_else(|| format!("{variable} names {}, which cannot be loaded", path.display())),
        (None, None) => first(&[".13", ".12", ""]).ok_or_else(|| {
            format!("lib{name} 12 or 13 was not found: install it, or set {variable} to its path")
        }),
        // A file without a version in its name may be version 13.
        (None, Some(why)) => first(&[".12"]).ok_or_else(|| {
            format!(
                "lib{name} 12 was not found, and {why}: install it, or set {variable} to its path"
            )
        }),
    };
    found
        .map(|library| &*Box::leak(Box::new(library)))
        .map_err(|why| Reason::Unavailable.because(why))
}

fn why_not_13() -> Option<&'static str> {
    let (driver, gpus) = driver_info().ok()?;
    let is_old = |ordinal| capability(Device::Cuda(ordinal)).is_ok_and(|it| it < OLDEST_FOR_13);
    match () {
        () if driver < 13_000 => Some("the driver is too old for version 13"),
        () if (0..gpus.len() as u32).any(is_old) => Some("a GPU is too old for version 13"),
        () => None,
    }
}

/// The files to try, in order. A bare name is looked for on the loader's path.
fn candidates(name: &str, suffixes: &[&str], home: Option<PathBuf>) -> Vec<PathBuf> {
    let files = || suffixes.iter().map(|suffix| format!("lib{name}.so{suffix}"));
    // conda's toolkit has `lib`.
    let chosen = home.iter().flat_map(|home| ["lib64", "lib"].map(|folder| home.join(folder)));
    let chosen = chosen.flat_map(|folder| files().map(move |file| folder.join(file)));
    let usual =
        |file| ["", "/usr/local/cuda/lib64"].map(|folder| PathBuf::from(folder).join(&file));
    chosen.chain(files().flat_map(usual)).collect()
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

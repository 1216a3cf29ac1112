//! Turns images of any sizes into a model's batch: resizes, pads, reorders and normalises them in
//! one pass. A `plan` says what to do, and `gpu` or `host` does it.

mod gpu;
mod host;
mod plan;
mod run;
mod taps;

pub use plan::{Recipe, Source};
pub use run::preprocess;
pub use taps::Filter;

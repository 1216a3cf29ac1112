//! Turns pictures, YUV frames or parts of them into a model's batch: resizes, pads, reorders and
//! normalises them in one pass. A `plan` says what to do, and `gpu` or `host` does it.

mod gpu;
mod host;
mod plan;
mod run;
mod taps;
mod yuv;

pub use plan::{Place, Recipe};
pub use run::preprocess;
pub use taps::Filter;
pub use yuv::{Format, Matrix, Turn, Yuv};

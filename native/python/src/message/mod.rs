//! The native side of `dumps` and `loads`.

mod dump;
mod load;

pub use dump::{Draft, Outline, dump_plain, dumps};
pub use load::loads_with_mats;

//! The operations, as methods of one [`Node`]. Each file adds those for one job.

mod buffers;
mod channels;
mod data;
mod facade;
mod forking;
mod freezing;
mod handles;
mod loading;
mod pointers;
mod report;
mod sharing;
mod shortage;

pub use buffers::Allocation;
pub use facade::Node;
pub use handles::OpenOptions;
pub use pointers::{Borrow, Foreign};
pub use report::{BufferInfo, Stats};
pub use sharing::{ShareOptions, Shares};
pub use shortage::Shortage;

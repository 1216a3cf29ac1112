//! How many threads are worth starting for work on the CPU.

use once_cell::sync::Lazy;

/// The cores that this process may use. The answer is kept, because finding it reads files.
pub fn cores() -> usize {
    static CORES: Lazy<usize> =
        Lazy::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

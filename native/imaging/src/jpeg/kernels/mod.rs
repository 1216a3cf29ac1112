//! Our own JPEG decoder for GPUs, which gives the same bytes as libjpeg-turbo.
//!
//! A `source` is a file that the kernels can take. A `batch` copies the sources' data, describes the
//! pictures in the structs of `layout`, and lists the launches. `gpu` runs those, and `cpu` runs the
//! same kernels for tests. The kernels take only regular files: they report any other, and the
//! caller passes it to libjpeg.

mod batch;
#[cfg(feature = "cpu-kernels")]
pub(super) mod cpu;
mod gpu;
mod layout;
mod source;
#[cfg(test)]
mod tests;

pub use batch::Request;
pub use gpu::Decoder;
pub use layout::Fault;
pub use source::Source;

//! The native half of the Python package. `gpu_mat/__init__.py` checks options and has the docs.

mod anchor;
mod arguments;
mod channel;
mod handles;
mod index;
mod lane;
mod mat;
mod message;
mod process;
mod protocols;
mod read_only;
mod result;
mod runtime;
mod sharing;
mod types;

#[pyo3::pymodule]
mod _native {
    #[pymodule_init]
    fn init(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        gpu_mat_core::print_python_tuples();
        pyo3::types::PyModuleMethods::add(module, "__version__", env!("CARGO_PKG_VERSION"))
    }

    #[pymodule_export]
    use crate::arguments::{Arguments, copy_on_use};
    #[pymodule_export]
    use crate::channel::{Publisher, Subscriber, describe_channel};
    #[pymodule_export]
    use crate::handles::{open, revoke, share};
    #[pymodule_export]
    use crate::lane::{Lane, find_lanes_with, finish_foreign};
    #[pymodule_export]
    use crate::mat::{Mat, empty};
    #[pymodule_export]
    use crate::message::{dumps, loads_with_mats};
    #[pymodule_export]
    use crate::process::{
        before_fork, drain, exiting, forked_in_child, forked_in_parent, gpu_count,
        set_memory_limit, stats, trim,
    };
    #[pymodule_export]
    use crate::read_only::explain_cuda_code;
    #[pymodule_export]
    use crate::result::{Unsent, copy_to_gpu, dumps_result};
}

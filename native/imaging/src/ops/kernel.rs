//! Compiles a user's own CUDA kernel, checks arguments against its parameters, and launches it.

use gpu_mat_core::{
    Access, Device, Function, Grid, Mat, Module, Node, Reason, Result, Stream, capability,
};

use crate::checks::{aligned, require};
use crate::nvidia::nvrtc::{Compiled, compile};

/// A compiled kernel on one GPU.
pub struct Kernel {
    function: Function,
    parameters: Vec<(char, usize)>,
}

/// What a kernel is called with.
pub enum Argument {
    /// Passed as the address of its first element.
    Mat(Mat, Access),
    /// Passed as it is.
    Bytes(Vec<u8>),
}

impl Kernel {
    /// `name` is as the source has it, with any namespace and template arguments.
    pub fn compile(
        device: Device,
        source: &[u8],
        name: &[u8],
        options: &[Vec<u8>],
    ) -> Result<Self> {
        let Compiled { ptx, cubin, symbol } = compile(source, name, options, capability(device)?)?;
        let parameters = parameters(&String::from_utf8_lossy(&ptx), &symbol.to_string_lossy())
            .ok_or_else(|| {
                Reason::Compile.because(format!(
                    "{} is not a __global__ function",
                    String::from_utf8_lossy(name)
                ))
            })?;
        // SAFETY: both are NVRTC's output, and its PTX ends in a zero.
        let module = unsafe { Module::load(device, if cubin.is_empty() { &ptx } else { &cubin })? };
        Ok(Self { function: module.function(&symbol)?, parameters })
    }

    /// Each parameter's kind and size in bytes. The kind is
    /// `u` or `s` for an integer or pointer, `f`, or `b` for unknown.
    pub fn parameters(&self) -> &[(char, usize)] {
        &self.parameters
    }

    /// Queues the kernel after the pending work on its mats.
    ///
    /// # Safety
    /// The kernel touches only its mats, and writes only those with write access. If it does not,
    /// it can corrupt this process's GPU memory, but not its host memory.
    pub unsafe fn launch(
        &self,
        node: &Node,
        arguments: &[Argument],
        grid: Grid,
        stream: Option<&Stream>,
    ) -> Result<()> {
        let sizes = arguments.iter().map(|argument| match argument {
            Argument::Mat(..) => 8,
            Argument::Bytes(bytes) => bytes.len(),
        });
        require(
            sizes.eq(self.parameters.iter().map(|&(_, size)| size)),
            "an argument of the right size for each parameter",
        )?;
        let mats = arguments.iter().filter_map(|argument| match argument {
            Argument::Mat(mat, access) => Some((mat, *access)),
            Argument::Bytes(_) => None,
        });
        let mats: Vec<_> = mats.collect();
        node.compute(self.function.device(), &mats, stream, |addresses, stream| {
            mats.iter()
                .zip(addresses)
                .try_for_each(|((mat, _), &at)| aligned((at, &mat.layout)))?;
            let mut addresses = addresses.iter();
            let pointers = arguments.iter().filter_map(|argument| match argument {
                Argument::Mat(..) => {
                    addresses.next().map(|address| std::ptr::from_ref(address).cast_mut().cast())
                }
                Argument::Bytes(bytes) => Some(bytes.as_ptr().cast_mut().cast()),
            });
            // SAFETY: each pointer is to a value of its parameter's size, which the driver only reads.
            unsafe {
                self.function.launch(
                    stream.expect("a kernel is on a GPU"),
                    grid,
                    &mut pointers.collect::<Vec<_>>(),
                )
            }
        })
    }
}

/// Reads a kernel's parameters from its PTX, because drivers before CUDA 12.4 cannot report them.
fn parameters(ptx: &str, symbol: &str) -> Option<Vec<(char, usize)>> {
    let (list, _) = ptx.split_once(&format!(".entry {symbol}("))?.1.split_once(')')?;
    let parameter = |text: &str| {
        let (kind, bits) = text.split_whitespace().find_map(|word| {
            let (kind, bits) = word.strip_prefix('.')?.split_at_checked(1)?;
            Some((kind.chars().next()?, bits.parse::<usize>().ok()?))
        })?;
        let count = text.split(['[', ']']).nth(1).map_or(Some(1), |count| count.parse().ok())?;
        Some((kind, bits / 8 * count))
    };
    list.split(',').filter(|text| !text.trim().is_empty()).map(parameter).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_are_read_in_each_form_that_nvrtc_writes() {
        let ptx = ".visible .entry none()\n.visible .entry f(\n.param .u64 f_0,\n\
                   .param .u64 .ptr .align 1 f_1,\n.param .f32 f_2,\n.param .align 8 .b8 f_3[24]\n)";
        assert_eq!(parameters(ptx, "f"), Some(vec![('u', 8), ('u', 8), ('f', 4), ('b', 24)]));
        assert_eq!((parameters(ptx, "none"), parameters(ptx, "other")), (Some(vec![]), None));
    }
}

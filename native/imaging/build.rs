//! Compiles the JPEG decoder's kernels for the CPU, when tests or the fuzzer ask for that.

fn main() {
    println!("cargo::rerun-if-changed=src/jpeg/kernels");
    #[cfg(feature = "cpu-kernels")]
    cc::Build::new()
        .cpp(true)
        .cpp_link_stdlib(None)
        .std("c++17")
        .opt_level(2)
        .warnings(false)
        .flags(["-xc++", "-fno-exceptions", "-fno-strict-aliasing"])
        .file("src/jpeg/kernels/decoder.cu")
        .compile("gpu_mat_kernels");
}

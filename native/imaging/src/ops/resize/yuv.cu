// The resizing kernels for YUV frames. They are a module of their own, so that the driver compiles
// them only for a program that has such frames.

#include "direct.cuh"
#include "tables.cuh"

#define KERNELS(C) \
  extern "C" __global__ void __launch_bounds__(WARPS * LANES) direct_##C(const Batch batch) { direct<C, true>(batch); } \
  extern "C" __global__ void __launch_bounds__(WARPS * LANES) tiled_##C(const Job job, const Colors colors) { \
    tiled<C, true>(job, colors); \
  } \
  extern "C" __global__ void many_taps_##C(const Job job, const Colors colors) { many_taps<C, true>(job, colors); }

KERNELS(1)
KERNELS(2)
KERNELS(3)
KERNELS(4)

// The kernels for a lone picture, and for many boxes of one. They are a module of their own, so that the
// driver loads them only for a program that needs them.

#include "direct.cuh"

#define KERNEL(C) \
  extern "C" __global__ void __launch_bounds__(WARPS * LANES) direct_##C(const Batch batch) { direct<C, false>(batch); } \
  extern "C" __global__ void __launch_bounds__(WARPS * LANES) wide_##C(const Batch batch) { direct<C, false, true>(batch); }

KERNEL(1)
KERNEL(2)
KERNEL(3)
KERNEL(4)

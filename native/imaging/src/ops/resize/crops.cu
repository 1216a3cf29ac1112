// The kernels for many boxes of one picture. They are a module of their own, so that the driver compiles
// them only for a program that crops.

#include "direct.cuh"

#define KERNEL(C) \
  extern "C" __global__ void __launch_bounds__(WARPS * LANES) direct_##C(const Batch batch) { direct<C, false>(batch); }

KERNEL(1)
KERNEL(2)
KERNEL(3)
KERNEL(4)

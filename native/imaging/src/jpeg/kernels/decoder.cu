// The JPEG decoder. Its kernels run in this order: `synchronise`, `locate` and `add_levels` of
// huffman.cuh, `make_planes` of blocks.cuh, and `make_pixels` of pixels.cuh.

#include "pixels.cuh"

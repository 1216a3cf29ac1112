// Reads a strided source for a dense destination, four units at a time, which then share their divisions
// and one store. Every kernel may include this.
//
// A `Job` has `src`, and a `size` and a `src_stride` for each of its `axes`, innermost first. It has
// fewer than 2^32 units.
#pragma once

// The address of a position that is counted from `axis` outwards.
template <class Job> __device__ __forceinline__ const char *locate(const Job &job, int axis, unsigned index) {
  const char *at = (const char *)job.src;
#pragma unroll 1
  for (; axis < job.axes; axis++) {
    unsigned size = job.size[axis], outer = axis + 1 == job.axes ? 0 : index / size;
    at += (index - outer * size) * job.src_stride[axis];
    index = outer;
  }
  return at;
}

// Units `index` to `index + 3`, all of which exist.
template <class Unit, class Job> __device__ __forceinline__ void gather(const Job &job, unsigned index, Unit (&units)[4]) {
  const unsigned across = job.size[0], down = job.axes > 1 ? job.size[1] : 1;
  unsigned row = index / across, column = index - row * across, outer = job.axes > 2 ? row / down : 0;
  row -= outer * down;
  const char *at[4];
  if (across * down - (row * across + column) >= 4) {
    const long long step = job.src_stride[0], wrap = job.src_stride[1] - (across - 1) * step;
    at[0] = locate(job, 2, outer) + row * job.src_stride[1] + column * step;
#pragma unroll
    for (int k = 1; k < 4; k++) {
      column = column + 1 == across ? 0 : column + 1;
      at[k] = at[k - 1] + (column == 0 ? wrap : step);
    }
  } else {
#pragma unroll
    for (int k = 0; k < 4; k++) at[k] = locate(job, 0, index + k);
  }
#pragma unroll
  for (int k = 0; k < 4; k++) units[k] = __ldg((const Unit *)at[k]);
}

// Strided copy and fill. After a change, run bin/kernels to regenerate kernels.gpu.
//
// A job is `count` units of 1 to 16 bytes, numbered in row-major order from `first`. Axis 0 is
// the innermost. The launcher picks the largest unit that keeps every access aligned.

#include "gather.cuh"

typedef unsigned int u32;
typedef unsigned long long u64;

// Eight axes, and the contiguous run inside them.
enum { MAX_AXES = 9 };
// Loads in flight for each thread. kernels.rs sizes the grid by the same number.
enum { UNROLL = 4 };

struct Job {
  u64 pattern[2];
  u64 dst, src, first, count;
  // For `shifted` alone: the bytes in a run, and the row-major range of bytes to copy.
  u64 run, from, to;
  u64 size[MAX_AXES], dst_stride[MAX_AXES], src_stride[MAX_AXES];
  u32 axes, unit;
};

// Unit number `at` of a fill. The pattern is the element repeated over 16 bytes, and every run has
// whole elements, so the unit is at the same place in the pattern.
template <typename Unit> __device__ __forceinline__ Unit from_pattern(const Job &job, u32 at) {
  u32 byte = at * sizeof(Unit) % 16;
  u64 low = job.pattern[0], high = job.pattern[1];
  return (Unit)((byte < 8 ? low : high) >> 8 * (byte % 8));
}

template <> __device__ __forceinline__ ulonglong2 from_pattern(const Job &job, u32) {
  return make_ulonglong2(job.pattern[0], job.pattern[1]);
}

template <bool FILL, typename Index, typename Unit>
__device__ __forceinline__ void run(const Job &job) {
  u64 tile = (u64)blockDim.x * UNROLL;
  for (u64 start = blockIdx.x * tile + threadIdx.x; start < job.count; start += gridDim.x * tile) {
    Index index[UNROLL];
    u64 dst[UNROLL], src[UNROLL];
    Unit value[UNROLL];
#pragma unroll
    for (int k = 0; k < UNROLL; k++) {
      index[k] = job.first + start + k * blockDim.x;
      dst[k] = job.dst;
      src[k] = job.src;
      if (FILL) value[k] = from_pattern<Unit>(job, index[k]);
    }
#pragma unroll 1
    for (u32 axis = 0; axis < job.axes; axis++) {
      Index size = job.size[axis];
      bool outermost = axis + 1 == job.axes;
#pragma unroll
      for (int k = 0; k < UNROLL; k++) {
        Index outer = outermost ? 0 : index[k] / size;
        Index at = index[k] - outer * size;
        dst[k] += at * job.dst_stride[axis];
        src[k] += at * job.src_stride[axis];
        index[k] = outer;
      }
    }
#pragma unroll
    for (int k = 0; k < UNROLL; k++) {
      if (!FILL && start + k * blockDim.x < job.count) value[k] = *(const Unit *)src[k];
    }
#pragma unroll
    for (int k = 0; k < UNROLL; k++) {
      if (start + k * blockDim.x < job.count) *(Unit *)dst[k] = value[k];
    }
  }
}

template <bool FILL, typename Index> __device__ __forceinline__ void by_unit(const Job &job) {
  switch (job.unit) {
    case 16: return run<FILL, Index, ulonglong2>(job);
    case 8: return run<FILL, Index, u64>(job);
    case 4: return run<FILL, Index, u32>(job);
    case 2: return run<FILL, Index, unsigned short>(job);
    case 1: return run<FILL, Index, unsigned char>(job);
    default: __trap();  // Job::new in kernels.rs makes no other unit.
  }
}

// Copies long runs that no wide unit fits, such as rows of an odd width. Here a unit is an aligned
// 16 bytes of the destination, cut from the two aligned 16 bytes of the source around it.
template <typename Index> __device__ __forceinline__ void shifted(const Job &job) {
  u64 step = (u64)gridDim.x * blockDim.x;
  for (u64 unit = (u64)blockIdx.x * blockDim.x + threadIdx.x; unit < job.count; unit += step) {
    Index index = job.first + unit, run = index / (Index)job.size[0];
    u64 within = index - run * (Index)job.size[0], start = run * job.run;
    u64 dst = job.dst, src = job.src;
    for (u32 axis = 1; axis < job.axes; axis++) {
      Index size = job.size[axis], outer = axis + 1 == job.axes ? 0 : run / size;
      dst += (run - outer * size) * job.dst_stride[axis];
      src += (run - outer * size) * job.src_stride[axis];
      run = outer;
    }
    // Positions within the run. The first unit may begin before it.
    long long at = within * 16 - dst % 16;
    long long low = max(max(at, 0ll), (long long)(job.from - start));
    long long high = min(min(at + 16, (long long)job.run), (long long)(job.to - start));
    if (high - low < 16) {
      for (; low < high; low++) *(char *)(dst + low) = *(const char *)(src + low);
      continue;
    }
    u32 skip = (src + at) % 16, bits = skip % 8 * 8;
    const ulonglong2 *around = (const ulonglong2 *)(src + at - skip);
    ulonglong2 a = around[0], b = around[skip != 0];
    u64 x = skip < 8 ? a.x : a.y, y = skip < 8 ? a.y : b.x, z = skip < 8 ? b.x : b.y;
    if (bits != 0) {
      x = x >> bits | y << (64 - bits);
      y = y >> bits | z << (64 - bits);
    }
    *(ulonglong2 *)(dst + at) = make_ulonglong2(x, y);
  }
}

// Copies to a dense destination that is aligned to four units. A thread makes UNROLL such groups.
template <typename Unit> __device__ __forceinline__ void packed(const Job &job) {
  struct alignas(4 * sizeof(Unit)) Four { Unit units[4]; };
  Unit *dst = (Unit *)job.dst + job.first, units[UNROLL][4];
  const u32 fours = job.count / 4, start = blockIdx.x * blockDim.x * UNROLL + threadIdx.x;
#pragma unroll
  for (int k = 0; k < UNROLL; k++) {
    if (u32 four = start + k * blockDim.x; four < fours) gather(job, job.first + 4 * four, units[k]);
  }
#pragma unroll
  for (int k = 0; k < UNROLL; k++) {
    if (u32 four = start + k * blockDim.x; four < fours) ((Four *)dst)[four] = {units[k][0], units[k][1], units[k][2], units[k][3]};
  }
  if (u32 rest = 4 * fours + start; start < job.count % 4) dst[rest] = *(const Unit *)locate(job, 0, job.first + rest);
}

extern "C" __global__ void copy_packed(const Job job) {
  if (job.unit == 1) packed<unsigned char>(job);
  else if (job.unit == 2) packed<unsigned short>(job);
  else packed<u32>(job);
}

// Division is several times cheaper in 32 bits, so the wide kernels serve only what needs them.
extern "C" __global__ void copy_narrow(Job job) { by_unit<false, u32>(job); }
extern "C" __global__ void copy_wide(Job job) { by_unit<false, u64>(job); }
extern "C" __global__ void fill_narrow(Job job) { by_unit<true, u32>(job); }
extern "C" __global__ void fill_wide(Job job) { by_unit<true, u64>(job); }
extern "C" __global__ void shifted_narrow(Job job) { shifted<u32>(job); }
extern "C" __global__ void shifted_wide(Job job) { shifted<u64>(job); }

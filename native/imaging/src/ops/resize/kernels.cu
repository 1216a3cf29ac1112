// Resizes, pads, reorders and normalises a batch. A thread makes a few rows of one column, with all
// their channels. taps.rs has the tables, and host.rs the same arithmetic.

#include "dtypes.h" // Made by bin/ptx from the table of element types.

typedef unsigned long long u64;
typedef unsigned char u8;

struct Axis {
  const int *table;
  int start, length;

  __device__ bool has(int index) const { return (unsigned)index < (unsigned)length; }
  __device__ int first(int index) const { return __ldg(table + index); }
  __device__ int count(int index) const { return __ldg(table + length + index); }
  __device__ int weight(int index, int tap) const { return __ldg(table + (2 + tap) * length + index); }
};

struct Image {
  const u8 *data;
  u64 row, column, channel[4];
  Axis y, x;
};

struct Job {
  const Image *images;
  char *dst;
  u64 image, channel, row, column;
  int height, width;
  Type type;
  int pad[4];
  float scale[4], shift[4];
};

// `Plan::new` refuses an output of any type that this has no code for.
template <int C> __device__ void store(const Job &job, int x, int y, bool inside, const int (&levels)[C]) {
  char *at = job.dst + blockIdx.z * job.image + y * job.row + x * job.column;
  float values[C];
#pragma unroll
  for (int c = 0; c < C; c++) values[c] = fmaf(inside ? levels[c] : job.pad[c], job.scale[c], job.shift[c]);
  if (job.type == F32) {
#pragma unroll
    for (int c = 0; c < C; c++) *(float *)(at + c * job.channel) = values[c];
  } else if (job.type == U8) {
#pragma unroll
    for (int c = 0; c < C; c++) *(u8 *)(at + c * job.channel) = min(__float2uint_rn(values[c]), 255u);
  } else { // F16 or BF16
#pragma unroll
    for (int c = 0; c < C; c++) {
      unsigned wide = __float_as_uint(values[c]);
      unsigned short bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
      if (job.type == F16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(values[c]));
      *(unsigned short *)(at + c * job.channel) = bits;
    }
  }
}

template <int C> __device__ void two_taps(const Job &job) {
  const int ROWS = 4;
  int x = blockIdx.x * blockDim.x + threadIdx.x, top = (blockIdx.y * blockDim.y + threadIdx.y) * ROWS;
  if (x >= job.width || top >= job.height) return;
  const Image image = job.images[blockIdx.z];
  int i = x - image.x.start, levels[ROWS][C];
  // Padding takes the nearest pixel's place in the tables, so that no load waits behind a branch.
  int column = max(0, min(i, image.x.length - 1));
  const u8 *left = image.data + image.x.first(column) * image.column;
  const u8 *right = left + (image.x.count(column) - 1) * image.column;
  int a0 = image.x.weight(column, 0), a1 = image.x.weight(column, 1);
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
    int j = max(0, min(top + r - image.y.start, image.y.length - 1));
    u64 upper = image.y.first(j) * image.row, lower = upper + (image.y.count(j) - 1) * image.row;
    int b0 = image.y.weight(j, 0), b1 = image.y.weight(j, 1);
#pragma unroll
    for (int c = 0; c < C; c++) {
      const u8 *l = left + image.channel[c], *n = right + image.channel[c];
      int above = (__ldg(l + upper) * a0 + __ldg(n + upper) * a1) >> 4;
      int below = (__ldg(l + lower) * a0 + __ldg(n + lower) * a1) >> 4;
      levels[r][c] = ((above * b0 >> 16) + (below * b1 >> 16) + 2) >> 2;
    }
  }
#pragma unroll
  for (int r = 0; r < ROWS; r++)
    if (top + r < job.height) store(job, x, top + r, image.x.has(i) && image.y.has(top + r - image.y.start), levels[r]);
}

__device__ int clip(int sum) { return max(0, min(sum >> 22, 255)); }

__device__ void prefetch(const u8 *at) { asm volatile("prefetch.L1 [%0];" ::"l"(at)); }

// Walks down the source. Each row is resized across once, and added to the output rows that use it.
template <int C> __device__ void many_taps(const Job &job) {
  const int ROWS = 8, HALF = 1 << 21;
  int x = blockIdx.x * blockDim.x + threadIdx.x, top = (blockIdx.y * blockDim.y + threadIdx.y) * ROWS;
  if (x >= job.width || top >= job.height) return;
  const Image image = job.images[blockIdx.z];
  int i = x - image.x.start, j = top - image.y.start;
  int first[ROWS], count[ROWS], sums[ROWS][C], from = 0x7fffffff, to = 0;
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
    first[r] = count[r] = 0;
    if (image.x.has(i) && image.y.has(j + r)) {
      first[r] = image.y.first(j + r), count[r] = image.y.count(j + r);
      from = min(from, first[r]), to = max(to, first[r] + count[r]);
    }
#pragma unroll
    for (int c = 0; c < C; c++) sums[r][c] = HALF;
  }
  if (from < to) {
    const u8 *start = image.data + from * image.row + image.x.first(i) * image.column;
    int taps = image.x.count(i);
    // Two rows at a time, and the next two on their way: the time goes in waiting for memory.
    for (int row = from; row < to; row += 2, start += 2 * image.row) {
      u64 below = row + 1 < to ? image.row : 0;
      if (row + 2 < to) prefetch(start + 2 * image.row);
      if (row + 3 < to) prefetch(start + 3 * image.row);
      int across[2][C];
#pragma unroll
      for (int c = 0; c < C; c++) across[0][c] = across[1][c] = HALF;
#pragma unroll 2
      for (int tap = 0; tap < taps; tap++) {
        int weight = image.x.weight(i, tap);
#pragma unroll
        for (int c = 0; c < C; c++) {
          const u8 *at = start + tap * image.column + image.channel[c];
          across[0][c] += __ldg(at) * weight;
          across[1][c] += __ldg(at + below) * weight;
        }
      }
#pragma unroll
      for (int n = 0; n < 2; n++) {
#pragma unroll
        for (int c = 0; c < C; c++) across[n][c] = clip(across[n][c]);
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
          int tap = row + n - first[r];
          if ((unsigned)tap >= (unsigned)count[r]) continue;
          int weight = image.y.weight(j + r, tap);
#pragma unroll
          for (int c = 0; c < C; c++) sums[r][c] += across[n][c] * weight;
        }
      }
    }
  }
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
#pragma unroll
    for (int c = 0; c < C; c++) sums[r][c] = clip(sums[r][c]);
    if (top + r < job.height) store(job, x, top + r, count[r] > 0, sums[r]);
  }
}

#define KERNELS(C) \
  extern "C" __global__ void two_taps_##C(const Job job) { two_taps<C>(job); } \
  extern "C" __global__ void many_taps_##C(const Job job) { many_taps<C>(job); }

KERNELS(1)
KERNELS(2)
KERNELS(3)
KERNELS(4)

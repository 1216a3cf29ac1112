// Resizes, pads, reorders and normalises a batch. `describe` writes each image's description and
// tables of taps, and then one other kernel makes the whole batch. taps.rs explains the tables, and
// taps.rs and host.rs have the same arithmetic.

#include "dtypes.h" // Made by bin/ptx from the table of element types.

typedef unsigned long long u64;
typedef unsigned char u8;
typedef unsigned short u16;

enum Filter { NEAREST, LINEAR, PILLOW_BILINEAR, PILLOW_BICUBIC };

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
  Filter filter;
  int tile_rows;
  float pad[4], scale[4], shift[4];
};

// One axis of one image: `from` pixels become `to`, of which the first `skipped` are cropped away.
// Images of one size share a table, and one of them `makes` it.
struct Fit {
  int *table;
  double to, skipped;
  u16 from, start, length, makes;
};

struct Source {
  const u8 *data;
  u64 row, column, channel;
  Fit fits[2];
};

// As many images as the 4 KiB of a kernel's parameters hold.
struct Sources {
  Image *images;
  int channels[4];
  Filter filter;
  int wide;
  Source sources[40];
};

// The intrinsics keep the compiler from fusing two roundings into one, which the host does not.
__device__ double mul(double a, double b) { return __dmul_rn(a, b); }

__device__ void opencv(const Fit &fit, Filter filter, bool wide, double position, int *entry) {
  double scale = 1.0 / (fit.to / fit.from);
  float centre = mul(position + 0.5, scale) - 0.5, fraction = filter == NEAREST ? 0 : centre - floorf(centre);
  int left = filter == NEAREST ? (int)mul(position, scale) : (int)floorf(centre);
  int first = max(0, min(left, fit.from - 1)), last = max(0, min(left + (fraction > 0), fit.from - 1));
  if (wide && first == last) fraction = 0;
  entry[0] = first, entry[fit.length] = last - first + 1;
  entry[2 * fit.length] = wide ? __float_as_int(1 - fraction) : __float2int_rn((1 - fraction) * 2048);
  entry[3 * fit.length] = wide ? __float_as_int(fraction) : __float2int_rn(fraction * 2048);
}

__device__ void pillow(const Fit &fit, Filter filter, bool wide, double position, int *entry) {
  bool cubic = filter == PILLOW_BICUBIC;
  double scale = fit.from / fit.to, width = max(scale, 1.0), narrow = 1.0 / width;
  double centre = mul(position + 0.5, scale), reach = cubic ? width + width : width, sum = 0;
  int first = max(0, min((int)(centre - reach + 0.5), fit.from)), end = max(0, min((int)(centre + reach + 0.5), fit.from));
  auto curve = [&](int pixel) {
    double x = fabs(mul(pixel - centre + 0.5, narrow));
    if (!cubic) return x < 1 ? 1 - x : 0;
    return x < 1 ? mul(mul(mul(1.5, x) - 2.5, x), x) + 1 : x < 2 ? mul(mul(mul(x - 5, x) + 8, x) - 4, -0.5) : 0;
  };
  entry[0] = first, entry[fit.length] = end - first;
#pragma unroll 1
  for (int pixel = first; pixel < end; pixel++) sum += curve(pixel);
#pragma unroll 1
  for (int pixel = first; pixel < end; pixel++) {
    double weight = curve(pixel) / sum;
    entry[(2 + pixel - first) * fit.length] = wide ? __float_as_int(weight) : (int)round(mul(weight, 1 << 22));
  }
}

// A thread makes one column of one table. The grid's y is the axis, and its z the image.
extern "C" __global__ void describe(const Sources all) {
  const Fit fit = all.sources[blockIdx.z].fits[blockIdx.y];
  int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index == 0) {
    Image &image = all.images[blockIdx.z];
    (blockIdx.y ? image.x : image.y) = {fit.table, fit.start, fit.length};
    if (blockIdx.y == 0) {
      image.data = all.sources[blockIdx.z].data;
      image.row = all.sources[blockIdx.z].row, image.column = all.sources[blockIdx.z].column;
#pragma unroll
      for (int c = 0; c < 4; c++) image.channel[c] = all.channels[c] * all.sources[blockIdx.z].channel;
    }
  }
  if (!fit.makes || index >= fit.length) return;
  if (all.filter <= LINEAR) opencv(fit, all.filter, all.wide, fit.skipped + index, fit.table + index);
  else pillow(fit, all.filter, all.wide, fit.skipped + index, fit.table + index);
}

// `Plan::new` refuses an output of any type that this has no code for.
template <int C> __device__ void store(const Job &job, int x, int y, bool inside, const int (&levels)[C]) {
  char *at = job.dst + blockIdx.z * job.image + y * job.row + x * job.column;
  float values[C];
#pragma unroll
  for (int c = 0; c < C; c++) values[c] = fmaf(inside ? (float)levels[c] : job.pad[c], job.scale[c], job.shift[c]);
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

// A thread makes a few rows of one column, with all their channels.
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

const int HALF = 1 << 21, WARPS = 4, LANES = 32;
const int TILE_COLUMNS = 2 * LANES;

// Some source rows, resized across. A word has the channels of one pixel.
extern __shared__ unsigned tile[][TILE_COLUMNS];

// `__byte_perm` would spend an instruction on masking a selector that is not a constant.
__device__ int byte_of(unsigned word, int pick) {
  int byte;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(byte) : "r"(word), "r"(pick));
  return byte;
}

template <int C> __device__ unsigned pack(const int (&sums)[C]) {
  unsigned word = 0;
#pragma unroll
  for (int c = 0; c < C; c++) word += clip(sums[c]) << 8 * c;
  return word;
}

// Fills column `slot` of the tile from pixels of P bytes that lie side by side. It loads aligned words,
// four taps at a time, and no word without a byte that it needs: `used` is how far into a pixel the
// channels reach. A thread's rows are WARPS apart, so they all start at the same byte of a word.
template <int P> __device__ void across_packed(const Image &image, int used, int i, int slot, int from, int rows) {
  // The loads of several rows are under way together. Of 2, 4 and 7 rows, 7 was fastest on an H200.
  const int AT_ONCE = 7;
  static_assert(WARPS % 4 == 0, "a thread's rows must have one alignment");
  const u8 *start = image.data + (from + threadIdx.y) * image.row + image.x.first(i) * P;
  int taps = image.x.count(i), skew = (u64)start & 3, bytes = skew + (taps - 1) * P + used;
  start -= skew;
#pragma unroll 1
  for (int row = threadIdx.y; row < rows; row += AT_ONCE * WARPS, start += AT_ONCE * WARPS * image.row) {
    const unsigned *at[AT_ONCE];
    unsigned words[AT_ONCE][P + 1];
    int sums[AT_ONCE][P];
#pragma unroll
    for (int n = 0; n < AT_ONCE; n++) {
      at[n] = (const unsigned *)(row + n * WARPS < rows ? start + n * WARPS * image.row : start);
      words[n][P] = __ldg(at[n]);
#pragma unroll
      for (int c = 0; c < P; c++) sums[n][c] = HALF;
    }
#pragma unroll 1
    for (int tap = 0; tap < taps; tap += 4) {
      int weights[4];
#pragma unroll
      for (int t = 0; t < 4; t++) weights[t] = tap + t < taps ? image.x.weight(i, tap + t) : 0;
#pragma unroll
      for (int n = 0; n < AT_ONCE; n++) {
        words[n][0] = words[n][P];
#pragma unroll
        for (int k = 1; k <= P; k++) words[n][k] = tap * P + 4 * k < bytes ? __ldg(at[n] + k) : 0;
        at[n] += P;
      }
#pragma unroll
      for (int n = 0; n < AT_ONCE; n++)
#pragma unroll
        for (int k = 0; k < P; k++) words[n][k] = __funnelshift_r(words[n][k], words[n][k + 1], 8 * skew);
#pragma unroll
      for (int t = 0; t < 4; t++) {
        if (t == 2 && tap + 2 >= taps) break;
#pragma unroll
        for (int n = 0; n < AT_ONCE; n++)
#pragma unroll
          for (int c = 0; c < P; c++)
            sums[n][c] += (int)__byte_perm(words[n][(t * P + c) / 4], 0, 0x4440 + (t * P + c) % 4) * weights[t];
      }
    }
#pragma unroll
    for (int n = 0; n < AT_ONCE; n++)
      if (row + n * WARPS < rows) tile[row + n * WARPS][slot] = pack(sums[n]);
  }
}

// Fills a column of the tile from pixels with any strides, a byte at a time.
template <int C> __device__ void across_strided(const Image &image, int i, int slot, int from, int rows) {
  int first = image.x.first(i), taps = image.x.count(i);
#pragma unroll 1
  for (int row = threadIdx.y; row < rows; row += WARPS) {
    const u8 *at = image.data + (from + row) * image.row + first * image.column;
    int sums[C];
#pragma unroll
    for (int c = 0; c < C; c++) sums[c] = HALF;
#pragma unroll 2
    for (int tap = 0; tap < taps; tap++, at += image.column) {
      int weight = image.x.weight(i, tap);
#pragma unroll
      for (int c = 0; c < C; c++) sums[c] += __ldg(at + image.channel[c]) * weight;
    }
    tile[row][slot] = pack(sums);
  }
}

// A block makes `tile_rows` rows of TILE_COLUMNS pixels. It resizes the source rows that they need
// across, into shared memory, and then down.
template <int C> __device__ void tiled(const Job &job) {
  const int EACH = TILE_COLUMNS / LANES;
  const Image image = job.images[blockIdx.z];
  int x = blockIdx.x * TILE_COLUMNS + threadIdx.x, top = blockIdx.y * job.tile_rows;
  int bottom = min(top + job.tile_rows, job.height);
  int upper = max(top - image.y.start, 0), lower = min(bottom - image.y.start, image.y.length) - 1, from = 0;
  u64 last = 0;
#pragma unroll
  for (int c = 0; c < C; c++) last = max(last, image.channel[c]);
  bool packed = last < image.column && (image.column == 1 || image.column == 3 || image.column == 4);
  if (upper <= lower) {
    from = image.y.first(upper);
    int rows = image.y.first(lower) + image.y.count(lower) - from;
#pragma unroll 1
    for (int slot = threadIdx.x; slot < TILE_COLUMNS; slot += LANES) {
      int i = blockIdx.x * TILE_COLUMNS + slot - image.x.start;
      if (!image.x.has(i)) continue;
      if (!packed) across_strided<C>(image, i, slot, from, rows);
      else if (image.column == 3) across_packed<3>(image, last + 1, i, slot, from, rows);
      else if (image.column == 4) across_packed<4>(image, last + 1, i, slot, from, rows);
      else across_packed<1>(image, last + 1, i, slot, from, rows);
    }
  }
  __syncthreads();
  int picks[C];
#pragma unroll
  for (int c = 0; c < C; c++) picks[c] = 0x4440 + (packed ? (int)image.channel[c] : c);
#pragma unroll 1
  for (int y = top + threadIdx.y; y < bottom; y += WARPS) {
    int j = y - image.y.start, sums[EACH][C];
#pragma unroll
    for (int n = 0; n < EACH; n++)
#pragma unroll
      for (int c = 0; c < C; c++) sums[n][c] = HALF;
    if (image.y.has(j)) {
      int first = image.y.first(j) - from, taps = image.y.count(j);
#pragma unroll 1
      for (int group = 0; group < taps; group += 4) {
#pragma unroll
        for (int t = 0; t < 4; t++) {
          int tap = group + t, weight = tap < taps ? image.y.weight(j, tap) : 0;
#pragma unroll
          for (int n = 0; n < EACH; n++) {
            unsigned word = tap < taps ? tile[first + tap][threadIdx.x + n * LANES] : 0;
#pragma unroll
            for (int c = 0; c < C; c++) sums[n][c] += byte_of(word, picks[c]) * weight;
          }
        }
      }
    }
#pragma unroll
    for (int n = 0; n < EACH; n++) {
      int column = x + n * LANES;
#pragma unroll
      for (int c = 0; c < C; c++) sums[n][c] = clip(sums[n][c]);
      if (column < job.width) store(job, column, y, image.y.has(j) && image.x.has(column - image.x.start), sums[n]);
    }
  }
}

// For images that shrink so much that a few output rows' taps do not fit in a tile. A thread walks down
// the source. Each row is resized across once, and added to the output rows that use it.
template <int C> __device__ void many_taps(const Job &job) {
  const int ROWS = 8;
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

__device__ float to_u16(float value) { return fminf(fmaxf(rintf(value), 0), 65535); }

// Resizes U16 to U16 or F32 to F32, with weights that are floats. A thread makes one element, and the
// grid's z is its channel. A tap without weight is left out, so that a NaN there does not spread.
extern "C" __global__ void wide(const Job job) {
  int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y, c = blockIdx.z;
  if (x >= job.width || y >= job.height) return;
  const Image &image = *job.images;
  int i = x - image.x.start, j = y - image.y.start;
  float value = c == 0 ? job.pad[0] : c == 1 ? job.pad[1] : c == 2 ? job.pad[2] : job.pad[3];
  if (image.x.has(i) && image.y.has(j)) {
    const u8 *start = image.data + image.y.first(j) * image.row + image.x.first(i) * image.column + image.channel[c];
    value = -0.0f;
    for (int row = 0; row < image.y.count(j); row++) {
      float down = __int_as_float(image.y.weight(j, row)), sum = -0.0f;
      if (down == 0) continue;
      for (int tap = 0; tap < image.x.count(i); tap++) {
        const u8 *at = start + row * image.row + tap * image.column;
        float weight = __int_as_float(image.x.weight(i, tap));
        if (weight != 0) sum += __fmul_rn(job.type == U16 ? *(const u16 *)at : *(const float *)at, weight);
      }
      value += __fmul_rn(job.type == U16 && job.filter > LINEAR ? to_u16(sum) : sum, down);
    }
  }
  char *at = job.dst + c * job.channel + y * job.row + x * job.column;
  if (job.type == U16) *(u16 *)at = to_u16(value);
  else *(float *)at = value;
}

#define KERNELS(C) \
  extern "C" __global__ void __launch_bounds__(WARPS * LANES) tiled_##C(const Job job) { tiled<C>(job); } \
  extern "C" __global__ void two_taps_##C(const Job job) { two_taps<C>(job); } \
  extern "C" __global__ void many_taps_##C(const Job job) { many_taps<C>(job); }

KERNELS(1)
KERNELS(2)
KERNELS(3)
KERNELS(4)

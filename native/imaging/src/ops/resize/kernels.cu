// Resizes, pads, reorders and normalises a batch. `describe` writes each image's description and
// tables of taps, and then one other kernel makes the whole batch. taps.rs explains the tables, and
// taps.rs and host.rs have the same arithmetic.

#include "tables.cuh"

// One axis of one image: the `from` pixels at `origin` become `to`, of which the first `skipped` are
// cropped away. Images of one size share a table, and one of them `makes` it.
struct Fit {
  int *table;
  double to, skipped;
  u16 origin, from, start, length, makes;
};

struct Source {
  Picture picture;
  Fit fits[2];
};

// As many images as the 4 KiB of a kernel's parameters hold.
struct Sources {
  Image *images;
  int channels[4];
  Filter filter;
  int wide;
  Source sources[33];
};

__device__ void opencv(const Fit &fit, Filter filter, double position, int *entry) {
  Pair pair = opencv(fit.from, fit.to, filter, position);
  entry[0] = fit.origin + pair.first, entry[fit.length] = pair.last - pair.first + 1;
  entry[2 * fit.length] = pair.weight(0), entry[3 * fit.length] = pair.weight(1);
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
  entry[0] = fit.origin + first, entry[fit.length] = end - first;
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
      const Picture picture = all.sources[blockIdx.z].picture;
      image.data = picture.data, image.row = picture.row, image.column = picture.column;
      image.plane = picture.plane, image.height = picture.height, image.width = picture.width;
#pragma unroll
      for (int c = 0; c < 4; c++) image.channel[c] = all.channels[c] * picture.plane;
    }
  }
  if (!fit.makes || index >= fit.length) return;
  if (all.filter <= LINEAR) opencv(fit, all.filter, fit.skipped + index, fit.table + index);
  else pillow(fit, all.filter, all.wide, fit.skipped + index, fit.table + index);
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

// Resizes U16 to U16 or F32 to F32 with Pillow's filters, whose weights are then floats. A thread makes one
// element, and the grid's z is its channel. A tap without weight is left out, so that a NaN there does not spread.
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
      value += __fmul_rn(job.type == U16 ? to_u16(sum) : sum, down);
    }
  }
  store_wide(job, x, y, c, value);
}

#define KERNELS(C) \
  extern "C" __global__ void __launch_bounds__(WARPS * LANES) tiled_##C(const Job job) { tiled<C, false>(job, {}); } \
  extern "C" __global__ void two_taps_##C(const Job job) { two_taps<C>(job); } \
  extern "C" __global__ void many_taps_##C(const Job job) { many_taps<C, false>(job, {}); }

KERNELS(1)
KERNELS(2)
KERNELS(3)
KERNELS(4)

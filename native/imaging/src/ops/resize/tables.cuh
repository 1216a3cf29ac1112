// The kernels that read the descriptions and tables which `describe` of kernels.cu has written.
#pragma once

#include "common.cuh"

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
  u64 plane;
  int height, width;

  __device__ Picture frame() const { return {data, row, column, plane, height, width}; }
};

__device__ int clip(int sum) { return max(0, min(sum >> 22, 255)); }

__device__ void prefetch(const u8 *at) { asm volatile("prefetch.L1 [%0];" ::"l"(at)); }

const int HALF = 1 << 21;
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

// Fills a column of the tile with red, green and blue from a YUV frame.
__device__ void across_yuv(const Yuv &yuv, const Image &image, int i, int slot, int from, int rows) {
  int first = image.x.first(i), taps = image.x.count(i);
#pragma unroll 1
  for (int row = threadIdx.y; row < rows; row += WARPS) {
    Line line = line_of(image.frame(), yuv, from + row);
    int sums[3] = {HALF, HALF, HALF};
#pragma unroll 2
    for (int tap = 0; tap < taps; tap++) {
      int weight = image.x.weight(i, tap), rgb[3];
      read_any_rgb(yuv, line, column_of(image.frame(), yuv, first + tap), rgb);
#pragma unroll
      for (int c = 0; c < 3; c++) sums[c] += rgb[c] * weight;
    }
    tile[row][slot] = pack(sums);
  }
}

// A block makes `tile_rows` rows of TILE_COLUMNS pixels. It resizes the source rows that they need
// across, into shared memory, and then down.
template <int C, bool YUV> __device__ void tiled(const Job &job, const Colors &colors) {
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
      if (YUV) across_yuv(colors.yuv, image, i, slot, from, rows);
      else if (!packed) across_strided<C>(image, i, slot, from, rows);
      else if (image.column == 3) across_packed<3>(image, last + 1, i, slot, from, rows);
      else if (image.column == 4) across_packed<4>(image, last + 1, i, slot, from, rows);
      else across_packed<1>(image, last + 1, i, slot, from, rows);
    }
  }
  __syncthreads();
  int picks[C];
#pragma unroll
  for (int c = 0; c < C; c++) picks[c] = 0x4440 + (YUV ? colors.channels[c] : packed ? (int)image.channel[c] : c);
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
template <int C, bool YUV> __device__ void many_taps(const Job &job, const Colors &colors) {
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
      if (!YUV && row + 2 < to) prefetch(start + 2 * image.row);
      if (!YUV && row + 3 < to) prefetch(start + 3 * image.row);
      int across[2][C];
#pragma unroll
      for (int c = 0; c < C; c++) across[0][c] = across[1][c] = HALF;
#pragma unroll 2
      for (int tap = 0; tap < taps; tap++) {
        int weight = image.x.weight(i, tap);
        if constexpr (YUV) {
          Column column = column_of(image.frame(), colors.yuv, image.x.first(i) + tap);
#pragma unroll
          for (int n = 0; n < 2; n++) {
            int rgb[3];
            read_any_rgb(colors.yuv, line_of(image.frame(), colors.yuv, min(row + n, to - 1)), column, rgb);
#pragma unroll
            for (int c = 0; c < C; c++) across[n][c] += pick(rgb, colors.channels[c]) * weight;
          }
        } else {
#pragma unroll
          for (int c = 0; c < C; c++) {
            const u8 *at = start + tap * image.column + image.channel[c];
            across[0][c] += __ldg(at) * weight;
            across[1][c] += __ldg(at + below) * weight;
          }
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

// OpenCV's filters without tables, for lone pictures, boxes and YUV frames. The pictures and their places are in the
// kernel's parameters, and each block works out its own taps. So a call is one launch, and needs no
// memory besides its output.
#pragma once

#include "common.cuh"

// As many words as the 4 KiB of a kernel's parameters hold. First come the five of each `Picture`.
// One picture serves every place. Then each place has two words for y and two for x:
// `resized << 16 | length of the window`, and `corner << 16 | start of the window`.
struct Batch {
  Job job;
  Colors colors;
  u64 pictures, words[488];
};

// What one output row or column is made from. Padding has the taps of the nearest pixel, so that no
// load waits behind a branch. A wide picture's weights are the bits of floats.
struct alignas(16) Taps {
  int weights[2], inside, pixels[2];
  Line lines[2];
};

// A block makes a square of LANES pixels a side, and a thread makes ROWS of one column at a time.
const int ROWS = 4;

// With ACROSS = 1, no column of the block has a second pixel. That is so for `NEAREST`, and whenever
// the width shrinks by an odd whole number, as from 1,920 to 640.
template <int C, bool YUV, int ACROSS, bool DEEP = false>
__device__ void mix(const Batch &batch, const Picture &picture, const Taps &across, const Taps *down, int x, int top) {
  const Job &job = batch.job;
  const Colors &colors = batch.colors;
  const int P = YUV ? 3 : C;
  int a0 = across.weights[0], a1 = across.weights[1];
  bool inside = across.inside;
  Column columns[ACROSS];
#pragma unroll
  for (int n = 0; n < ACROSS; n++) {
    if constexpr (YUV) columns[n] = column_of(picture, colors.yuv, across.pixels[n]);
    else columns[n].y = picture.data + across.pixels[n] * picture.column;
  }
#pragma unroll 1
  for (int row = threadIdx.y * ROWS; row < LANES && top + row < job.height; row += WARPS * ROWS) {
    int levels[ROWS][P] = {}, any = 0;
#pragma unroll
    for (int r = 0; r < ROWS; r++) any |= down[row + r].inside;
    if (any) {
#pragma unroll
      for (int r = 0; r < ROWS; r++) {
        const Taps &taps = down[row + r];
        int pixels[2][ACROSS][P];
#pragma unroll
        for (int m = 0; m < 2; m++)
#pragma unroll
          for (int n = 0; n < ACROSS; n++) {
            if constexpr (YUV) {
              read_rgb<DEEP>(colors.yuv, taps.lines[m], columns[n], pixels[m][n]);
            } else {
#pragma unroll
              for (int c = 0; c < P; c++) pixels[m][n][c] = __ldg(columns[n].y + colors.channels[c] * picture.plane + taps.lines[m].y);
            }
          }
#pragma unroll
        for (int c = 0; c < P; c++) {
          int above = (pixels[0][0][c] * a0 + pixels[0][ACROSS - 1][c] * a1) >> 4;
          int below = (pixels[1][0][c] * a0 + pixels[1][ACROSS - 1][c] * a1) >> 4;
          levels[r][c] = ((above * taps.weights[0] >> 16) + (below * taps.weights[1] >> 16) + 2) >> 2;
        }
      }
    }
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
      int chosen[C];
#pragma unroll
      for (int c = 0; c < C; c++) {
        if constexpr (YUV) chosen[c] = pick(levels[r], colors.channels[c]);
        else chosen[c] = levels[r][c];
      }
      if (top + row + r < job.height) store(job, x, top + row + r, inside && down[row + r].inside, chosen);
    }
  }
}

// A tap without weight is left out, so that a NaN there does not spread.
__device__ float weigh(float first, float second, const Taps &taps) {
  float a = __int_as_float(taps.weights[0]), b = __int_as_float(taps.weights[1]);
  return (a != 0 ? __fmul_rn(first, a) : -0.0f) + (b != 0 ? __fmul_rn(second, b) : -0.0f);
}

// Resizes U16 to U16 or F32 to F32.
template <int C, class T> __device__ void mix_wide(const Batch &batch, const Picture &picture, const Taps &across, const Taps *down, int x, int top) {
  const Job &job = batch.job;
#pragma unroll 4
  for (int row = threadIdx.y; row < LANES; row += WARPS) {
#pragma unroll
    for (int c = 0; c < C; c++) {
      auto read = [&](int m, int n) -> float {
        return __ldg((const T *)(picture.data + batch.colors.channels[c] * picture.plane + down[row].lines[m].y + across.pixels[n] * picture.column));
      };
      float value = weigh(weigh(read(0, 0), read(0, 1), across), weigh(read(1, 0), read(1, 1), across), down[row]);
      if (top + row < job.height) store_wide(job, x, top + row, c, across.inside && down[row].inside ? value : job.pad[c]);
    }
  }
}

template <int C, bool YUV, bool WIDE = false> __device__ void direct(const Batch &batch) {
  __shared__ Taps tables[2][LANES];
  const Job &job = batch.job;
  int at = batch.pictures == 1 ? 0 : 5 * blockIdx.z, x = blockIdx.x * LANES + threadIdx.x, top = blockIdx.y * LANES;
  const Picture picture = {(const u8 *)batch.words[at], batch.words[at + 1], batch.words[at + 2], batch.words[at + 3],
                           (int)batch.words[at + 4], (int)(batch.words[at + 4] >> 32)};
  bool single = true;
  // The first warp works out the rows, and the second the columns.
  if (int axis = threadIdx.y; axis < 2) {
    int place = 5 * batch.pictures + 4 * blockIdx.z + 2 * axis;
    long long size = batch.words[place], start = batch.words[place + 1], to = size >> 16;
    long long position = (axis ? x : top + (int)threadIdx.x) - (start >> 16), nearest = max(0ll, min(position, to - 1));
    Pair pair = opencv(size & 0xffff, to, job.filter, nearest);
    if (WIDE && pair.first == pair.last) pair.fraction = 0;
    Taps &taps = tables[axis][threadIdx.x];
    taps.inside = position == nearest;
#pragma unroll
    for (int n = 0; n < 2; n++) {
      int pixel = (start & 0xffff) + (n ? pair.last : pair.first);
      taps.weights[n] = WIDE ? __float_as_int(n ? pair.fraction : 1 - pair.fraction) : pair.weight(n);
      taps.pixels[n] = pixel;
      if constexpr (YUV) taps.lines[n] = line_of(picture, batch.colors.yuv, pixel);
      else taps.lines[n].y = pixel * picture.row;
    }
    single = axis == 0 || pair.first == pair.last;
  }
  single = __syncthreads_and(single);
  if (x >= job.width) return;
  if (WIDE && job.type == U16) mix_wide<C, u16>(batch, picture, tables[1][threadIdx.x], tables[0], x, top);
  else if (WIDE) mix_wide<C, float>(batch, picture, tables[1][threadIdx.x], tables[0], x, top);
  else if (YUV && batch.colors.yuv.format == P010) mix<C, YUV, 2, true>(batch, picture, tables[1][threadIdx.x], tables[0], x, top);
  else if (single) mix<C, YUV, 1>(batch, picture, tables[1][threadIdx.x], tables[0], x, top);
  else mix<C, YUV, 2>(batch, picture, tables[1][threadIdx.x], tables[0], x, top);
}

// What every resizing kernel uses: the job, OpenCV's taps, YUV pixels, and the output.
#pragma once

#include "dtypes.h" // Made by bin/kernels from the table of element types.

typedef unsigned long long u64;
typedef unsigned char u8;
typedef unsigned short u16;

const int WARPS = 4, LANES = 32;

enum Filter { NEAREST, LINEAR, PILLOW_BILINEAR, PILLOW_BICUBIC };
enum Format { NV12, I420, YUYV, P010, I444 };
enum Turn { TRANSPOSES = 1, FLIPS_ROWS = 2, FLIPS_COLUMNS = 4 };

// The bytes from one row, column and channel to the next. For YUV, the size of the luma plane too.
struct Picture {
  const u8 *data;
  u64 row, column, plane;
  int height, width;
};

// yuv.rs explains the formats and these weights.
struct Yuv {
  Format format;
  int turn, luma, red_v, green_u, green_v, blue_u, bias[3];
};

// Keep it within 128 bytes. With a larger one the compiler gives `tiled` a third more registers.
struct Job {
  const struct Image *images;
  char *dst;
  u64 image, channel, row, column;
  int height, width;
  Type type;
  Filter filter;
  int tile_rows;
  float pad[4], scale[4], shift[4];
};

// The source channel of each output channel, and how to read frames. The kernels of kernels.cu need neither.
struct Colors {
  int channels[4];
  Yuv yuv;
};

// The intrinsics keep the compiler from fusing two roundings into one, which the host does not.
__device__ double mul(double a, double b) { return __dmul_rn(a, b); }

// Two source pixels, and the share of the second. At an edge they are the same pixel.
struct Pair {
  int first, last;
  float fraction;

  __device__ int weight(int tap) const { return __float2int_rn((tap ? fraction : 1 - fraction) * 2048); }
};

__device__ Pair opencv(int from, double to, Filter filter, double position) {
  double scale = 1.0 / (to / from);
  float centre = mul(position + 0.5, scale) - 0.5, fraction = filter == NEAREST ? 0 : centre - floorf(centre);
  int left = filter == NEAREST ? (int)mul(position, scale) : (int)floorf(centre);
  return {max(0, min(left, from - 1)), max(0, min(left + (fraction > 0), from - 1)), fraction};
}

// Where a row of pixels starts in each of a YUV frame's planes.
struct Line {
  u64 y, u, v;
};

__device__ Line stored_row(const Picture &frame, const Yuv &yuv, int row) {
  if (yuv.turn & FLIPS_ROWS) row = frame.height - 1 - row;
  u64 y = row * frame.row, shared = (frame.height + row / 2) * frame.row, plane = frame.height * frame.row;
  if (yuv.format == YUYV) return {y, y + frame.plane, y + frame.plane + frame.column};
  if (yuv.format == I444) return {y, y + plane, y + 2 * plane};
  if (yuv.format != I420) return {y, shared, shared + frame.column};
  auto half = [&](int index) { return (frame.height + index / 2) * frame.row + index % 2 * (frame.width / 2) * frame.column; };
  return {y, half(row / 2), half((frame.height + 1) / 2 + row / 2)};
}

__device__ Line stored_column(const Picture &frame, const Yuv &yuv, int column) {
  if (yuv.turn & FLIPS_COLUMNS) column = frame.width - 1 - column;
  u64 shared = (yuv.format == I420 ? column >> 1 : yuv.format == I444 ? column : column & ~1) * frame.column;
  return {column * frame.column, shared, shared};
}

// For a row of the upright picture.
__device__ Line line_of(const Picture &frame, const Yuv &yuv, int row) {
  return yuv.turn & TRANSPOSES ? stored_column(frame, yuv, row) : stored_row(frame, yuv, row);
}

// Where an upright column's samples are, before a `Line` is added, and the bytes to a sample's high byte.
struct Column {
  const u8 *y, *u, *v;
  u64 high;
};

__device__ Column column_of(const Picture &frame, const Yuv &yuv, int column) {
  Line at = yuv.turn & TRANSPOSES ? stored_row(frame, yuv, column) : stored_column(frame, yuv, column);
  return {frame.data + at.y, frame.data + at.u, frame.data + at.v, frame.plane};
}

template <bool DEEP> __device__ int sample(const u8 *at, u64 high) { return DEEP ? __ldg(at + high) << 2 | __ldg(at) >> 6 : __ldg(at); }

// DEEP says that the format is P010.
template <bool DEEP> __device__ void read_rgb(const Yuv &yuv, const Line &line, const Column &column, int (&rgb)[3]) {
  int y = sample<DEEP>(column.y + line.y, column.high) * yuv.luma;
  int u = sample<DEEP>(column.u + line.u, column.high), v = sample<DEEP>(column.v + line.v, column.high);
  rgb[0] = y + v * yuv.red_v + yuv.bias[0];
  rgb[1] = y + u * yuv.green_u + v * yuv.green_v + yuv.bias[1];
  rgb[2] = y + u * yuv.blue_u + yuv.bias[2];
#pragma unroll
  for (int c = 0; c < 3; c++) rgb[c] = max(min(rgb[c] >> 16, 255), 0);
}

__device__ void read_any_rgb(const Yuv &yuv, const Line &line, const Column &column, int (&rgb)[3]) {
  if (yuv.format == P010) read_rgb<true>(yuv, line, column, rgb);
  else read_rgb<false>(yuv, line, column, rgb);
}

// An index that is not a constant would move the array out of its registers.
__device__ int pick(const int (&rgb)[3], int channel) { return channel == 0 ? rgb[0] : channel == 1 ? rgb[1] : rgb[2]; }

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

__device__ float to_u16(float value) { return fminf(fmaxf(rintf(value), 0), 65535); }

// For a lone picture of U16 or F32.
__device__ void store_wide(const Job &job, int x, int y, int c, float value) {
  char *at = job.dst + c * job.channel + y * job.row + x * job.column;
  if (job.type == U16) *(u16 *)at = to_u16(value);
  else *(float *)at = value;
}

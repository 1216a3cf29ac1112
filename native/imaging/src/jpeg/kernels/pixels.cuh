// Turns a picture's planes into upright pixels, with libjpeg's upsampling and colour conversion.
#pragma once

#include "blocks.cuh"

// A component's samples for the eight pixels from `x`, which is a multiple of 8.
DEVICE void upsample(const Component &component, u32 x, u32 y, int (&samples)[8]) {
  const u32 wide = component.stretch[0], tall = component.stretch[1], last = component.width - 1;
  const u32 pitch = component.across * 8;
  const Span<const u8> bytes = {(const u8 *)component.plane.start, component.plane.len * 8};
  const Span<const u32> words = {(const u32 *)component.plane.start, component.plane.len * 2};
  auto start_of = [&](u32 row) { return (row - component.top * 8) * pitch - component.left * 8; };
  auto byte = [](u32 word, int index) { return (int)(word >> index % 4 * 8 & 255); };
  if (wide == 1 && tall == 1) {
    Eight own = component.plane[(start_of(y) + x) / 8];
#pragma unroll
    for (int n = 0; n < 8; n++) samples[n] = byte(n < 4 ? own.low : own.high, n);
    return;
  }
  if (!component.blends) {
    u32 start = start_of(y / tall);
#pragma unroll
    for (int n = 0; n < 8; n++) samples[n] = bytes[start + min((x + n) / wide, last)];
    return;
  }
  // A pixel has three parts of the nearest row and one of the next nearest, and likewise across.
  u32 row = y >> (tall - 1), other = tall == 1 ? row : y & 1 ? min(row + 1, component.height - 1) : max(row, 1u) - 1;
  u32 near = start_of(row), far = start_of(other);
  if (wide == 1) {
    Eight own = component.plane[(near + x) / 8], next = component.plane[(far + x) / 8];
#pragma unroll
    for (int n = 0; n < 8; n++)
      samples[n] = (3 * byte(n < 4 ? own.low : own.high, n) + byte(n < 4 ? next.low : next.high, n) + 1 + (y & 1)) >> 2;
    return;
  }
  u32 first = x / 2, own = words[(near + first) / 4], next = words[(far + first) / 4];
  u32 left = max(first, 1u) - 1, right = min(first + 4, last);
  int columns[6];
  columns[0] = 3 * bytes[near + left] + bytes[far + left], columns[5] = 3 * bytes[near + right] + bytes[far + right];
#pragma unroll
  for (int n = 0; n < 4; n++) columns[n + 1] = 3 * byte(own, n) + byte(next, n);
#pragma unroll
  for (int n = 0; n < 4; n++) {
    int middle = 3 * columns[n + 1];
    samples[2 * n] = (middle + columns[n] + (tall == 1 ? 4 : 8)) >> 4;
    samples[2 * n + 1] = (middle + (first + n < last ? columns[n + 2] : columns[n + 1]) + (tall == 1 ? 8 : 7)) >> 4;
  }
}

// Eight pixels in the channels of the picture's mode. Grey is in the first.
DEVICE void eight_pixels(const Picture &picture, u32 x, u32 y, int (&pixels)[3][8]) {
  const Colour colour = picture.colour;
  upsample(picture.components[0], x, y, pixels[0]);
  if (colour == GRAY) {
#pragma unroll
    for (int n = 0; n < 8; n++) pixels[1][n] = pixels[2][n] = pixels[0][n];
    return;
  }
  upsample(picture.components[1], x, y, pixels[1]), upsample(picture.components[2], x, y, pixels[2]);
  if (colour == YCBCR || colour == YCCK) {
#pragma unroll
    for (int n = 0; n < 8; n++) {
      int luma = pixels[0][n] * 65536 + 32768, blue = pixels[1][n] - 128, red = pixels[2][n] - 128;
      pixels[0][n] = to_byte((luma + 91881 * red) >> 16);
      pixels[1][n] = to_byte((luma - 22554 * blue - 46802 * red) >> 16);
      pixels[2][n] = to_byte((luma + 116130 * blue) >> 16);
    }
  }
  // As `without_ink` in picture.rs. A JPEG stores its inks inverted, and YCCK inverts them again.
  if (colour >= CMYK) {
    int white[8];
    upsample(picture.components[3], x, y, white);
#pragma unroll
    for (int n = 0; n < 24; n++) {
      int &level = pixels[n / 8][n % 8];
      level = white[n % 8] - ((colour == CMYK ? 255 - level : level) * white[n % 8] + 127) / 255;
    }
  }
  if (picture.mode == TO_GRAY) {
#pragma unroll
    for (int n = 0; n < 8; n++) pixels[0][n] = (pixels[0][n] * 19595 + pixels[1][n] * 38470 + pixels[2][n] * 7471 + 32768) >> 16;
  } else if (picture.mode == TO_BGR) {
#pragma unroll
    for (int n = 0; n < 8; n++) {
      int red = pixels[0][n];
      pixels[0][n] = pixels[2][n], pixels[2][n] = red;
    }
  }
}

// A block makes one tile of the window. It turns the tile upright in shared memory, so that whole
// words can be written whatever the orientation and the width. It also reports the picture's verdict.
KERNEL(make_pixels, 256) {
  const int THREADS = 256, GROUPS = TILE_WIDTH / 8;
  // A spare word lies before and after each row.
  SHARED u32 tile[TILE_WIDTH * (TILE_HEIGHT * 3 / 4 + 1) + 1];
  const Task task = TASK;
  const Picture &picture = launch.pictures[task.picture];
  if (task.index == 0)
    each<THREADS>([&](int thread) {
      if (thread == 0) *picture.verdict = picture.fault;
    });
  if (picture.fault) return;
  const u32 *window = picture.window, across = (window[2] - window[0] + TILE_WIDTH - 1) / TILE_WIDTH;
  const u32 left = window[0] + task.index % across * TILE_WIDTH, top = window[1] + task.index / across * TILE_HEIGHT;
  const u32 width = at_most(window[2] - left, TILE_WIDTH), height = at_most(window[3] - top, TILE_HEIGHT);
  const bool transposed = picture.transposed, flip_x = picture.flips[0], flip_y = picture.flips[1];
  const u32 channels = picture.mode == TO_GRAY ? 1 : 3, pitch = (transposed ? TILE_HEIGHT : TILE_WIDTH) * 3 / 4 + 1;
  each<THREADS>([&](int thread) {
    const u32 x = thread % GROUPS * 8;
#pragma unroll 1
    for (u32 y = thread / GROUPS; x < width && y < height; y += THREADS / GROUPS) {
      int pixels[3][8];
      eight_pixels(picture, left + x, top + y, pixels);
      const u32 row = flip_y ? height - 1 - y : y;
      if (!transposed && !flip_x && channels == 3) {
#pragma unroll
        for (int at = 0; at < 6; at++) {
          u32 word = 0;
#pragma unroll
          for (int n = 4 * at; n < 4 * at + 4; n++) word += (u32)pixels[n % 3][n / 3] << n % 4 * 8;
          tile[1 + row * pitch + x * 3 / 4 + at] = word;
        }
        continue;
      }
#pragma unroll
      for (int n = 0; n < 8; n++) {
        if (x + n >= width) continue;
        u32 column = flip_x ? width - 1 - x - n : x + n;
        u8 *at = (u8 *)(tile + 1 + (transposed ? column : row) * pitch) + (transposed ? row : column) * channels;
        at[0] = pixels[0][n];
        if (channels == 3) at[1] = pixels[1][n], at[2] = pixels[2][n];
      }
    }
  });
  const u32 x = flip_x ? picture.width - left - width : left, y = flip_y ? picture.height - top - height : top;
  const u32 rows = transposed ? width : height;
  const int bytes = (transposed ? height : width) * channels;
  const u32 stride = (transposed ? picture.height : picture.width) * channels;
  const u32 corner = (transposed ? x : y) * stride + (transposed ? y : x) * channels;
  each<THREADS>([&](int thread) {
    const Span<u8> pixels = picture.pixels;
    for (u32 row = thread / 32; row < rows; row += THREADS / 32) {
      const u32 start = corner + row * stride;
      const int skew = start % 4;
      for (int at = thread % 32; 4 * at - skew < bytes; at += 32) {
        u32 word = after(tile[1 + row * pitch + at], tile[row * pitch + at], 8 * skew);
        int first = 4 * at - skew;
        if (first >= 0 && first + 4 <= bytes) {
          require(start + first + 4 <= pixels.len);
          *(u32 *)&pixels[start + first] = word;
        } else {
          for (int n = max(first, 0); n < min(first + 4, bytes); n++) pixels[start + n] = word >> (n - first) * 8;
        }
      }
    }
  });
}

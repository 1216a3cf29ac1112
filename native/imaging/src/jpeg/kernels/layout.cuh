// What the CPU tells the kernels. layout.rs has the same structs, and explains their fields.
#pragma once

#include "portable.cuh"

const int LANE_WORDS = 32, LANE_BITS = 32 * LANE_WORDS, LANES = 256;
const int BLOCKS = 128;
const int TILE_WIDTH = 128, TILE_HEIGHT = 32;
const int QUICK_BITS = 10, LONG_CODES = 448, END_OF_BLOCK = 127;

enum Colour : u32 { GRAY, YCBCR, RGB, CMYK, YCCK };
enum Mode : u32 { TO_RGB, TO_BGR, TO_GRAY };
enum Fault : u32 { NONE, DAMAGED, UNSYNCHRONISED, OVERFLOW };

struct Table {
  u16 quick[1 << QUICK_BITS], long_codes[LONG_CODES];
};

struct Interval {
  u32 first_lane, end;
};

struct alignas(8) Eight {
  u32 low, high;
};

struct Component {
  Span<Eight> plane;
  Span<const u32> coefficients;
  u32 left, top, across, down;
  u32 width, height;
  u32 sampling[2], stretch[2], blends;
  u32 first_slot, table, unused;
  u16 steps[64];
};

struct Picture {
  Span<const u32> words;
  Span<const Interval> intervals;
  Span<const Table> tables;
  Span<u32> exits, entries, tails, starts;
  Span<short> levels;
  Span<u8> pixels;
  u32 *verdict;
  u32 lanes, units, units_across, interval_units, unit_blocks, period;
  u8 slots[10][2];
  u32 count;
  Colour colour;
  Mode mode;
  u32 width, height, window[4];
  u32 transposed, flips[2];
  Fault fault;
  Component components[4];
};

struct Task {
  u16 picture, component;
  u32 index;
};

struct Launch {
  Span<Picture> pictures;
  Span<const Task> tasks;
  u64 mends;
};

static_assert(sizeof(Table) == 2944 && sizeof(Picture) == 1112, "as in layout.rs");

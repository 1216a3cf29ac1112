// Turns blocks of coefficients into samples, with the arithmetic of libjpeg's integer IDCT: that of
// Loeffler, Ligtenberg and Moschytz, with constants of 13 bits.
#pragma once

#include "huffman.cuh"

// One pass, over eight values that are STEP apart. The numbers are unsigned so that they may wrap.
template <int STEP> DEVICE void idct(u32 *v, u32 rounding, int shift) {
  u32 sum = (v[0] + v[4 * STEP]) * 8192 + rounding, difference = (v[0] - v[4 * STEP]) * 8192 + rounding;
  u32 turned = (v[2 * STEP] + v[6 * STEP]) * 4433, outer = turned + v[2 * STEP] * 6270, inner = turned - v[6 * STEP] * 15137;
  u32 even[4] = {sum + outer, difference + inner, difference - inner, sum - outer};
  u32 a = v[STEP], b = v[3 * STEP], c = v[5 * STEP], d = v[7 * STEP];
  u32 all = (a + b + c + d) * 9633, ac = all - (a + c) * 3196, bd = all - (b + d) * 16069;
  u32 ad = (a + d) * 7373, bc = (b + c) * 20995;
  u32 odd[4] = {a * 12299 - ad + ac, b * 25172 - bc + bd, c * 16819 - bc + ac, d * 2446 - ad + bd};
#pragma unroll
  for (int n = 0; n < 4; n++) {
    v[n * STEP] = (int)(even[n] + odd[n]) >> shift;
    v[(7 - n) * STEP] = (int)(even[n] - odd[n]) >> shift;
  }
}

DEVICE u32 to_byte(int value) { return min(max(value, 0), 255); }

// The place in its block of each coefficient, in the order of the file.
#ifdef __CUDACC__
__device__
#endif
const u8 ZIGZAG[64] = {0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
                       41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
                       30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};

// A block's coefficients. The spare word puts each thread's in another bank.
union Block {
  u32 pairs[33];
  short values[66];
};

// A thread makes one block of a component's plane, from the file's codes or from the coefficients that
// libjpeg has read. Builds of libjpeg differ in how they overflow, so that is left to the CPU's.
KERNEL(make_planes, BLOCKS) {
  SHARED Block blocks[BLOCKS];
  SHARED Table table;
  // For each coefficient in the file's order, its quantisation step, above 8 bits for its place.
  SHARED u32 order[64];
  SHARED bool has_failed;
  const Task task = TASK;
  Picture &picture = launch.pictures[task.picture];
  const Component &component = picture.components[task.component];
  const bool is_coded = component.coefficients.len == 0;
  each<BLOCKS>([&](int thread) {
    if (thread == 0) has_failed = picture.fault;
    if (thread < 64) order[thread] = component.steps[ZIGZAG[thread]] << 8 | ZIGZAG[thread];
    if (!is_coded) return;
    const u32 *from = (const u32 *)&picture.tables[component.table];
    for (u32 at = thread; at < sizeof(Table) / 4; at += BLOCKS) ((u32 *)&table)[at] = from[at];
  });
  if (has_failed) return;
  each<BLOCKS>([&](int thread) {
    const u32 index = task.index * BLOCKS + thread, across = component.across, x = index % across, y = index / across;
    if (y >= component.down) return;
    Block &block = blocks[thread];
    u32 large = 0;
    auto set = [&](u32 place, int value) { block.values[place] = value, large |= (u32)value + 8192; };
    if (is_coded) {
#pragma unroll
      for (int at = 0; at < 32; at++) block.pairs[at] = 0;
      u32 column = component.left + x, row = component.top + y, h = component.sampling[0], v = component.sampling[1];
      u32 number = (row / v * picture.units_across + column / h) * picture.unit_blocks + component.first_slot + row % v * h + column % h;
      const Span<const u32> words = picture.words;
      const u32 last = words.len - 1;
      auto word = [&](u32 at) { return swap_bytes(words[min(at, last)]); };
      u32 at = picture.starts[number], high = word(at / 32), low = word(at / 32 + 1), coming_word = word(at / 32 + 2);
      set(0, picture.levels[number] * (int)(order[0] >> 8));
      for (u32 place = 0; place < 63;) {
        u32 coming = after(high, low, at);
        Code code = look_up(table, coming);
        u32 to = at + code.bits();
        if ((at ^ to) & 32) high = low, low = coming_word, coming_word = word(to / 32 + 2);
        at = to, place += code.advance();
        if (place < 64) set(order[place] & 63, code.value(coming) * (int)(order[place] >> 8));
      }
    } else {
      for (int at = 0; at < 32; at++) {
        u32 pair = component.coefficients[(u64)index * 32 + at];
        set(2 * at, (short)pair * component.steps[2 * at]), set(2 * at + 1, ((int)pair >> 16) * component.steps[2 * at + 1]);
      }
    }
    u32 values[64], far = 0;
#pragma unroll
    for (int at = 0; at < 32; at++) values[2 * at] = (short)block.pairs[at], values[2 * at + 1] = (int)block.pairs[at] >> 16;
#pragma unroll
    for (int column = 0; column < 8; column++) idct<8>(values + column, 1 << 10, 11);
    const Span<Eight> plane = component.plane;
#pragma unroll
    for (int row = 0; row < 8; row++) {
      // With 512 added, what has not overflowed is from 0 to 1,023.
      idct<1>(values + 8 * row, (1 << 17) + (512 << 18), 18);
      u32 halves[2] = {0, 0};
#pragma unroll
      for (int at = 0; at < 8; at++) far |= values[8 * row + at], halves[at / 4] += to_byte(values[8 * row + at] - 384) << at % 4 * 8;
      plane[(8 * y + row) * across + x] = {halves[0], halves[1]};
    }
    if (large >= 16384 || far >= 1024) picture.fault = OVERFLOW;
  });
}

// Finds where each block's codes start, and its DC level.
//
// The coded data is cut into lanes of LANE_BITS, and a thread follows the codes of one lane. It does
// not know in which state its lane begins, so it guesses. A wrong guess soon falls into step with the
// real codes, so most lanes end in the right state all the same. Each lane is then read again from
// the state in which the one before it ended, until no state changes. The method is Weissenberger and
// Schmidt's (arXiv 2111.09219).
#pragma once

#include "layout.cuh"

// What the next code and its value do.
struct Code {
  u32 entry;

  DEVICE int bits() const { return entry & 31; }
  DEVICE int size() const { return entry >> 5 & 15; }
  DEVICE int advance() const { return entry >> 9; }

  DEVICE int value(u32 coming) const {
    u32 raw = coming << (bits() - size());
    return (int)(raw >> 1 >> (31 - size())) - (raw >> 31 ? 0 : (1 << size()) - 1);
  }
};

// Every code takes a bit at least, and advances by one at least.
DEVICE Code look_up(const Table &table, u32 coming) {
  u32 entry = table.quick[coming >> (32 - QUICK_BITS)];
  if (entry & 31) return {entry};
  u32 index = (entry >> 8) * 2 + (coming << QUICK_BITS >> (32 - (entry >> 5 & 7)));
  require(index < LONG_CODES);
  return {table.long_codes[index]};
}

// A lane's exit is one word. Its low half is the state: the bits by which its last code reaches into
// the next lane, the position in the block, and the block's slot in its unit. Its high half counts
// the blocks that ended in the lane.
const u32 STATE = 0xffff, AT_START = 0, GUESS = 1 << 5;

// Shared memory has room for the tables of a baseline file. More are read where they are.
const int NEAR_TABLES = 4;

// A block's lanes, and the tables to read them with.
struct Lanes {
  // A row also has the next lane's first word, which puts the rows in different banks.
  u32 rows[LANES * (LANE_WORDS + 1) + 1];
  Table near[NEAR_TABLES];
  // The tables of the slot after each one: DC in the low byte, and AC above it.
  u32 following[10];
  // How many of each lane's bits are data, times two, plus one if the lane starts an interval.
  u16 ends[LANES];
  // The low byte of its interval's number.
  u8 intervals[LANES];

  DEVICE bool is_first(int lane) const { return ends[lane] & 1; }

  DEVICE void load(const Picture &picture, u32 first, int count) {
    each<LANES>([&](int thread) {
      const Span<const u32> words = picture.words;
      for (int at = thread; at <= count * LANE_WORDS; at += LANES) {
        u32 word = swap_bytes(words[(u64)first * LANE_WORDS + at]), place = at + at / LANE_WORDS;
        rows[place] = word;
        if (at && at % LANE_WORDS == 0) rows[place - 1] = word;
      }
      const u32 *from = (const u32 *)picture.tables.start;
      for (u32 at = thread; at < at_most(picture.tables.len, NEAR_TABLES) * sizeof(Table) / 4; at += LANES) ((u32 *)near)[at] = from[at];
      if (thread < picture.period) {
        const u8 *slot = picture.slots[thread + 1 == picture.period ? 0 : thread + 1];
        following[thread] = slot[0] | slot[1] << 8;
      }
      if (thread >= count) return;
      u32 lane = first + thread, interval = interval_of(picture, lane);
      const Interval own = picture.intervals[interval];
      intervals[thread] = interval, ends[thread] = 2 * at_most(own.end - lane * LANE_BITS, LANE_BITS) + (own.first_lane == lane);
    });
  }

  static DEVICE u32 interval_of(const Picture &picture, u32 lane) {
    u32 low = 0, high = picture.intervals.len;
    while (high - low > 1) {
      u32 middle = (low + high) / 2;
      if (picture.intervals[middle].first_lane <= lane) low = middle;
      else high = middle;
    }
    return low;
  }

  // Follows a lane's codes from a state, and gives its exit. `visit` gets each code with the bits that
  // it begins, its place in its block, the blocks so far, and the position after it. It may stop the walk.
  template <class Visit> DEVICE u32 walk(const Picture &picture, int lane, u32 state, Visit visit) const {
    if (picture.tables.len > NEAR_TABLES) return walk(picture.tables, picture.period, lane, state, visit);
    return walk(near, picture.period, lane, state, visit);
  }

  template <class Tables, class Visit> DEVICE u32 walk(const Tables &tables, u32 period, int lane, u32 state, Visit visit) const {
    const u32 *row = rows + lane * (LANE_WORDS + 1);
    u32 at = state & 31, place = state >> 5 & 63, slot = state >> 11 & 15, blocks = 0, end = ends[lane] / 2;
    require(slot < period);
    u32 own = following[slot ? slot - 1 : period - 1];
    u32 ac = own >> 8, table = place ? ac : own & 255, high = row[0], low = row[1];
    while (at < end) {
      // These two loads are not always needed, but they overlap with the look-up's.
      u32 third = row[at / 32 + 2], next = following[slot], coming = after(high, low, at);
      Code code = look_up(tables[table], coming);
      u32 to = at + code.bits();
      if ((at ^ to) & 32) high = low, low = third;
      if (!visit(code, coming, place, blocks, to)) break;
      at = to, place += code.advance(), table = ac;
      if (place >= 64) {
        place = 0, blocks++, table = next & 255, ac = next >> 8;
        slot = slot + 1 == period ? 0 : slot + 1;
      }
    }
    return (at & 31) | place << 5 | slot << 11 | blocks << 16;
  }
};

// Some streams never fall into step, such as a large area of one colour with codes of one bit. So a
// group gives up after this many rounds, where one with many short blocks counts for several.
const u32 MOST_EFFORT = 256;

// Brings a group of LANES lanes into step. The first launch guesses the state at the group's start.
// The second, which `mends`, takes it from the group before, and has nothing to do if that was the guess.
KERNEL(synchronise, LANES) {
  SHARED Lanes lanes;
  SHARED u32 exits[LANES], waiting[2], inherited, tail, latest, effort;
  SHARED u16 entries[LANES];
  SHARED u8 queue[LANES];
  SHARED bool is_settled;
  const Task task = TASK;
  Picture &picture = launch.pictures[task.picture];
  const u32 first = task.index * LANES;
  const int count = at_most(picture.lanes - first, LANES);
  if (launch.mends) {
    // The group before may be changing its exit, so only one thread reads it.
    each<LANES>([&](int thread) {
      if (thread > 0) return;
      is_settled = picture.fault || picture.intervals[Lanes::interval_of(picture, first)].first_lane == first;
      if (!is_settled) inherited = picture.exits[first - 1] & STATE, is_settled = inherited == picture.entries[task.index];
    });
    if (is_settled) return;
  }
  lanes.load(picture, first, count);
  each<LANES>([&](int lane) {
    if (lane == 0) waiting[0] = launch.mends ? 1 : count, tail = effort = 0;
    if (lane >= count) return;
    queue[lane] = lane;
    if (lanes.is_first(lane)) entries[lane] = AT_START;
    else if (!launch.mends) entries[lane] = GUESS;
    else entries[lane] = lane ? picture.exits[first + lane - 1] & STATE : inherited;
    if (launch.mends) exits[lane] = picture.exits[first + lane];
  });
  // Each round settles one more lane at least. The lanes that must be read again go to the first
  // threads, which keeps the warps full.
  for (int round = 0; waiting[round & 1] > 0 && effort < MOST_EFFORT; round++) {
    each<LANES>([&](int thread) {
      if (thread == 0) waiting[~round & 1] = 0;
      if (thread >= waiting[round & 1]) return;
      int lane = queue[thread];
      exits[lane] = lanes.walk(picture, lane, entries[lane], [](Code, u32, u32, u32, u32) { return true; });
      if (thread == 0) latest = exits[lane] >> 16;
    });
    each<LANES>([&](int lane) {
      if (lane == 0) effort += 1 + latest / 64;
      if (lane == 0 || lane >= count || lanes.is_first(lane) || entries[lane] == (exits[lane - 1] & STATE)) return;
      entries[lane] = exits[lane - 1] & STATE, queue[fetch_add(&waiting[~round & 1], 1)] = lane;
    });
  }
  each<LANES>([&](int lane) {
    if (lane >= count) return;
    picture.exits[first + lane] = exits[lane];
    if (lanes.intervals[lane] == lanes.intervals[count - 1]) fetch_add(&tail, exits[lane] >> 16);
  });
  each<LANES>([&](int thread) {
    if (thread > 0) return;
    picture.entries[task.index] = entries[0], picture.tails[task.index] = tail;
    if (effort >= MOST_EFFORT) picture.fault = UNSYNCHRONISED;
  });
}

// Reads each lane once more, now from its true state. Notes each block's DC difference and where its
// AC codes start, and finds any damage: an unknown code, a block that is too long, or too few blocks.
KERNEL(locate, LANES) {
  SHARED Lanes lanes;
  SHARED Sums<LANES> sums;
  SHARED u32 carried;
  const Task task = TASK;
  Picture &picture = launch.pictures[task.picture];
  const u32 first = task.index * LANES;
  const int count = at_most(picture.lanes - first, LANES);
  lanes.load(picture, first, count);
  each<LANES>([&](int lane) {
    if (lane == 0) carried = 0;
    sums.set(lane, lane < count ? picture.exits[first + lane] >> 16 : 0, lane < count && lanes.is_first(lane));
  });
  each<LANES>([&](int thread) {
    u32 blocks = 0, since = picture.intervals[Lanes::interval_of(picture, first)].first_lane / LANES;
    for (u32 group = since + thread; group < task.index; group += LANES) blocks += picture.tails[group];
    if (blocks) fetch_add(&carried, blocks);
  });
  sums.add_up();
  each<LANES>([&](int thread) {
    if (thread >= count || picture.fault) return;
    const u32 lane = first + thread, interval = Lanes::interval_of(picture, lane), origin = lane * LANE_BITS;
    const u32 state = lanes.is_first(thread) ? AT_START : picture.exits[lane - 1] & STATE;
    if (thread == 0 && state != picture.entries[task.index]) picture.fault = UNSYNCHRONISED;
    u32 earlier = sums.values[0][thread] - (picture.exits[lane] >> 16) + (sums.restarts[0][thread] ? 0 : carried);
    const u32 unit = interval * picture.interval_units, index = unit * picture.unit_blocks + earlier;
    const u32 blocks = min(picture.interval_units, picture.units - unit) * picture.unit_blocks;
    if (earlier >= blocks) return;
    const u32 wanted = blocks - earlier, room = picture.intervals[interval].end - origin;
    const Span<u32> starts = picture.starts;
    const Span<short> levels = picture.levels;
    bool is_bad = false;
    u32 exit = lanes.walk(picture, thread, state, [&](Code code, u32 coming, u32 place, u32 done, u32 to) {
      if (done == wanted) return false;
      is_bad |= to > room || (place + code.advance() > 64 && code.advance() != END_OF_BLOCK);
      if (place == 0) starts[index + done] = origin + to, levels[index + done] = code.value(coming);
      return true;
    });
    if (is_bad || (room <= LANE_BITS && exit >> 16 < wanted)) picture.fault = DAMAGED;
  });
}

// Turns one component's DC differences into levels. Each thread takes a run of units.
KERNEL(add_levels, 1024) {
  const int THREADS = 1024;
  SHARED Sums<THREADS> sums;
  const Task task = TASK;
  const Picture &picture = launch.pictures[task.picture];
  if (picture.fault) return;
  const Component &component = picture.components[task.component];
  const u32 units = picture.units, run = (units + THREADS - 1) / THREADS, interval = picture.interval_units;
  const u32 blocks = component.sampling[0] * component.sampling[1], step = picture.unit_blocks, slot = component.first_slot;
  const Span<short> levels = picture.levels;
  // Gives the sum since the run's last restart, and whether it has one.
  auto add = [&](int thread, u32 &sum, bool writes) {
    bool restarts = false;
    for (u32 unit = thread * run, left = (interval - unit % interval) % interval; unit < min((thread + 1) * run, units); unit++, left--) {
      if (left == 0) sum = 0, left = interval, restarts = true;
      for (u32 at = unit * step + slot; at < unit * step + slot + blocks; at++) {
        sum += levels[at];
        if (writes) levels[at] = sum;
      }
    }
    return restarts;
  };
  each<THREADS>([&](int thread) {
    u32 sum = 0;
    bool restarts = add(thread, sum, false);
    sums.set(thread, sum, restarts);
  });
  sums.add_up();
  each<THREADS>([&](int thread) {
    u32 sum = thread ? sums.values[0][thread - 1] : 0;
    add(thread, sum, true);
  });
}

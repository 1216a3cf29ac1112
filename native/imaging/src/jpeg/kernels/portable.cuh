// Lets the decoder's kernels compile for the CPU too, where tests and the fuzzer run them.
//
// A kernel is a series of steps. `each` runs one step in all the threads of a block, and returns when
// all have finished it. What a thread keeps from one step to the next is in SHARED memory.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef long long i64;

#ifdef __CUDACC__

#define DEVICE __device__ __forceinline__
#define SHARED __shared__
#define KERNEL(name, threads) extern "C" __global__ void __launch_bounds__(threads) name(const Launch launch)
#define TASK launch.tasks[blockIdx.x]

template <int THREADS, class Step> DEVICE void each(Step step) {
  step((int)threadIdx.x);
  __syncthreads();
}

DEVICE void require(bool) {}
DEVICE u32 fetch_add(u32 *at, u32 more) { return atomicAdd(at, more); }
DEVICE u32 swap_bytes(u32 word) { return __byte_perm(word, 0, 0x0123); }
// 32 bits of the 64 in `high` and `low`: those after the first `skip % 32`.
DEVICE u32 after(u32 high, u32 low, u32 skip) { return __funnelshift_l(low, high, skip); }

#else

#define DEVICE inline
#define SHARED
#define KERNEL(name, threads) extern "C" void gpu_mat_##name(const Launch launch, u32 block)
#define TASK launch.tasks[block]

// The order alternates, so that a step which depends on it gives wrong results.
template <int THREADS, class Step> void each(Step step) {
  static thread_local bool backwards;
  backwards = !backwards;
  for (int thread = 0; thread < THREADS; thread++) step(backwards ? THREADS - 1 - thread : thread);
}

inline void require(bool holds) {
  if (!holds) __builtin_trap();
}

inline u32 fetch_add(u32 *at, u32 more) { return (*at += more) - more; }
inline u32 swap_bytes(u32 word) { return __builtin_bswap32(word); }
inline u32 after(u32 high, u32 low, u32 skip) { return ((u64)high << 32 | low) << (skip & 31) >> 32; }
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }

#endif

DEVICE u32 at_most(u32 value, u32 most) { return min(value, most); }

// An array in global memory. On the CPU, each access is checked.
template <class T> struct Span {
  T *start;
  u64 len;

  DEVICE T &operator[](u64 index) const {
    require(index < len);
    return start[index];
  }
};

// Running sums over a block's threads, which begin anew at each that `restarts`.
template <int THREADS> struct Sums {
  u32 values[2][THREADS];
  bool restarts[2][THREADS];

  DEVICE void set(int thread, u32 value, bool restart) { values[0][thread] = value, restarts[0][thread] = restart; }

  // Afterwards `values[0]` includes each thread's own, and `restarts[0]` says whether any up to it did.
  DEVICE void add_up() {
    static_assert(THREADS == 256 || THREADS == 1024, "an even number of steps must end in [0]");
    for (int reach = 1, from = 0; reach < THREADS; reach *= 2, from ^= 1)
      each<THREADS>([&](int thread) {
        bool alone = thread < reach || restarts[from][thread];
        values[from ^ 1][thread] = values[from][thread] + (alone ? 0 : values[from][thread - reach]);
        restarts[from ^ 1][thread] = restarts[from][alone ? thread : thread - reach];
      });
  }
};

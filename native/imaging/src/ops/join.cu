// Copies many strided arrays in one launch, each with its own row of blocks. See join.rs.

typedef unsigned int u32;
typedef unsigned long long u64;

enum { MAX_PIECES = 96, MAX_WORDS = 480 };

// The words of one piece. After them come a size and two strides for each axis, innermost first.
// A piece is `COUNT` units of 1 to 16 bytes, in contiguous runs of `RUN` units.
enum { DST, SRC, COUNT, RUN, UNIT_AND_AXES, HEADER };

struct Job {
  u64 words[MAX_WORDS];
  unsigned short starts[MAX_PIECES];
};

template <typename Index, typename Unit>
__device__ __forceinline__ void copy(const Job &job, u32 start) {
  u64 count = job.words[start + COUNT], step = (u64)gridDim.x * blockDim.x;
  u32 axes = job.words[start + UNIT_AND_AXES] >> 32;
  Index run = job.words[start + RUN];
  for (u64 unit = (u64)blockIdx.x * blockDim.x + threadIdx.x; unit < count; unit += step) {
    Index rest = axes == 0 ? 0 : (Index)unit / run;
    u64 within = (unit - (u64)rest * run) * sizeof(Unit);
    u64 dst = job.words[start + DST] + within, src = job.words[start + SRC] + within;
#pragma unroll 1
    for (u32 axis = 0; axis < axes; axis++) {
      u32 at = start + HEADER + 3 * axis;
      Index size = job.words[at], outer = axis + 1 == axes ? 0 : rest / size;
      u64 position = rest - outer * size;
      dst += position * job.words[at + 1];
      src += position * job.words[at + 2];
      rest = outer;
    }
    *(Unit *)dst = *(const Unit *)src;
  }
}

template <typename Index> __device__ __forceinline__ void by_unit(const Job &job, u32 start) {
  switch ((u32)job.words[start + UNIT_AND_AXES]) {
    case 16: return copy<Index, ulonglong2>(job, start);
    case 8: return copy<Index, u64>(job, start);
    case 4: return copy<Index, u32>(job, start);
    case 2: return copy<Index, unsigned short>(job, start);
    case 1: return copy<Index, unsigned char>(job, start);
    default: __trap();  // join.rs makes no other unit.
  }
}

extern "C" __global__ void join(const Job job) {
  u32 start = job.starts[blockIdx.y];
  // Division is several times cheaper in 32 bits.
  if (job.words[start + COUNT] >> 32 == 0) by_unit<u32>(job, start);
  else by_unit<u64>(job, start);
}

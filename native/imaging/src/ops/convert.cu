// Converts elements between any two types and strides. convert.rs has the same for the host.

typedef unsigned long long u64;
typedef long long i64;

// The order of `DType`.
enum Type { U8, U16, U32, U64, S8, S16, S32, S64, F16, F32, F64, BF16 };

struct Job {
  char *dst;
  const char *src;
  u64 count;
  // Innermost first.
  u64 size[8];
  i64 dst_stride[8], src_stride[8];
  double scale, shift;
  int axes, scaled;
  Type from, to;
};

template <class T> __device__ T get(const char *at) { return *(const T *)at; }

__device__ i64 load_integer(const char *at, Type type) {
  switch (type) {
  case U8: return get<unsigned char>(at);
  case U16: return get<unsigned short>(at);
  case U32: return get<unsigned>(at);
  case S8: return get<signed char>(at);
  case S16: return get<short>(at);
  case S32: return get<int>(at);
  default: return get<i64>(at);
  }
}

__device__ double load(const char *at, Type type) {
  float half;
  switch (type) {
  case F16: asm("cvt.f32.f16 %0, %1;" : "=f"(half) : "h"(get<unsigned short>(at))); return half;
  case BF16: return __uint_as_float((unsigned)get<unsigned short>(at) << 16);
  case F32: return get<float>(at);
  case F64: return get<double>(at);
  case U64: return (double)get<u64>(at);
  default: return (double)load_integer(at, type);
  }
}

// `huge` says that the value is an unsigned one of 2^63 or more.
__device__ void store_integer(char *at, Type type, i64 value, bool huge) {
  int bytes = 1 << (type & 3), bits = 8 * bytes - (type >= S8);
  i64 high = (i64)(~0ull >> (64 - min(bits, 63))), low = type >= S8 ? -high - 1 : 0;
  if (!huge) value = max(low, min(high, value));
  else if (type != U64) value = high;
  if (bytes == 1) *at = (char)value;
  else if (bytes == 2) *(short *)at = (short)value;
  else if (bytes == 4) *(int *)at = (int)value;
  else *(i64 *)at = value;
}

__device__ void store(char *at, Type type, double value) {
  if (type == F64) {
    *(double *)at = value;
  } else if (type == F32) {
    *(float *)at = (float)value;
  } else if (type < F16) {
    bool huge = value >= 9223372036854775808.0;
    store_integer(at, type, value != value ? 0 : huge ? (i64)__double2ull_rn(value) : __double2ll_rn(value), huge);
  } else {
    // Rounding to odd first makes the second rounding the only one that counts.
    float cut = __double2float_rz(value);
    unsigned odd = __float_as_uint(cut) | ((double)cut != value);
    unsigned short bits = value != value ? 0x7fc0 : (odd + 0x7fff + (odd >> 16 & 1)) >> 16;
    if (type == F16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(__uint_as_float(odd)));
    *(unsigned short *)at = bits;
  }
}

extern "C" __global__ void convert(const Job job) {
  for (u64 index = blockIdx.x * (u64)blockDim.x + threadIdx.x; index < job.count; index += (u64)gridDim.x * blockDim.x) {
    char *dst = job.dst;
    const char *src = job.src;
    u64 rest = index;
#pragma unroll
    for (int axis = 0; axis < 8; axis++) {
      if (axis == job.axes) break;
      u64 outer = axis + 1 == job.axes ? 0 : rest / job.size[axis];
      i64 position = rest - outer * job.size[axis];
      dst += position * job.dst_stride[axis];
      src += position * job.src_stride[axis];
      rest = outer;
    }
    if (!job.scaled && job.from < F16 && job.to < F16) {
      i64 value = load_integer(src, job.from);
      store_integer(dst, job.to, value, job.from == U64 && value < 0);
    } else {
      double value = load(src, job.from);
      store(dst, job.to, job.scaled ? __dadd_rn(__dmul_rn(value, job.scale), job.shift) : value);
    }
  }
}

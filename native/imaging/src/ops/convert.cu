// Converts elements between any two types and strides. convert.rs and element.rs do so on the host.

#include "dtypes.h" // Made by bin/kernels from the table of element types.
#include "gather.cuh"

typedef unsigned long long u64;
typedef long long i64;

constexpr Types INTEGER_TYPES = UNSIGNED_TYPES | SIGNED_TYPES;

// These also make each `__trap` below unreachable.
static_assert(INTEGER_TYPES == set_of(U8, U16, U32, U64, S8, S16, S32, S64),
              "load_integer and store_integer need code for the new type");
static_assert(ALL_TYPES == (INTEGER_TYPES | set_of(F16, BF16, F32, F64, BOOL, F8, F8_E4M3FN, C64, C128)),
              "load and store need code for the new type");

struct Job {
  char *dst;
  const char *src;
  u64 count;
  // Innermost first.
  u64 size[8];
  i64 dst_stride[8], src_stride[8];
  double scale, shift;
  int axes, scaled, gathers;
  Type from, to;
};

template <class T> __device__ T get(const char *at) { return *(const T *)at; }

__device__ __forceinline__ i64 load_integer(const char *at, Type type) {
  switch (type) {
  case U8: return get<unsigned char>(at);
  case U16: return get<unsigned short>(at);
  case U32: return get<unsigned>(at);
  case S8: return get<signed char>(at);
  case S16: return get<short>(at);
  case S32: return get<int>(at);
  case U64:
  case S64: return get<i64>(at);
  default: __trap(); return 0;
  }
}

// The two 8-bit floats. float8.rs explains the fields.
struct Float8 {
  int fraction_bits, least_exponent, top;
  __device__ explicit Float8(Type type)
      : fraction_bits(type == F8 ? 2 : 3), least_exponent(type == F8 ? -14 : -6), top(type == F8 ? 0x7c : 0x7e) {}
};

__device__ double power_of_two(int exponent) { return __longlong_as_double((i64)(1023 + exponent) << 52); }

__device__ double widen(int byte, Type type) {
  Float8 format(type);
  int code = byte & 0x7f, binade = max(code >> format.fraction_bits, 1) - 1;
  int steps = code - (binade << format.fraction_bits);
  double magnitude = steps * power_of_two(format.least_exponent + binade - format.fraction_bits);
  if (code > format.top) magnitude = __longlong_as_double(0x7ff8ll << 48);
  else if (code == format.top && type == F8) magnitude = __longlong_as_double(0x7ff0ll << 48);
  return byte == code ? magnitude : -magnitude;
}

__device__ int narrow(double value, Type type) {
  if (value != value) return 0x7f;
  Float8 format(type);
  double magnitude = fmin(fabs(value), 131072.0);
  int exponent = max((int)(__double_as_longlong(magnitude) >> 52) - 1023, format.least_exponent);
  int steps = __double2int_rn(magnitude * power_of_two(format.fraction_bits - exponent));
  int code = ((exponent - format.least_exponent) << format.fraction_bits) + steps;
  return min(code, format.top) | (__double_as_longlong(value) < 0 ? 0x80 : 0);
}

// Of a complex element, `load` and `store` touch only the part that is at `at`.
__device__ __forceinline__ double load(const char *at, Type type) {
  float half;
  switch (type) {
  case F16: asm("cvt.f32.f16 %0, %1;" : "=f"(half) : "h"(get<unsigned short>(at))); return half;
  case BF16: return __uint_as_float((unsigned)get<unsigned short>(at) << 16);
  case BOOL: return get<unsigned char>(at) != 0 ? 1.0 : 0.0;
  case F8:
  case F8_E4M3FN: return widen(get<unsigned char>(at), type);
  case C64:
  case F32: return get<float>(at);
  case C128:
  case F64: return get<double>(at);
  case U64: return (double)get<u64>(at);
  default: return (double)load_integer(at, type);
  }
}

// `huge` says that the value is an unsigned one of 2^63 or more.
__device__ __forceinline__ void store_integer(char *at, Type type, i64 value, bool huge) {
  bool is_signed = has(SIGNED_TYPES, type);
  int bytes = size_of(type), bits = 8 * bytes - is_signed;
  i64 high = (i64)(~0ull >> (64 - min(bits, 63))), low = is_signed ? -high - 1 : 0;
  if (!huge) value = max(low, min(high, value));
  else if (type != U64) value = high;
  if (bytes == 1) *at = (char)value;
  else if (bytes == 2) *(short *)at = (short)value;
  else if (bytes == 4) *(int *)at = (int)value;
  else if (bytes == 8) *(i64 *)at = value;
  else __trap();
}

__device__ __forceinline__ void store_half(char *at, Type type, float value) {
  unsigned wide = __float_as_uint(value);
  unsigned short bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  if (type == F16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  *(unsigned short *)at = bits;
}

__device__ __forceinline__ void store(char *at, Type type, double value) {
  if (type == F64 || type == C128) {
    *(double *)at = value;
  } else if (type == F32 || type == C64) {
    *(float *)at = (float)value;
  } else if (has(INTEGER_TYPES, type)) {
    bool huge = value >= 9223372036854775808.0;
    store_integer(at, type, value != value ? 0 : huge ? (i64)__double2ull_rn(value) : __double2ll_rn(value), huge);
  } else if (type == F16 || type == BF16) {
    // Truncate to a float, and set its lowest bit if that lost anything. Rounding that to 16 bits
    // gives the same value as rounding the double directly would.
    float cut = __double2float_rz(value);
    store_half(at, type, __uint_as_float(__float_as_uint(cut) | ((double)cut != value)));
  } else if (type == F8 || type == F8_E4M3FN) {
    *(unsigned char *)at = narrow(value, type);
  } else if (type == BOOL) {
    *(unsigned char *)at = value != 0.0;
  } else {
    __trap();
  }
}

__device__ __forceinline__ void convert_one(const Job &job, char *dst, Type to, const char *src, Type from, bool scaled) {
  if (!scaled && has(INTEGER_TYPES, from) && has(INTEGER_TYPES, to)) {
    i64 value = load_integer(src, from);
    store_integer(dst, to, value, from == U64 && value < 0);
  } else if (!scaled && from == F32 && (to == F16 || to == BF16)) {
    // A GPU converts doubles far more slowly than it reads memory.
    store_half(dst, to, get<float>(src));
  } else {
    double value = load(src, from);
    store(dst, to, scaled ? __dadd_rn(__dmul_rn(value, job.scale), job.shift) : value);
    if (has(COMPLEX_TYPES, to)) {
      double imaginary = has(COMPLEX_TYPES, from) ? load(src + size_of(from) / 2, from) * job.scale : 0.0;
      store(dst + size_of(to) / 2, to, imaginary);
    }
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
      // Division is several times cheaper in 32 bits.
      u64 outer = axis + 1 == job.axes ? 0 : job.count >> 32 ? rest / job.size[axis] : (unsigned)rest / (unsigned)job.size[axis];
      i64 position = rest - outer * job.size[axis];
      dst += position * job.dst_stride[axis];
      src += position * job.src_stride[axis];
      rest = outer;
    }
    convert_one(job, dst, job.to, src, job.from, job.scaled);
  }
}

template <int BYTES> struct Bits { typedef unsigned char Unit; };
template <> struct Bits<2> { typedef unsigned short Unit; };
template <> struct Bits<4> { typedef unsigned Unit; };
template <> struct Bits<8> { typedef u64 Unit; };

// Four elements, which a thread reads or writes at once.
template <Type TYPE> struct alignas(size_of(TYPE) < 4 ? 4 * size_of(TYPE) : 16) Four {
  typename Bits<size_of(TYPE)>::Unit units[4];
};

// The groups of four that a thread converts. convert.rs sizes the grid by the same number.
const int GROUPS = 2;

__device__ __forceinline__ u64 group(int n) { return (blockIdx.x * (u64)GROUPS + n) * blockDim.x + threadIdx.x; }

template <Type FROM, Type TO, bool SCALED> __device__ __forceinline__ void dense(const Job &job, const Four<FROM> (&in)[GROUPS]) {
#pragma unroll
  for (int n = 0; n < GROUPS; n++) {
    Four<TO> out;
#pragma unroll
    for (int k = 0; k < 4; k++) convert_one(job, (char *)&out.units[k], TO, (const char *)&in[n].units[k], FROM, SCALED);
    if (group(n) < job.count / 4) ((Four<TO> *)job.dst)[group(n)] = out;
  }
}

// convert.rs has the same list.
#define FOR_COMMON_TYPES(CASE) CASE(U8) CASE(S32) CASE(S64) CASE(F16) CASE(BF16) CASE(F32)

template <Type FROM> __device__ __forceinline__ void dense_from(const Job &job) {
  if (group(0) >= job.count / 4) return;
  // A group past the end reads the last one, so that no load waits behind a branch.
  auto place = [&](int n) { return min(group(n), job.count / 4 - 1); };
  Four<FROM> in[GROUPS];
  if (job.gathers) {
#pragma unroll
    for (int n = 0; n < GROUPS; n++) gather(job, 4 * place(n), in[n].units);
  } else {
#pragma unroll
    for (int n = 0; n < GROUPS; n++) in[n] = ((const Four<FROM> *)job.src)[place(n)];
  }
#define TO(TYPE) if (job.to == TYPE) return job.scaled ? dense<FROM, TYPE, true>(job, in) : dense<FROM, TYPE, false>(job, in);
  FOR_COMMON_TYPES(TO)
}

// For a dense destination that starts at a multiple of 16 bytes. Unless the job `gathers`, so does the
// source. With constant types, the switches above fall away.
extern "C" __global__ void convert_dense(const Job job) {
  if (u64 rest = job.count / 4 * 4 + threadIdx.x; blockIdx.x == 0 && rest < job.count) {
    const char *src = job.gathers ? locate(job, 0, rest) : job.src + rest * size_of(job.from);
    convert_one(job, job.dst + rest * size_of(job.to), job.to, src, job.from, job.scaled);
  }
#define FROM(TYPE) if (job.from == TYPE) return dense_from<TYPE>(job);
  FOR_COMMON_TYPES(FROM)
}

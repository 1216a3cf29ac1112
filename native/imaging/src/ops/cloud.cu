// Moves points by an affine matrix. cloud.rs has the same for the host.

typedef unsigned long long u64;

struct Side {
  char *data;
  u64 row, point, lane;
};

struct Job {
  Side dst, src;
  u64 count, width;
  float matrix[12];
  // Whether a fourth lane is to be copied.
  int carry;
};

__device__ bool finite_value(float value) { return fabsf(value) <= 3.402823466e38f; }

// A coordinate that is not finite makes every result so, even through a zero.
__device__ void move(const float *m, float &x, float &y, float &z) {
  float a = fmaf(m[0], x, fmaf(m[1], y, fmaf(m[2], z, m[3])));
  float b = fmaf(m[4], x, fmaf(m[5], y, fmaf(m[6], z, m[7])));
  float c = fmaf(m[8], x, fmaf(m[9], y, fmaf(m[10], z, m[11])));
  bool valid = finite_value(a) && finite_value(b) && finite_value(c);
  float nan = __uint_as_float(0x7fc00000);
  x = valid ? a : nan, y = valid ? b : nan, z = valid ? c : nan;
}

__device__ void locate(const Job &job, u64 index, char *&dst, const char *&src) {
  u64 row = index < job.width ? 0 : index / job.width, column = index - row * job.width;
  dst = job.dst.data + row * job.dst.row + column * job.dst.point;
  src = job.src.data + row * job.src.row + column * job.src.point;
}

// Four adjacent lanes, aligned to 16 bytes. Each thread has two loads in flight.
extern "C" __global__ void packed(const Job job) {
  u64 first = blockIdx.x * (u64)blockDim.x * 2 + threadIdx.x;
  char *dst[2];
  uint4 points[2];
#pragma unroll
  for (int n = 0; n < 2; n++) {
    const char *src;
    locate(job, first + n * blockDim.x, dst[n], src);
    if (first + n * blockDim.x < job.count) points[n] = *(const uint4 *)src;
  }
#pragma unroll
  for (int n = 0; n < 2; n++) {
    if (first + n * blockDim.x >= job.count) return;
    float x = __uint_as_float(points[n].x), y = __uint_as_float(points[n].y), z = __uint_as_float(points[n].z);
    move(job.matrix, x, y, z);
    *(uint4 *)dst[n] = make_uint4(__float_as_uint(x), __float_as_uint(y), __float_as_uint(z), points[n].w);
  }
}

extern "C" __global__ void strided(const Job job) {
  for (int n = 0; n < 2; n++) {
    u64 index = (blockIdx.x * 2ull + n) * blockDim.x + threadIdx.x;
    if (index >= job.count) return;
    char *dst;
    const char *src;
    locate(job, index, dst, src);
    float p[3];
    for (int lane = 0; lane < 3; lane++) p[lane] = *(const float *)(src + lane * job.src.lane);
    move(job.matrix, p[0], p[1], p[2]);
    for (int lane = 0; lane < 3; lane++) *(float *)(dst + lane * job.dst.lane) = p[lane];
    if (job.carry) *(unsigned *)(dst + 3 * job.dst.lane) = *(const unsigned *)(src + 3 * job.src.lane);
  }
}

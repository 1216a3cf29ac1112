// Draws the outlines of boxes. draw.rs has the host's version.

typedef unsigned long long u64;

struct Box {
  unsigned short left, top, right, bottom;
};

// As many boxes as the 4 KiB of a kernel's parameters hold.
struct Job {
  unsigned char *data;
  u64 row, column, channel;
  unsigned channels, color, thickness;
  Box boxes[500];
};

// The grid's z is the box, and its y the side: top, bottom, left or right. Sides and boxes overlap,
// which does no harm because every thread writes the same colour.
extern "C" __global__ void outline(const Job job) {
  const Box box = job.boxes[blockIdx.z];
  unsigned left = box.left, top = box.top, width = box.right - left, height = box.bottom - top;
  if (blockIdx.y < 2) height = min(height, job.thickness);
  else width = min(width, job.thickness);
  if (blockIdx.y == 1) top = box.bottom - height;
  if (blockIdx.y == 3) left = box.right - width;
  // Two sides of 65,535 leave room in 32 bits for the last step.
  for (unsigned index = blockIdx.x * blockDim.x + threadIdx.x; index < width * height; index += gridDim.x * blockDim.x) {
    unsigned char *at = job.data + (top + index / width) * job.row + (left + index % width) * job.column;
#pragma unroll
    for (int c = 0; c < 4; c++)
      if (c < job.channels) at[c * job.channel] = job.color >> 8 * c;
  }
}

// Device-side building blocks for SM 8.0 and later.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "launch.cuh"

namespace dsv2 {

using bf16 = __nv_bfloat16;

constexpr unsigned kAllLanes = 0xffffffffu;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

__device__ inline int lane_index() { return threadIdx.x % 32; }
__device__ inline int warp_index() { return threadIdx.x / 32; }

// Returns when all earlier kernels have finished. Until then a kernel may prefetch, but touch no buffer: even a weight
// may be the result of the kernel before. Some thread of the grid must call it, or the next kernel's wait means
// nothing.
__device__ inline void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this or ended, the next kernel may start and run as far as its wait_for_inputs().
__device__ inline void let_next_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Starts to bring 16-byte aligned memory into L2. It does nothing before SM 9.0, where no kernel starts early.
__device__ inline void prefetch(const void* address, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// The same for much data, by one thread, a piece at a time. Asked for all at once, it would fill the memory system's
// queues, and the kernel that is still running would wait microseconds for each of its own loads.
__device__ inline void prefetch_gently(const void* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  constexpr int kPiece = 16 << 10;
#pragma unroll 1
  for (const char *at = static_cast<const char*>(address), *end = at + bytes; at < end; at += kPiece) {
    const int size = min(kPiece, int(end - at));
    prefetch(at, size);
    // Testing a word of the piece, for anything at all, is what waits for it.
    if (__ldcv(reinterpret_cast<const unsigned*>(at + size) - 1) == ~0u) __nanosleep(0);
  }
#endif
}

__device__ inline uint4 load16(const void* address) { return *static_cast<const uint4*>(address); }

// Zeros unless `wanted`. Written out, because the compiler would branch around the load.
__device__ inline uint4 load16_if(bool wanted, const void* address) {
  uint4 v = {};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
               : "l"(address), "r"(uint32_t{wanted}));
  return v;
}

__device__ inline float2 unpack(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

__device__ inline uint32_t pack(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The sum of the squares of eight bf16 values.
__device__ inline float squares(uint4 v) {
  auto two = [](uint32_t pair) { return unpack(pair).x * unpack(pair).x + unpack(pair).y * unpack(pair).y; };
  return two(v.x) + two(v.y) + two(v.z) + two(v.w);
}

// v * scale * weight for eight bf16 values, rounded once.
__device__ inline uint4 scaled(uint4 v, float scale, uint4 weight) {
  auto two = [=](uint32_t a, uint32_t b) {
    return pack(unpack(a).x * scale * unpack(b).x, unpack(a).y * scale * unpack(b).y);
  };
  return {two(v.x, weight.x), two(v.y, weight.y), two(v.z, weight.z), two(v.w, weight.w)};
}

// Over each aligned run of kLanes lanes.
template <int kLanes = 32>
__device__ float warp_sum(float value) {
#pragma unroll
  for (int step = kLanes / 2; step; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

template <int kLanes = 32>
__device__ float warp_max(float value) {
#pragma unroll
  for (int step = kLanes / 2; step; step /= 2) value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

__device__ inline float silu(float x) { return __fdividef(x, 1.0f + __expf(-x)); }

// c[16, 8] += a[16, 16] b[16, 8] in bf16, with the fragments of PTX's mma.m16n8k16.
__device__ inline void mma(float4& c, uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

}  // namespace dsv2

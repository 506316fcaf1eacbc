// Lanes, 16-bit values and arithmetic, for every card. sm80.cuh, sm90.cuh and wgmma.cuh each add an instruction set.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "launch.cuh"

namespace dsv2 {

// A library is built for one of the two 16-bit types. DSV2_ELEM is its name in PTX.
#ifdef DSV2_FLOAT16
using Elem = __half;
#define DSV2_ELEM "f16"
#else
using Elem = __nv_bfloat16;
#define DSV2_ELEM "bf16"
#endif
constexpr bool kFloat16 = std::is_same_v<Elem, __half>;

constexpr unsigned kAllLanes = 0xffffffffu;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

__device__ inline int lane_index() { return threadIdx.x % 32; }
__device__ inline int warp_index() { return threadIdx.x / 32; }

// A warp's index, in a form that the compiler knows to be the same in all its lanes.
__device__ inline int uniform_warp_index() { return __shfl_sync(kAllLanes, warp_index(), 0); }

__device__ inline uint4 load16(const void* address) { return *static_cast<const uint4*>(address); }

// Zeros unless `wanted`. Written out, because the compiler would branch around the load.
__device__ inline uint4 load16_if(bool wanted, const void* address) {
  uint4 v = {};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
               : "l"(address), "r"(uint32_t{wanted}));
  return v;
}

// The pair's first value is its low half.
__device__ inline float2 unpack(uint32_t pair) {
  if constexpr (kFloat16) return __half22float2(reinterpret_cast<const __half2&>(pair));
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

__device__ inline uint32_t pack(float low, float high) {
  uint32_t pair;
  asm("cvt.rn." DSV2_ELEM "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline Elem to_elem(float x) { return Elem(x); }
__device__ inline float to_float(Elem x) { return float(x); }

// The sum of the squares of eight values.
__device__ inline float squares(uint4 v) {
  auto two = [](uint32_t pair) { return unpack(pair).x * unpack(pair).x + unpack(pair).y * unpack(pair).y; };
  return two(v.x) + two(v.y) + two(v.z) + two(v.w);
}

// v * scale * weight for eight values, rounded once.
__device__ inline uint4 scaled(uint4 v, float scale, uint4 weight) {
  auto two = [=](uint32_t a, uint32_t b) {
    return pack(unpack(a).x * scale * unpack(b).x, unpack(a).y * scale * unpack(b).y);
  };
  return {two(v.x, weight.x), two(v.y, weight.y), two(v.z, weight.z), two(v.w, weight.w)};
}

// a * b + c for pairs.
__device__ inline uint32_t fma2(uint32_t a, uint32_t b, uint32_t c = 0) {
  asm("fma.rn." DSV2_ELEM "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// a * b for eight values.
__device__ inline uint4 times(uint4 a, uint4 b) {
  return {fma2(a.x, b.x), fma2(a.y, b.y), fma2(a.z, b.z), fma2(a.w, b.w)};
}

// Each nibble of `order` names one of the eight bytes. With 8 added, it gives that byte's sign in every bit.
__device__ inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t order) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(order));
  return low;
}

// A pair of one value, which arithmetic on pairs reads at no cost.
__device__ inline uint32_t twice(uint16_t bits) {
  uint32_t pair;
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(bits));
  return pair;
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

// One special-function instruction, where an exponential and a division take two.
__device__ inline float quick_silu(float x) {
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(0.5f * x));
  return fmaf(0.5f * x, tanh, 0.5f * x);
}

__device__ inline float reciprocal_or_zero(float x) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
  return x == 0 ? 0 : inverse;
}

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace dsv2

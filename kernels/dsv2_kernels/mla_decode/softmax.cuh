// The online softmax and the stores, on matrix fragments. mma and wgmma lay out a warp's 16 rows alike: element i of
// a lane is in row lane / 4 + 8 * (i / 2 % 2) and column 8 * (i / 4) + 2 * (lane % 4) + i % 2. A row is a head.
#pragma once

#include <cmath>

#include "feed.cuh"

namespace dsv2::mla {

// For the one warpgroup of a block that computes scores.
__device__ inline void sync_scorers() { sync_warpgroup(1); }
__device__ inline bool sync_scorers_and(bool condition) { return sync_warpgroup_and(2, condition); }

__device__ constexpr int half_of(int element) { return element / 2 % 2; }

// For a warp that holds whole scores. Weights are relative to `peak`, which need not be the largest score: it moves
// only when they grow too large. So most tiles need neither their maximum nor a rescaling of the output.
struct Softmax {
  static constexpr float kLargestSum = 1 << 12;

  float peak[2] = {-INFINITY, -INFINITY};
  float sum[2] = {0, 0};  // Of this lane's columns only.

  // Gives `emit` the weights of each step of 16 cache rows, as a left operand; a later call for a step overrides an
  // earlier one. Returns the factors by which the output so far must shrink.
  template <int kCount, class Emit>
  __device__ float2 add(float (&s)[kCount], uint2 seen, float scale, Emit emit) {
    if (~(seen.x & seen.y)) hide_unseen(s, seen);
    float2 decay{1, 1};
    for (bool move = __any_sync(kAllLanes, peak[0] == -INFINITY);; move = true) {
      if (move) decay = move_peak(s, scale);
      float added[2] = {0, 0};
#pragma unroll
      for (int step = 0; step < kCount / 8; ++step) {
        uint32_t weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float even = fast_exp2(fmaf(s[8 * step + 2 * i], scale, -peak[i % 2]));
          const float odd = fast_exp2(fmaf(s[8 * step + 2 * i + 1], scale, -peak[i % 2]));
          added[i % 2] += even + odd;
          weights[i] = pack(even, odd);
        }
        emit(step, weights);
      }
      if (move || !__any_sync(kAllLanes, fmaxf(added[0], added[1]) > kLargestSum)) {
        sum[0] = sum[0] * decay.x + added[0], sum[1] = sum[1] * decay.y + added[1];
        return decay;
      }
    }
  }

  template <int kCount>
  __device__ static void hide_unseen(float (&s)[kCount], uint2 seen) {
    uint32_t own[2] = {seen.x >> lane_index() % 4 * 2, seen.y >> lane_index() % 4 * 2};
    asm volatile("" : "+r"(own[0]), "+r"(own[1]));  // Or the compiler keeps eight shifted masks in registers.
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!(own[i / 16] & 1u << (i % 16 / 4 * 8 + i % 2))) s[i] = -INFINITY;
    }
  }

  template <int kCount>
  __device__ float2 move_peak(const float (&s)[kCount], float scale) {
    float top[2] = {s[0], s[2]}, decay[2];
#pragma unroll
    for (int i = 0; i < kCount; ++i) top[half_of(i)] = fmaxf(top[half_of(i)], s[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float moved = fmaxf(peak[half], warp_max<4>(top[half]) * scale);
      decay[half] = fast_exp2(peak[half] - moved);
      peak[half] = moved;
    }
    return {decay[0], decay[1]};
  }

  // Gives the factors that normalise the output (0 if no row was seen), and records a part's log-sum-exp.
  __device__ float2 finish(const Problem& p, Destination to, int first_head) const {
    float inverse[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = warp_sum<4>(sum[half]);
      inverse[half] = reciprocal_or_zero(total);
      const int head = first_head + lane_index() / 4 + 8 * half;
      if (to.part != kWhole && head < p.heads && threadIdx.x % 4 == 0) {
        p.part_lse[to.part * p.heads + head] = peak[half] + __log2f(total);
      }
    }
    return {inverse[0], inverse[1]};
  }
};

template <int kCount>
__device__ inline void shrink(float (&o)[kCount], float2 decay) {
  if (!__any_sync(kAllLanes, decay.x != 1 || decay.y != 1)) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) o[i] *= half_of(i) ? decay.y : decay.x;
}

// A part keeps each group of 16 columns in the order in which lanes hold them: 0 1 8 9, 2 3 10 11, and so on.
template <int kCount>
__device__ inline void store_part(const Problem& p, int part, int first_head, int first_column,
                                  const float (&o)[kCount], float2 inverse) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int head = first_head + lane_index() / 4 + 8 * half;
    if (head >= p.heads) continue;
    float4* row = reinterpret_cast<float4*>(p.part_out + (part * p.heads + head) * p.latent + first_column);
    const float factor = half ? inverse.y : inverse.x, *own = o + 2 * half;
#pragma unroll
    for (int i = 0; i < kCount; i += 8) {
      row[i / 2 + lane_index() % 4] = {own[i] * factor, own[i + 1] * factor, own[i + 4] * factor, own[i + 5] * factor};
    }
  }
}

}  // namespace dsv2::mla

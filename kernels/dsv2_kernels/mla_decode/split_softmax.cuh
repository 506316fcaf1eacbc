// The online softmax of mma.cu, whose four warps each hold a part of every score. Each warp adds up and weighs four of
// the heads, and hands their weights to the others. Under a long load the card's power sets its clock, so work that all
// four did alike would cost time even where it overlaps with copies.
#pragma once

#include "rows.cuh"

namespace dsv2::mla {

// Fragments (softmax.cuh), by the lane that holds them.
struct Exchange {
  float4 scores[4][4][32];  // [warp][8 cache rows][lane]
  uint4 weights[2][32];     // [16 cache rows][lane], as a left operand
  float2 factors[8];        // For the output of heads i and i + 8.
};

// As in `Softmax`, weights are relative to a peak that seldom moves.
template <class Rows>
class SplitSoftmax {
 public:
  __device__ SplitSoftmax(Exchange& exchange, int warp)
      : x_(exchange), warp_(warp), head_(2 * warp + lane_index() / 16) {}

  // From this warp's part of a tile's scores to all its weights. Returns the factors by which the output must shrink.
  __device__ float2 weigh(const float (&own)[16], const char* stage, uint32_t seen, float scale,
                          uint32_t (&weights)[2][4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      x_.scores[warp_][i][place(i, lane_index())] = {own[4 * i], own[4 * i + 1], own[4 * i + 2], own[4 * i + 3]};
    }
    const int row = lane_index() % 16 * 2, holder = 4 * head_ + lane_index() % 4;
    const RowScale even = Rows::scale_of(stage, row), odd = Rows::scale_of(stage, row + 1);
    sync_scorers();
    const auto part = [&](int warp) { return x_.scores[warp][row / 8][place(row / 8, holder)]; };
    const float4 a = part(0), b = part(1), c = part(2), d = part(3);
    const auto score = [&](float sum, int i) {
      return seen >> row & (1 << i) ? fmaf(sum, scale, (i ? odd : even).logarithm) : -INFINITY;
    };
    const float4 s{score((a.x + b.x) + (c.x + d.x), 0), score((a.y + b.y) + (c.y + d.y), 1),
                   score((a.z + b.z) + (c.z + d.z), 0), score((a.w + b.w) + (c.w + d.w), 1)};

    const float2 top{fmaxf(s.x, s.y), fmaxf(s.z, s.w)};
    float2 decay{1, 1};
    if (__any_sync(kAllLanes, top.x > peak_.x + kSlack || top.y > peak_.y + kSlack)) {
      const float2 moved{fmaxf(peak_.x, warp_max<16>(top.x)), fmaxf(peak_.y, warp_max<16>(top.y))};
      decay = {fast_exp2(peak_.x - moved.x), fast_exp2(peak_.y - moved.y)};
      peak_ = moved;
    }
    const float4 w{fast_exp2(s.x - peak_.x), fast_exp2(s.y - peak_.x),
                   fast_exp2(s.z - peak_.y), fast_exp2(s.w - peak_.y)};
    reinterpret_cast<uint2*>(&x_.weights[row / 16][holder])[row / 8 % 2] = {Rows::pack_weights(w.x, w.y),
                                                                            Rows::pack_weights(w.z, w.w)};
    sum_.x = fmaf(w.x, even.inverse, fmaf(w.y, odd.inverse, sum_.x * decay.x));
    sum_.y = fmaf(w.z, even.inverse, fmaf(w.w, odd.inverse, sum_.y * decay.y));

    decay = share(decay);
#pragma unroll
    for (int step = 0; step < 2; ++step) load_shared(weights[step], shared_address(&x_.weights[step][lane_index()]));
    return decay;
  }

  // Returns the factors that normalise the output (0 if no row was seen), and records a part's log-sum-exp.
  __device__ float2 finish(const Problem& p, Destination to, int first_head) const {
    const float2 total{warp_sum<16>(sum_.x), warp_sum<16>(sum_.y)};
    const int half = lane_index() % 16, head = first_head + head_ + 8 * half;
    if (to.part != kWhole && half < 2 && head < p.heads) {
      p.part_lse[to.part * p.heads + head] = half ? peak_.y + __log2f(total.y) : peak_.x + __log2f(total.x);
    }
    sync_scorers();  // The last factors have been read.
    return share({reciprocal_or_zero(total.x), reciprocal_or_zero(total.y)});
  }

  __device__ void restart() { peak_ = {-INFINITY, -INFINITY}, sum_ = {0, 0}; }

 private:
  static constexpr float kSlack = 10;  // The logarithm of the largest weight.

  // Lanes that read together meet no bank twice.
  __device__ static int place(int eight_rows, int lane) { return lane ^ eight_rows % 2 * 4; }

  // From the heads that this lane weighs to those whose output it holds.
  __device__ float2 share(float2 factors) const {
    if (lane_index() % 16 == 0) x_.factors[head_] = factors;
    sync_scorers();
    return x_.factors[lane_index() / 4];
  }

  Exchange& x_;
  const int warp_, head_;  // A lane weighs two neighbouring rows, for that head and the eighth after it.
  float2 peak_, sum_;
};

}  // namespace dsv2::mla

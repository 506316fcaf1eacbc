// One warp's choice of one token's experts. Lane l keeps experts l, l + 32, ... in registers, and each round takes the
// best that is left with two warp reductions.
#pragma once

#include "../cuda/common.cuh"

namespace dsv2 {

struct Rule {
  int experts, top_k, groups, top_groups;
  bool sigmoid, renormalise;
  float scale;
};

// Integers in the order of the floats, with 0 left free for "not eligible".
__device__ inline unsigned ordered(float value) {
  const unsigned bits = __float_as_uint(value);
  return max(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
}

__device__ inline float unordered(unsigned key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

// A bit for each group that may be chosen from. Lane g scores group g.
__device__ inline unsigned best_groups(const Rule& rule, const float* merits) {
  const int group = lane_index(), members = rule.experts / rule.groups;
  float first = -INFINITY, second = -INFINITY;
#pragma unroll 4
  for (int i = 0; i < members && group < rule.groups; ++i) {
    const float merit = merits[group * members + i];
    second = fmaxf(second, fminf(first, merit)), first = fmaxf(first, merit);
  }
  const unsigned key = group < rule.groups ? ordered(rule.sigmoid ? first + second : first) : 0;
  int rank = 0;
#pragma unroll 1
  for (int other = 0; other < rule.groups; ++other) {
    const unsigned theirs = __shfl_sync(kAllLanes, key, other);
    rank += theirs > key || (theirs == key && other < group);
  }
  return __ballot_sync(kAllLanes, rank < rule.top_groups);
}

struct Pick {
  int id;
  float weight;
};

// Lane j < top_k gets the j-th choice. `logits` lie in shared memory and are overwritten.
template <int kPerLane, bool kGroups>
__device__ Pick pick(const Rule& rule, float* logits, const float (&bias)[kPerLane]) {
  const auto expert = [](int i) { return 32 * i + lane_index(); };
  float scores[kPerLane], largest = -INFINITY, total = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    scores[i] = expert(i) < rule.experts ? logits[expert(i)] : -INFINITY;
    largest = fmaxf(largest, scores[i]);
  }
  if (rule.sigmoid) {
#pragma unroll
    for (float& score : scores) score = __fdividef(1, 1 + __expf(-score));
  } else {
    largest = unordered(__reduce_max_sync(kAllLanes, ordered(largest)));
#pragma unroll
    for (float& score : scores) total += score = __expf(score - largest);
    total = warp_sum(total);
#pragma unroll
    for (float& score : scores) score = __fdividef(score, total);
  }

  unsigned keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) keys[i] = expert(i) < rule.experts ? ordered(scores[i] + bias[i]) : 0;
  if (kGroups && rule.top_groups < rule.groups) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (expert(i) < rule.experts) logits[expert(i)] = scores[i] + bias[i];
    }
    __syncwarp();
    const unsigned kept = best_groups(rule, logits);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (keys[i] && !(kept >> expert(i) / (rule.experts / rule.groups) & 1)) keys[i] = 0;
    }
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (expert(i) < rule.experts) logits[expert(i)] = scores[i];
  }
  __syncwarp();

  Pick mine = {};
#pragma unroll 1
  for (int round = 0; round < rule.top_k; ++round) {
    unsigned key = keys[0];
    int id = expert(0);
#pragma unroll
    for (int i = 1; i < kPerLane; ++i) {
      if (keys[i] > key) key = keys[i], id = expert(i);
    }
    id = __reduce_min_sync(kAllLanes, key == __reduce_max_sync(kAllLanes, key) ? id : INT32_MAX);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys[i] = id == expert(i) ? 0 : keys[i];
    if (lane_index() == round) mine.id = id;
  }
  mine.weight = lane_index() < rule.top_k ? logits[mine.id] : 0;
  if (rule.renormalise) mine.weight = __fdividef(mine.weight, warp_sum(mine.weight) + 1e-20f);
  mine.weight *= rule.scale;
  return mine;
}

}  // namespace dsv2

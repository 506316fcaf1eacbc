// What the kernels of cuda.cu are given, and how they finish a token.
#pragma once

#include "../cuda/sm90.cuh"
#include "arrays.cuh"
#include "top.cuh"

namespace dsv2 {

struct Routing : RouterArrays {
  float* logits;  // Null where there are clusters.
  int tokens, width, block_tokens;
  float eps;
  Rule rule;
  Readers readers;
};

// What a warp needs, besides the logits, to pick for one token. It can be read while they are computed.
template <int kPerLane, bool kGroups>
struct Picker {
  uint8_t live;
  float bias[kPerLane];

  __device__ Picker(const Routing& p, int token, bool picks) : live(picks && p.live ? p.live[token] : 1) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      bias[i] = picks && p.bias ? p.bias[min(32 * i + lane_index(), p.rule.experts - 1)] : 0;
    }
  }

  __device__ void store(const Routing& p, int token, float* logits) {
    const Pick mine = pick<kPerLane, kGroups>(p.rule, logits, bias);
    if (lane_index() < p.rule.top_k) {
      p.ids[token * p.rule.top_k + lane_index()] = live ? mine.id : -1;
      p.weights[token * p.rule.top_k + lane_index()] = mine.weight;
    }
  }
};

}  // namespace dsv2

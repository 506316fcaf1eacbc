// Each token's weighted sum of its experts' rows, the shared slices' rows and the residual, in float32 and in a fixed
// order. A thread sums eight columns and reads all its rows before it uses any.
#pragma once

#include "sort.cuh"

namespace dsv2::experts {

constexpr int kCombineThreads = 128;

struct Combine {
  const float* weights;
  const int* row_of_choice;
  const uint4 *rows, *residual;
  uint4* out;
  int chunks;  // Of eight columns, in a row.
  Readers readers;
};

__device__ inline void add_scaled(float (&sums)[8], float weight, const uint4& chunk) {
  const uint32_t pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    sums[2 * i] += weight * unpack(pairs[i]).x;
    sums[2 * i + 1] += weight * unpack(pairs[i]).y;
  }
}

__global__ void __launch_bounds__(kCombineThreads) combine_rows(Choices choices, Combine c) {
  constexpr int kBatch = 8;
  const int token = blockIdx.x, chunk = min(blockIdx.y * kCombineThreads + threadIdx.x, c.chunks - 1);
  const int terms = choices.top_k + choices.slices;
  let_next_start(c.readers);
  wait_for_inputs();

  const uint4 residual = c.residual ? __ldcg(c.residual + token * c.chunks + chunk) : uint4{};
  float sums[8] = {};
  for (int first = 0; first < terms; first += kBatch) {
    // Each lane looks one term up for its warp.
    const int term = first + threadIdx.x % kBatch;
    int row = -1;
    float weight = 0;
    if (term < choices.top_k) {
      const int choice = token * choices.top_k + term, id = __ldcg(choices.ids + choice);
      if (id >= 0 && id < choices.experts) row = __ldcg(c.row_of_choice + choice), weight = __ldcg(c.weights + choice);
    } else if (term < terms) {
      row = (term - choices.top_k) * ceil_div(choices.tokens, kUnit) * kUnit + token, weight = 1;
    }
    uint4 values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int source = __shfl_sync(kAllLanes, row, i);
      values[i] = source < 0 ? uint4{} : __ldcg(c.rows + size_t(source) * c.chunks + chunk);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) add_scaled(sums, __shfl_sync(kAllLanes, weight, i), values[i]);
  }
  add_scaled(sums, 1, residual);
  if (blockIdx.y * kCombineThreads + threadIdx.x < c.chunks) {
    c.out[token * c.chunks + chunk] = {pack(sums[0], sums[1]), pack(sums[2], sums[3]), pack(sums[4], sums[5]),
                                       pack(sums[6], sums[7])};
  }
}

}  // namespace dsv2::experts

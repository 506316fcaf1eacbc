// The indexer's scores. A warp keeps all heads of one query in registers, as the left operand, and a block's four warps
// share keys that stream through shared memory, 64 at a time. Heads are summed in registers, so one word per query and
// key is written. On Hopper the four warps multiply together with wgmma, each supplying 16 of its rows. With fewer
// than four queries, as in decode, the warps divide the keys instead.
#pragma once

#include <cuda_pipeline.h>

#include "queries.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "../cuda/wgmma.cuh"
#endif

namespace dsv2 {

constexpr int kWarps = 4, kStageKeys = 64;
constexpr int kStages = kWarps;  // Before the keys, each holds one query.
constexpr int kKeyVectors = 16;  // A key or a head is 128 values.
constexpr int kSteps = 8;        // Of 16 values each.

// 64 keys, or a query's heads, as two blocks of 64 columns with wgmma's 128-byte swizzle.
struct Stage {
  uint4 vectors[2][kStageKeys][8];

  __device__ uint4* at(int row, int vector) { return &vectors[vector / 8][row][vector % 8 ^ row % 8]; }

  template <int kRows>
  __device__ void start_copy(const uint4* source) {
#pragma unroll
    for (int i = 0; i < kRows * kKeyVectors / (kWarps * 32); ++i) {
      const int row = i * kWarps * 2 + threadIdx.x / kKeyVectors, vector = threadIdx.x % kKeyVectors;
      __pipeline_memcpy_async(at(row, vector), source + row * kKeyVectors + vector, sizeof(uint4));
    }
  }

  __device__ void load(uint32_t (&r)[4], int row, int vector) { load_matrices(r, shared_address(at(row, vector))); }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// Starts d = heads . keys^T for 16 heads of each warp and all keys of a stage.
__device__ inline void start_product(float (&d)[32], const uint32_t (&heads)[kSteps][4], const Stage& stage) {
  const Operand keys = Operand::swizzled(shared_address(&stage));
  wgmma_begin(d);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) wgmma(d, heads[step], keys.columns(step), step > 0);
  wgmma_commit();
}
#endif

// Lanes that differ in `bit` hold different heads. Each keeps one of two sums and gives the other to its partner.
__device__ inline float2 fold(float2 low, float2 high, int bit) {
  const float2 kept = lane_index() & bit ? high : low, given = lane_index() & bit ? low : high;
  return {kept.x + __shfl_xor_sync(kAllLanes, given.x, bit), kept.y + __shfl_xor_sync(kAllLanes, given.y, bit)};
}

// One query, spread over a warp in tiles of 16 heads. A float2 holds the sums of two neighbouring keys.
template <int kTiles>
struct Scorer {
  uint32_t heads[kTiles][kSteps][4];
  float2 weights[kTiles];

  __device__ void load_weights(const float* source) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      weights[tile] = {source[tile * 16 + lane_index() / 4], source[tile * 16 + 8 + lane_index() / 4]};
  }

  __device__ void load_heads(Stage& query) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        query.load(heads[tile][step], tile * 16 + lane_index() % 16, 2 * step + lane_index() / 16);
  }

  __device__ void add(float2& sum, int tile, const float* product) const {
    sum.x = fmaf(weights[tile].x, fmaxf(product[0], 0), fmaf(weights[tile].y, fmaxf(product[2], 0), sum.x));
    sum.y = fmaf(weights[tile].x, fmaxf(product[1], 0), fmaf(weights[tile].y, fmaxf(product[3], 0), sum.y));
  }

  __device__ static uint2 keys_of(float2 sum) { return make_uint2(ordered_key(sum.x), ordered_key(sum.y)); }

  __device__ void score_16(Stage& keys, int first, uint2* scores) const {
    const int lane = lane_index();
    float products[kTiles][2][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t b[4];
      keys.load(b, first + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        mma(products[tile][0], heads[tile][step], b);
        mma(products[tile][1], heads[tile][step], b + 2);
      }
    }
    float2 low{}, high{};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) add(low, tile, products[tile][0]), add(high, tile, products[tile][1]);
    float2 sum = fold(low, high, 16);
    sum = fold(sum, sum, 8);
    sum = fold(sum, sum, 4);
    if (lane % 16 < 4) scores[first / 2 + lane / 16 * 4 + lane % 4] = keys_of(sum);
  }

  // All four warps must call this together.
  __device__ void score_64(Stage& keys, uint2* scores) const {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    float products[2][32];
    float2 sums[8] = {};
    start_product(products[0], heads[0], keys);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (tile + 1 < kTiles) {
        start_product(products[(tile + 1) % 2], heads[(tile + 1) % kTiles], keys);
        wgmma_wait<1>(products[tile % 2]);
      } else {
        wgmma_wait<0>(products[tile % 2]);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) add(sums[i], tile, products[tile % 2] + 4 * i);
    }
#pragma unroll
    for (int left = 4; left; left /= 2)
#pragma unroll
      for (int i = 0; i < left; ++i) sums[i] = fold(sums[i], sums[i + left], 4 * left);
    scores[lane_index()] = keys_of(sums[0]);
#else
#pragma unroll
    for (int first = 0; first < kStageKeys; first += 16) score_16(keys, first, scores);
#endif
  }
};

// Scores this block's share of the keys for `count` queries of one sequence.
template <int kHeads>
__device__ void score_queries(const Arguments& in, int row, int count, int sequence, int visible) {
  extern __shared__ __align__(1024) Stage stages[];
  const int all_turns = ceil_div(visible, kStageKeys), share = ceil_div(all_turns, gridDim.y);
  const int first_key = blockIdx.y * share * kStageKeys, turns = min(share, all_turns - int(blockIdx.y) * share);
  if (turns <= 0) return;

  const auto find_keys = [&](int turn) {
    const int key = first_key + min(turn, turns - 1) * kStageKeys;
    const int page = in.page_table[int64_t(sequence) * in.table_width + key / in.page_size];
    return in.key_pages + (int64_t(page) * in.page_size + key % in.page_size) * kKeyVectors;
  };
  const auto fetch = [&](int turn, const uint4* keys) {
    if (turn < turns) stages[turn % kStages].start_copy<kStageKeys>(keys);
    __pipeline_commit();
  };

  const int sharers = kWarps / count, query = min(warp_index() / sharers, count - 1);
  for (int i = 0; i < count; ++i) stages[i].start_copy<kHeads>(in.q + int64_t(row + i) * kHeads * kKeyVectors);
  __pipeline_commit();
  Scorer<kHeads / 16> scorer;
  scorer.load_weights(in.weights + int64_t(row + query) * kHeads);
  const uint4* upcoming[] = {find_keys(0), find_keys(1), find_keys(2), find_keys(3)};
  __pipeline_wait_prior(0);
  __syncthreads();
  scorer.load_heads(stages[query]);
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < kStages - 1; ++turn) fetch(turn, upcoming[turn]);

  uint2* scores = reinterpret_cast<uint2*>(in.scores + int64_t(row + query - in.first_row) * in.stride + first_key);
  const auto for_each_stage = [&](auto score) {
    const uint4* next = upcoming[kStages - 1];  // Found a turn early, to hide the wait for the page table.
    for (int turn = 0; turn < turns; ++turn, scores += kStageKeys / 2) {
      __pipeline_wait_prior(kStages - 2);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
      fence_async_proxy();
#endif
      __syncthreads();
      fetch(turn + kStages - 1, next);
      next = find_keys(turn + kStages);
      score(stages[turn % kStages]);
    }
  };
  if (count == kWarps) {
    for_each_stage([&](Stage& keys) { scorer.score_64(keys, scores); });
  } else {
    for_each_stage([&](Stage& keys) {
      if (warp_index() >= count * sharers) return;
#pragma unroll 1
      for (int first = warp_index() % sharers * 16; first < kStageKeys; first += sharers * 16)
        scorer.score_16(keys, first, scores);
    });
  }
  __syncthreads();
}

template <int kHeads>
__global__ void __launch_bounds__(kWarps * 32, 2) score_kernel(Arguments in, int rows_per_block) {
  wait_for_inputs();
  int row = in.first_row + blockIdx.x * rows_per_block;
  const int end = min(row + rows_per_block, in.end_row);
  while (row < end) {
    const Query first = locate(in, row);
    if (first.visible == 0) return;
    const int count = min(first.following, end - row), visible = min(first.visible + count - 1, in.stride);
    if (visible > in.k) score_queries<kHeads>(in, row, count, first.sequence, visible);
    row += count;
  }
}

}  // namespace dsv2

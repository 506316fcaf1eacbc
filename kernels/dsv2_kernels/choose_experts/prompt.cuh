// choose_experts for any number of tokens and a small router, in one launch that reads the tokens once.
//
// A block takes 16 tokens, and each warp keeps 128 of their columns in registers. The router comes from L2 straight
// into mma's other operand. A dot product does not mind the order of its columns, so a lane takes eight in a row of
// both. Then each warp adds up one token's logits, and picks.
#pragma once

#include "routing.cuh"

namespace dsv2::prompt {

constexpr int kTokens = 16, kWarps = kTokens, kThreads = 32 * kWarps;
constexpr int kSteps = 4, kExperts = 64;  // A step is 32 columns.
constexpr int kTiles = kExperts / 8, kTilesInFlight = 3;
static_assert(kTokens == PYTHON_PROMPT_TOKENS && kExperts == PYTHON_SMALL_EXPERTS);
static_assert(kWarps * kSteps * 32 == PYTHON_SMALL_WIDTH);

struct Shared {
  float logits[kWarps][kTokens][kExperts + 8];  // Each warp's part, padded against bank conflicts.
  float squares[kWarps][kTokens];
};
static_assert(sizeof(Shared) == PYTHON_PROMPT_BYTES);

// A lane's columns of one row.
struct Columns {
  uint4 steps[kSteps];

  __device__ static int at(int step) { return (warp_index() * kSteps + step) * 32 + lane_index() % 4 * 8; }

  __device__ void load(const Routing& p, const Elem* row) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) steps[step] = load16_if(at(step) < p.width, row + at(step));
  }
};

// `x` has the lane's two tokens, which are eight apart.
__device__ inline void normalise(const Routing& p, Shared& shared, Columns (&x)[2]) {
  const int own = lane_index() / 4;
  Columns gain;
  gain.load(p, p.norm);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float square = 0;
    for (const uint4& values : x[half].steps) square += squares(values);
    square = warp_sum<4>(square);
    if (lane_index() % 4 == 0) shared.squares[warp_index()][own + 8 * half] = square;
  }
  __syncthreads();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float square = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; warp += 4) square += shared.squares[warp + lane_index() % 4][own + 8 * half];
    const float scale = rsqrtf(__fdividef(warp_sum<4>(square), p.width) + p.eps);
#pragma unroll
    for (int i = 0; i < kSteps; ++i) x[half].steps[i] = scaled(x[half].steps[i], scale, gain.steps[i]);
  }
}

__global__ void __launch_bounds__(kThreads, 1) choose_experts(const Routing p) {
  extern __shared__ __align__(128) char dynamic_memory[];
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_memory);
  const int own = lane_index() / 4, first_token = blockIdx.x * kTokens, token = first_token + warp_index();
  let_next_start(p.readers);
  if (threadIdx.x == 0) {
    if (p.norm && blockIdx.x == 0) prefetch(p.norm, p.width * sizeof(Elem));
    for (int row = blockIdx.x; row < p.rule.experts; row += gridDim.x) {
      prefetch(p.weight + row * p.width, p.width * sizeof(Elem));
    }
  }
  wait_for_inputs();

  Columns x[2], weights[kTilesInFlight];
  const auto row_of = [&](int half) { return int64_t{min(first_token + own + 8 * half, p.tokens - 1)} * p.width; };
  const auto turned = [](int tile) { return int(tile + blockIdx.x) % kTiles; };  // Or all ask L2 for the same lines.
  const auto fetch = [&](int tile) {
    weights[tile % kTilesInFlight].load(p, p.weight + min(8 * turned(tile) + own, p.rule.experts - 1) * p.width);
  };
  x[0].load(p, p.x + row_of(0)), x[1].load(p, p.x + row_of(1));
#pragma unroll
  for (int tile = 0; tile < kTilesInFlight; ++tile) fetch(tile);
  if (p.norm) normalise(p, shared, x);
#pragma unroll
  for (int i = 0; i < 2 * kSteps; ++i) {
    const int half = i / kSteps, column = Columns::at(i % kSteps);
    if (first_token + own + 8 * half < p.tokens && column < p.width) {
      *reinterpret_cast<uint4*>(p.normed + row_of(half) + column) = x[half].steps[i % kSteps];
    }
  }

#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    float4 sum = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 top = x[0].steps[step], bottom = x[1].steps[step], w = weights[tile % kTilesInFlight].steps[step];
      mma(sum, {top.x, bottom.x, top.y, bottom.y}, {w.x, w.y});
      mma(sum, {top.z, bottom.z, top.w, bottom.w}, {w.z, w.w});
    }
    if (tile + kTilesInFlight < kTiles) fetch(tile + kTilesInFlight);
    const auto pair = [&](int row) -> float2& {
      return reinterpret_cast<float2*>(shared.logits[warp_index()][row])[4 * turned(tile) + lane_index() % 4];
    };
    pair(own) = {sum.x, sum.y}, pair(own + 8) = {sum.z, sum.w};
  }
  Picker<kExperts / 32, false> picker(p, token, token < p.tokens);
  __syncthreads();
  if (token >= p.tokens) return;

  float* logits = shared.logits[0][warp_index()];
#pragma unroll
  for (int expert = 0; expert < kExperts; expert += 32) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += shared.logits[warp][warp_index()][expert + lane_index()];
    logits[expert + lane_index()] = sum;
  }
  picker.store(p, token, logits);
}

}  // namespace dsv2::prompt

// choose_experts for up to a few hundred tokens, in one launch. Eight tokens, or as many as shared memory holds, belong
// to one cluster of blocks. Each block norms them for itself and computes the logits of every so many tiles of 16
// experts (skinny.cuh), which it stores in the first block's shared memory. There a warp picks for each token.
// One block alone would take microseconds to read the router. So where there are no clusters, the logits go through
// global memory to a second launch, which picks. With more tokens, that launch alone is ours, unless the router is
// small (prompt.cuh).
#include <cuda_pipeline_primitives.h>

#include "../cuda/skinny.cuh"
#include "prompt.cuh"

namespace dsv2 {

constexpr int kWarps = kTileTokens, kSteps = 4, kMostBlocks = 8, kMostPerLane = 12;
constexpr int kPadding = 32;  // Between rows in shared memory, so that neighbouring tokens lie in other banks.
static_assert(32 * kMostPerLane == PYTHON_MOST_EXPERTS && kPadding == PYTHON_PADDING);

// Leaves the normed tokens in `rows`, and the norm's weight after them. Fewer tokens get more warps each. `meanwhile`
// starts copies that the norm does not wait for.
template <typename Meanwhile>
__device__ void stage_tokens(const Routing& p, const Elem* x, int tokens, Elem* rows, Meanwhile meanwhile) {
  __shared__ float square_sums[kWarps];
  const int shift = tokens > 4 ? 0 : tokens > 2 ? 1 : tokens > 1 ? 2 : 3, token = warp_index() >> shift;
  const int first = threadIdx.x % (32 << shift) * 8, stride = (32 << shift) * 8, end = token < tokens ? p.width : 0;
  Elem *row = rows + token * (p.width + kPadding), *norm = rows + tokens * (p.width + kPadding);
  const auto copy = [](Elem* to, const Elem* from) { __pipeline_memcpy_async(to, from, 16); };
#pragma unroll 1
  for (int column = first; column < end; column += stride) copy(row + column, x + token * p.width + column);
#pragma unroll 1
  for (int column = threadIdx.x * 8; p.norm && column < p.width; column += kWarps * 32 * 8) {
    copy(norm + column, p.norm + column);
  }
  __pipeline_commit();
  meanwhile();
  __pipeline_commit();
  __pipeline_wait_prior(1);

  if (p.norm) {
    float square = 0;
#pragma unroll 1
    for (int column = first; column < end; column += stride) square += squares(load16(row + column));
    square = warp_sum(square);
    if (lane_index() == 0) square_sums[warp_index()] = square;
    __syncthreads();
    square = 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) square += w >> shift == token ? square_sums[w] : 0;
    const float scale = rsqrtf(__fdividef(square, p.width) + p.eps);
#pragma unroll 1
    for (int column = first; column < end; column += stride) {
      *reinterpret_cast<uint4*>(row + column) = scaled(load16(row + column), scale, load16(norm + column));
    }
  }
  __syncthreads();
}

// One warp a block, for one token.
template <int kPerLane, bool kGroups>
__global__ void __launch_bounds__(32) pick_experts(const Routing p) {
  __shared__ float logits[32 * kPerLane];
  let_next_start(p.readers);
  wait_for_inputs();
  Picker<kPerLane, kGroups> picker(p, blockIdx.x, true);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = 32 * i + lane_index();
    logits[expert] = p.logits[blockIdx.x * p.rule.experts + min(expert, p.rule.experts - 1)];
  }
  __syncwarp();
  picker.store(p, blockIdx.x, logits);
}

template <int kPerLane, bool kGroups>
__global__ void __launch_bounds__(kWarps * 32, 3) choose_experts(const Routing p) {
  __shared__ Sums<kWarps> sums;
  __shared__ float logits[kTileTokens][32 * kPerLane];
  static_assert(kWarps * (sizeof(Chunk<kSteps>) + sizeof(float)) + sizeof(sums) + sizeof(logits) <= PYTHON_OTHER_BYTES);
  auto& chunk = Chunk<kSteps>::of_warp();
  Elem* rows = reinterpret_cast<Elem*>(&chunk.of_warp(kWarps));
  const int experts = p.rule.experts, first_token = blockIdx.y * p.block_tokens, token = first_token + warp_index();
  const int tokens = min(p.block_tokens, p.tokens - first_token);
  const bool picks = !p.logits && blockIdx.x == 0 && warp_index() < tokens;
  const auto weight_row = [&](int row) { return p.weight + row * p.width; };
  const int first_column = warp_index() * kSteps * kStep;
  int tile = blockIdx.x * kTileRows, first = first_column;
  const auto load = [&] {
    if (first < p.width) chunk.fetch(WeightTile::run(weight_row(tile), p.width, experts - tile), first);
  };

  let_next_start(p.readers);
  if (blockIdx.y == 0 && threadIdx.x == 0) {
    const int row_bytes = p.width * sizeof(Elem);
    if (p.norm) prefetch(p.norm, row_bytes);
#pragma unroll 1
    for (int row = blockIdx.x * kTileRows; row < experts; row += gridDim.x * kTileRows) {
      prefetch(weight_row(row), min(kTileRows, experts - row) * row_bytes);
    }
  }
  // No block may store into another that has not started.
  cluster_arrive();
  cluster_wait();
  wait_for_inputs();

  Picker<kPerLane, kGroups> picker(p, token, picks);
  stage_tokens(p, p.x + first_token * p.width, tokens, rows, load);

  while (true) {
    float4 sum = {};
#pragma unroll 1
    while (first < p.width) {
      chunk.multiply(sum, rows + lane_row() * (p.width + kPadding), lane_row() < tokens, first, p.width);
      first += kWarps * kSteps * kStep;
      load();
    }
    sums.put(sum);
    __syncthreads();
    if (const int expert = tile + result_row(); result_token() < tokens) {
      const float logit = sums.total(result_row(), result_token());
      if (!p.logits) *in_block(0, &logits[result_token()][expert]) = logit;
      if (p.logits && expert < experts) p.logits[(first_token + result_token()) * experts + expert] = logit;
    }
    if ((tile += gridDim.x * kTileRows) >= experts) break;
    first = first_column;
    load();
    __syncthreads();
  }
  cluster_arrive();
  // The last block has no picking to do, unless it is alone.
  if (blockIdx.x == gridDim.x - 1) {
#pragma unroll 1
    for (int i = 0; i < tokens; ++i) {
      Elem* to = p.normed + (first_token + i) * p.width;
#pragma unroll 1
      for (int column = threadIdx.x * 8; column < p.width; column += kWarps * 32 * 8) {
        *reinterpret_cast<uint4*>(to + column) = load16(rows + i * (p.width + kPadding) + column);
      }
    }
  }
  cluster_wait();
  if (picks) picker.store(p, token, logits[warp_index()]);
}

template <int kPerLane, bool kGroups>
ffi::Error launch(Queue& queue, const Routing& p) {
  const unsigned tiles = ceil_div(p.rule.experts, kTileRows);
  const unsigned blocks = p.logits ? tiles : std::min<unsigned>(tiles, kMostBlocks);
  const unsigned staged = (std::min(p.tokens, p.block_tokens) + 1) * (p.width + kPadding) * sizeof(Elem);
  const dim3 grid(blocks, ceil_div(p.tokens, p.block_tokens));
  const Shape shape{grid, kWarps * 32, unsigned(kWarps * sizeof(Chunk<kSteps>)) + staged, p.logits ? 1 : blocks};
  DSV2_TRY(queue.launch(choose_experts<kPerLane, kGroups>, shape, p));
  return p.logits ? queue.launch(pick_experts<kPerLane, kGroups>, {unsigned(p.tokens), 32}, p) : ffi::Error::Success();
}

using ffi::AnyBuffer;

bool is_small(const Rule& rule) { return rule.experts <= 64 && rule.top_groups >= rule.groups; }

ffi::Error run(Queue queue, AnyBuffer x, AnyBuffer weight, ffi::RemainingArgs operands, ffi::Result<AnyBuffer> normed,
               ffi::Result<AnyBuffer> ids, ffi::Result<AnyBuffer> weights, ffi::Result<AnyBuffer> logits, bool norm,
               bool bias, bool live, float eps, int groups, int top_groups, bool sigmoid, bool renormalise, float scale,
               int block_tokens) {
  const int tokens = size(x, 0), experts = size(weight, 0);
  const Routing p{RouterArrays::of(x, weight, operands, *normed, *ids, *weights, norm, bias, live),
                  Queue::has_clusters() ? nullptr : data<float>(logits),
                  tokens,
                  size(x, 1),
                  block_tokens,
                  eps,
                  {experts, size(*ids, 1), groups, top_groups, sigmoid, renormalise, scale},
                  queue.readers};
  if (block_tokens == prompt::kTokens) {
    const Shape shape{dim3(ceil_div(tokens, block_tokens)), prompt::kThreads, sizeof(prompt::Shared)};
    return queue.launch(prompt::choose_experts, shape, p);
  }
  return is_small(p.rule) ? launch<2, false>(queue, p) : launch<kMostPerLane, true>(queue, p);
}

ffi::Error run_pick(Queue queue, AnyBuffer logits, ffi::RemainingArgs operands, ffi::Result<AnyBuffer> ids,
                    ffi::Result<AnyBuffer> weights, bool bias, bool live, int groups, int top_groups, bool sigmoid,
                    bool renormalise, float scale) {
  Optionals rest(operands);
  Routing p{};
  p.logits = data<float>(logits), p.bias = rest.next<float>(bias), p.live = rest.next<uint8_t>(live);
  p.ids = data<int>(ids), p.weights = data<float>(weights), p.readers = queue.readers;
  p.rule = {size(logits, 1), size(*ids, 1), groups, top_groups, sigmoid, renormalise, scale};
  const auto kernel = is_small(p.rule) ? pick_experts<2, false> : pick_experts<kMostPerLane, true>;
  return queue.launch(kernel, {unsigned(size(logits, 0)), 32}, p);
}

DSV2_HANDLER(ChooseExperts, run,
             .Arg<AnyBuffer>()
                 .Arg<AnyBuffer>()
                 .RemainingArgs()
                 .Ret<AnyBuffer>()
                 .Ret<AnyBuffer>()
                 .Ret<AnyBuffer>()
                 .Ret<AnyBuffer>()
                 .Attr<bool>("norm")
                 .Attr<bool>("bias")
                 .Attr<bool>("live")
                 .Attr<float>("eps")
                 .Attr<int>("groups")
                 .Attr<int>("top_groups")
                 .Attr<bool>("sigmoid")
                 .Attr<bool>("renormalise")
                 .Attr<float>("scale")
                 .Attr<int>("block_tokens"));

DSV2_HANDLER(PickExperts, run_pick,
             .Arg<AnyBuffer>()
                 .RemainingArgs()
                 .Ret<AnyBuffer>()
                 .Ret<AnyBuffer>()
                 .Attr<bool>("bias")
                 .Attr<bool>("live")
                 .Attr<int>("groups")
                 .Attr<int>("top_groups")
                 .Attr<bool>("sigmoid")
                 .Attr<bool>("renormalise")
                 .Attr<float>("scale"));

}  // namespace dsv2

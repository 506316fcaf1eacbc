// choose_experts for a router that fits in the registers of a cluster of four blocks, each with 16 of its experts.
//
// A call is bound by the longest chain of instructions, at about six cycles each, so every stage is spread over all of
// a block's threads. Each block norms the tokens for itself, a thread taking 8 columns. A warp multiplies its own 256
// columns and sends its sums to the block that picks for those tokens. There each expert's rank is counted by four
// threads. A cluster has `kTokens` tokens, and a block picks for two of them at most.
#include "../cuda/settled.cuh"
#include "../cuda/sm90.cuh"
#include "arrays.cuh"
#include "top.cuh"

namespace dsv2::resident {

constexpr int kBlocks = 4, kWarps = 8, kExperts = 16 * kBlocks, kWidth = kWarps * 32 * 8;
static_assert(kBlocks == PYTHON_BLOCKS && kExperts == PYTHON_MOST_EXPERTS && kWidth == PYTHON_WIDEST);

struct Routing : RouterArrays {
  int tokens, width;
  float eps, inverse_width;
  Rule rule;
  bool settled;  // Whether the router, the norm and the bias may be read before the wait.
  Readers readers;
};

// Each of `values` summed over the warp. A lane gets the sum with the index `lane_index() * kCount / 32`.
template <int kCount>
__device__ float warp_sums(float (&values)[kCount]) {
#pragma unroll
  for (int half = kCount / 2, lanes = 16; half; half /= 2, lanes /= 2) {
    const bool upper = lane_index() & lanes;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const float kept = upper ? values[half + i] : values[i], given = upper ? values[i] : values[half + i];
      values[i] = kept + __shfl_xor_sync(kAllLanes, given, lanes);
    }
  }
  return warp_sum<32 / kCount>(values[0]);
}

// Applies the norm to the block's tokens, of which a thread has the same 8 columns as of `gain`.
template <int kTokens>
__device__ void normalise(const Routing& p, uint4 (&x)[kTokens], uint4 gain) {
  __shared__ float4 square_sums[kTokens][kWarps / 4];
  const int token = lane_index() * kTokens / 32;
  float own[kTokens];
#pragma unroll
  for (int t = 0; t < kTokens; ++t) own[t] = squares(x[t]);
  const float sum = warp_sums(own);
  if (lane_index() % (32 / kTokens) == 0) (&square_sums[token][0].x)[warp_index()] = sum;
  __syncthreads();
  const float4 a = square_sums[token][0], b = square_sums[token][1];
  const float scale = rsqrtf((a.x + a.y + (a.z + a.w) + (b.x + b.y + (b.z + b.w))) * p.inverse_width + p.eps);
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    x[t] = scaled(x[t], kTokens > 1 ? __shfl_sync(kAllLanes, scale, t * 32 / kTokens) : scale, gain);
  }
}

// What a block needs in shared memory to pick for its one or two tokens.
template <int kOwn>
struct Picker {
  // As mma gives them: a float4 has one expert for the two tokens, and then the expert 8 after it.
  using Sums = float4[kWarps][kExperts / 2];

  // A softmax keeps the order of the logits, so those are ranked in its place.
  alignas(16) unsigned keys[2][kExperts];
  float values[2][kExperts];  // Logits before a softmax, or else scores.
  int chosen[kOwn][32];

  // The expert whose sums this thread adds up.
  __device__ static int summed_expert() { return warp_index() % 4 * 16 + lane_index() % 4 / 2 * 8 + lane_index() / 4; }

  // By the whole block. Warp t < kOwn returns token t's choices, as `pick` does.
  __device__ Pick pick(const Rule& rule, const Sums& sums, float bias) {
    if (const int expert = summed_expert(), token = threadIdx.x % 2; threadIdx.x < 2 * kExperts) {
      const auto part = [&](int w) { return (&sums[w][0].x)[threadIdx.x]; };
      const float logit = part(0) + part(1) + (part(2) + part(3)) + (part(4) + part(5) + (part(6) + part(7)));
      const float value = rule.sigmoid ? __fdividef(1, 1 + __expf(-logit)) : logit;
      keys[token][expert] = expert < rule.experts ? ordered(value + bias) : 0;
      values[token][expert] = expert < rule.experts ? value : -INFINITY;
    }
    __syncthreads();

    const int token = warp_index() % kOwn, expert = threadIdx.x / 4;
    const float low = values[token][lane_index()], high = values[token][32 + lane_index()];
    const float largest = unordered(__reduce_max_sync(kAllLanes, ordered(fmaxf(low, high))));
    const float total = warp_sum(exp_below(low, largest) + exp_below(high, largest));
    int ranks[kOwn];
#pragma unroll
    for (int t = 0; t < kOwn; ++t) ranks[t] = rank_of(expert, keys[t]);
#pragma unroll
    for (int t = 0; t < kOwn; ++t) {
      if (ranks[t] < 32 && lane_index() % 4 == 0) chosen[t][ranks[t]] = expert;
    }
    __syncthreads();

    Pick mine = {chosen[token][lane_index()]};
    const float value = values[token][mine.id];
    mine.weight = rule.sigmoid ? value : __fdividef(exp_below(value, largest), total);
    if (rule.renormalise) {
      mine.weight = __fdividef(mine.weight, warp_sum(lane_index() < rule.top_k ? mine.weight : 0) + 1e-20f);
    }
    mine.weight *= rule.scale;
    return mine;
  }

 private:
  __device__ static float exp_below(float value, float largest) { return fast_exp2((value - largest) * 1.44269504f); }

  // How many experts come before this one, counted by four lanes. Of equals, the earlier comes first.
  __device__ static int rank_of(int expert, const unsigned (&keys)[kExperts]) {
    const int first = lane_index() % 4 * 4;
    const uint64_t own = uint64_t{keys[expert]} << 32 | unsigned(kExperts + first - expert);
    int ranks[4] = {};
#pragma unroll
    for (int base = 0; base < kExperts; base += 16) {
      const uint4 four = load16(keys + base + first);
      const unsigned others[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) ranks[i] += (uint64_t{others[i]} << 32 | unsigned(kExperts - base - i)) > own;
    }
    int rank = ranks[0] + ranks[1] + ranks[2] + ranks[3];
    rank += __shfl_xor_sync(kAllLanes, rank, 1);
    return rank + __shfl_xor_sync(kAllLanes, rank, 2);
  }
};

template <int kTokens>
__global__ void __launch_bounds__(kWarps * 32, 2) choose_experts(const Routing p) {
  constexpr int kOwn = kTokens > 1 ? 2 : 1, kSteps = 8;
  __shared__ uint4 rows[kTokens][kWidth / 8 + 4];  // Padded, so that neighbouring tokens lie in other banks.
  __shared__ Picker<kOwn> picker;
  __shared__ typename Picker<kOwn>::Sums sums;
  __shared__ Barrier arrived;
  const int rank = blockIdx.x, column = 8 * threadIdx.x, lane_row = lane_index() / 4, quarter = lane_index() % 4;
  const int first_token = blockIdx.y * kTokens, tokens = min(kTokens, p.tokens - first_token);
  const bool picks = rank * kOwn < kTokens;

  let_next_start(p.readers);
  if (threadIdx.x == 0) {
    arrived.init(1);
    if (picks) arrive_expecting(arrived, sizeof(sums));
    if (!p.settled && blockIdx.y == 0 && 16 * rank < p.rule.experts) {
      prefetch(p.weight + 16 * rank * p.width, min(16, p.rule.experts - 16 * rank) * p.width * sizeof(Elem));
    }
  }
  // No block may send to another that has not started.
  cluster_arrive();
  cluster_wait();
  if (!p.settled) wait_for_inputs();

  // Lane 4g + q has octet q of each step, from experts g and g + 8. What does not exist is masked, which also puts the
  // rest in the registers in which mma wants it.
  uint4 fragments[kSteps][2];
#pragma unroll
  for (int s = 0; s < kSteps; ++s) {
    const int first = (32 * warp_index() + 4 * s + quarter) * 8;
    const auto load = [&](int expert) {
      return load16(p.weight + min(expert, p.rule.experts - 1) * p.width + min(first, p.width - 8));
    };
    const uint4 top = load(16 * rank + lane_row), bottom = load(16 * rank + lane_row + 8);
    const auto masked = [&](uint32_t pair) { return pick_bytes(pair, 0, first < p.width ? 0x3210 : 0x4444); };
    fragments[s][0] = {masked(top.x), masked(bottom.x), masked(top.y), masked(bottom.y)};
    fragments[s][1] = {masked(top.z), masked(bottom.z), masked(top.w), masked(bottom.w)};
  }
  const uint4 gain = load16_if(p.norm && column < p.width, p.norm + column);
  const float bias = p.bias ? p.bias[min(picker.summed_expert(), p.rule.experts - 1)] : 0;
  if (p.settled) {
    __syncthreads();  // Without it, the compiler moves the masking to after the wait.
    wait_for_inputs();
  }

  uint4 x[kTokens];
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    x[t] = load16_if(column < p.width && (t == 0 || t < tokens), p.x + (first_token + t) * p.width + column);
  }
  const int token = first_token + rank * kOwn + warp_index();
  const bool stores = picks && warp_index() < kOwn && token < p.tokens;
  const uint8_t live = stores && p.live ? p.live[token] : 1;
  if (p.norm) normalise(p, x, gain);
#pragma unroll
  for (int t = 0; t < kTokens; ++t) rows[t][threadIdx.x] = x[t];
  __syncwarp();

  float4 sum = {}, other = {};  // Two chains of mma are half as long as one.
#pragma unroll
  for (int s = 0; s < kSteps; ++s) {
    const uint4 own = rows[lane_row % kTokens][32 * warp_index() + 4 * s + quarter];
    mma(sum, fragments[s][0], {own.x, own.y});
    mma(other, fragments[s][1], {own.z, own.w});
  }
  sum = {sum.x + other.x, sum.y + other.y, sum.z + other.z, sum.w + other.w};
  if (quarter * kOwn < kTokens) {
    float4& to = sums[warp_index()][8 * rank + lane_row];
    send_async(quarter, reinterpret_cast<uint4*>(&to), reinterpret_cast<uint4&>(sum), arrived);
  }
  // The last blocks are the ones that may have no picking to do.
#pragma unroll 1
  for (int t = kBlocks - 1 - rank; t < tokens && column < p.width; t += kBlocks) {
    *reinterpret_cast<uint4*>(p.normed + (first_token + t) * p.width + column) = rows[t][threadIdx.x];
  }
  if (!picks) return;

  arrived.wait(0);
  const Pick mine = picker.pick(p.rule, sums, bias);
  if (const int at = token * p.rule.top_k + lane_index(); stores && lane_index() < p.rule.top_k) {
    p.ids[at] = live ? mine.id : -1, p.weights[at] = mine.weight;
  }
}

using ffi::AnyBuffer;

ffi::Error run(Queue queue, AnyBuffer x, AnyBuffer weight, ffi::RemainingArgs operands, ffi::Result<AnyBuffer> normed,
               ffi::Result<AnyBuffer> ids, ffi::Result<AnyBuffer> weights, bool norm, bool bias, bool live, float eps,
               bool sigmoid, bool renormalise, float scale, int cluster_tokens, int settled) {
  Routing p = {RouterArrays::of(x, weight, operands, *normed, *ids, *weights, norm, bias, live)};
  p.tokens = size(x, 0), p.width = size(x, 1);
  p.eps = eps, p.inverse_width = 1.f / p.width;
  p.rule = {size(weight, 0), size(*ids, 1), 1, 1, sigmoid, renormalise, scale};
  p.settled = all_settled(settled, 1, 1 + norm + bias), p.readers = queue.readers;
  const auto kernel = cluster_tokens == 1   ? choose_experts<1>
                      : cluster_tokens == 4 ? choose_experts<4>
                                            : choose_experts<8>;
  return queue.launch(kernel, {dim3(kBlocks, ceil_div(p.tokens, cluster_tokens)), kWarps * 32, 0, kBlocks}, p);
}

DSV2_HANDLER(ChooseResident, run,
             .Arg<AnyBuffer>()
                 .Arg<AnyBuffer>()
                 .RemainingArgs()
                 .Ret<AnyBuffer>()
                 .Ret<AnyBuffer>()
                 .Ret<AnyBuffer>()
                 .Attr<bool>("norm")
                 .Attr<bool>("bias")
                 .Attr<bool>("live")
                 .Attr<float>("eps")
                 .Attr<bool>("sigmoid")
                 .Attr<bool>("renormalise")
                 .Attr<float>("scale")
                 .Attr<int>("cluster_tokens")
                 .Attr<int>("settled"));

}  // namespace dsv2::resident

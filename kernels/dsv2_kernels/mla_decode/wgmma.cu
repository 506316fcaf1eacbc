// Absorbed attention for 64 heads a block, with wgmma: bound by the tensor cores.
//
// A tile is 64 cache rows. The output, 64 x 512 in float32, fills two warpgroups' registers, so a third computes the
// scores and the softmax, and a fourth is the producer. The scorer keeps the queries' latent part in registers. That
// halves its traffic to shared memory and leaves room for three stages: one loading, one being scored, one being summed.
// A tile's weights take the place of its rope keys, which nobody needs again.
//
// The scorer hands a tile over only when most of the next tile's scores are under way. The tensor cores then work on
// the values during the next softmax; handed over at once, both products would finish together and leave them idle.

#include "launch.cuh"
#include "softmax.cuh"
#include "wgmma.cuh"

namespace dsv2::mla {

#ifndef OVERHEAD
#define OVERHEAD 2
#endif
#ifndef ONCE
#define ONCE 0
#endif
#ifndef HANDOVER
#define HANDOVER 35
#endif

struct Wide {
  static constexpr int kHeads = 64, kRows = 64, kOverhead = OVERHEAD, kSplitCost = 10;
  static constexpr int kLatent = 512, kWidth = 576, kStageBytes = 9 * kBlockBytes;
  static constexpr bool kGuess = false, kReadOnce = ONCE;
};

constexpr int kStages = 3, kRopeOffset = 8 * kBlockBytes;
constexpr int kHeldSteps = 31;      // Of the queries' 36 steps of 16 columns, those that stay in registers.
constexpr int kHandOverStep = HANDOVER;
constexpr int kSummerColumns = 448;

struct WideShared {
  uint4 stages[kStages][Wide::kStageBytes / 16];
  uint4 query_rope[kBlockBytes / 16];
  uint4 query_last_step[128];
  float2 factors[kStages][32];  // For each pair of heads: the output's decay, or at a segment's end its normaliser.
  Ring ring;
  Barrier scored[kStages];
};

// Where this lane points ldmatrix and stmatrix for a step of 16 columns.
__device__ uint32_t fragment_offset(int step) {
  const int thread = threadIdx.x % 128;
  return step / 4 * kBlockBytes + (chunk_offset<64>(thread / 32 * 16 + thread % 16, thread / 16 % 2) ^ step % 4 * 32);
}

__device__ void take_queries(WideShared& shared, int stage, uint32_t (&q)[kHeldSteps][4]) {
  const int thread = threadIdx.x % 128;
  const uint4* queries = shared.stages[stage];
#pragma unroll
  for (int i = thread; i < kBlockBytes / 16; i += 128) shared.query_rope[i] = queries[kRopeOffset / 16 + i];
  shared.query_last_step[thread] =
      queries[chunk_offset<64>(thread / 16 * 8 + thread % 8, 2 * kHeldSteps + thread / 8 % 2) / 16];
#pragma unroll
  for (int step = 0; step < kHeldSteps; ++step) load_matrices(q[step], shared_address(queries) + fragment_offset(step));
  fence_for_wgmma();
  sync_scorers();
}

// Starts a tile's scores, and calls `midway` when most of them are under way.
template <class Midway>
__device__ void start_scores(WideShared& shared, int stage, const uint32_t (&q)[kHeldSteps][4], float (&s)[32],
                             Midway midway) {
  const Operand keys = Operand::swizzled(shared_address(shared.stages[stage]));
  const Operand query_rope = Operand::swizzled(shared_address(shared.query_rope));
  if (kHandOverStep < 0) midway();
#pragma unroll
  for (int step = 0; step < kHeldSteps; ++step) {
    wgmma_64(s, q[step], keys.columns(step), step > 0);
    if (step == kHandOverStep) midway();
  }
  if (kHandOverStep == 31) midway();
  wgmma_64<false>(s, Operand::plain(shared_address(shared.query_last_step)), keys.columns(kHeldSteps));
#pragma unroll
  for (int step = 0; step < 4; ++step) wgmma_64<false>(s, query_rope.columns(step), keys.columns(32 + step));
  if (kHandOverStep > 31) midway();
}

// Starts the scorer's own columns of a tile's output.
__device__ void start_values(WideShared& shared, int stage, float (&o)[32]) {
  const Operand rows = Operand::swizzled(shared_address(shared.stages[stage]));
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    wgmma_64<true>(o, rows.columns(32 + step), rows.columns(kSummerColumns / 16).rows(step));
  }
}

// Scores a segment's tiles, starting with the one at `cursor`, and leaves `cursor` at the message that ends them.
__device__ void score_tiles(const Problem& p, WideShared& shared, Cursor& cursor, const uint32_t (&q)[kHeldSteps][4],
                            Softmax& softmax, float (&o)[32]) {
  Ring& ring = shared.ring;
  const bool leader = threadIdx.x % 128 == 0;
  while (ring.full[cursor.stage].wait(cursor.parity), ring.message[cursor.stage].kind == Message::kRows) {
    T(cursor.n - 20, 1);
    float s[32];
    fence_for_wgmma();
    wgmma_begin(s);
    start_scores(shared, cursor.stage, q, s, [] {});
    wgmma_finish(s);

    int stage;
    while (true) {
      stage = cursor.stage;
      T(cursor.n - 20, 3);
      cursor.advance(kStages);
      sync_scorers();  // Every warp is done with the rope keys.
      const float2 decay = softmax.add(s, ring.message[stage].seen, p.scale, [&](int step, const uint32_t(&weights)[4]) {
        store_matrices(shared_address(shared.stages[stage]) + fragment_offset(32 + step), weights);
      });
      shared.factors[stage][threadIdx.x % 128 / 4] = decay;
      shrink(o, decay);
      const bool next_is_ready =
          ring.full[cursor.stage].passed(cursor.parity) && ring.message[cursor.stage].kind == Message::kRows;
      fence_for_wgmma();
      T(cursor.n - 21, 4);
      // Holding a tile back while the next is still loading would only delay the load after it.
      if (!sync_scorers_and(next_is_ready)) break;

      T(cursor.n - 20, 2);
      float next[32];
      wgmma_begin(o, next);
      start_values(shared, stage, o);
      start_scores(shared, cursor.stage, q, next, [&] { shared.scored[stage].arrive_if(leader); });
      wgmma_finish(o, next);
#pragma unroll
      for (int i = 0; i < 32; ++i) s[i] = next[i];
      ring.empty[stage].arrive_as_warp();
    }

    wgmma_begin(o);
    start_values(shared, stage, o);
    shared.scored[stage].arrive_if(leader);
    wgmma_finish(o);
    ring.empty[stage].arrive_as_warp();
  }
}

__device__ void score(const Problem& p, WideShared& shared, int warp) {
  const int first_head = blockIdx.x * Wide::kHeads + 16 * warp;
  Cursor cursor;
  Softmax softmax;
  float o[32] = {};
  shared.ring.full[0].wait(0);
  while (true) {
    const Message boundary = shared.ring.message[cursor.stage];
    const float2 inverse = softmax.finish(p, boundary.finished, first_head, true);
    shared.factors[cursor.stage][threadIdx.x % 128 / 4] = inverse;
    sync_scorers();
    shared.scored[cursor.stage].arrive_if(threadIdx.x % 128 == 0);
    if (boundary.finished.sequence >= 0) store_output(p, boundary.finished, first_head, kSummerColumns, o, inverse);
    if (boundary.kind == Message::kEnd) return;

    uint32_t q[kHeldSteps][4];
    take_queries(shared, cursor.stage, q);
    shared.ring.empty[cursor.stage].arrive_as_warp();
    cursor.advance(kStages);
    softmax = {};
#pragma unroll
    for (int i = 0; i < 32; ++i) o[i] = 0;
    score_tiles(p, shared, cursor, q, softmax, o);
  }
}

__device__ void sum_values(const Problem& p, WideShared& shared, int warp) {
  float o[kSummerColumns / 2] = {};
  for (Cursor cursor;; cursor.advance(kStages)) {
    shared.scored[cursor.stage].wait(cursor.parity);
    const float2 factor = shared.factors[cursor.stage][threadIdx.x % 128 / 4];

    if (shared.ring.message[cursor.stage].kind != Message::kRows) {
      const Message message = shared.ring.message[cursor.stage];
      shared.ring.empty[cursor.stage].arrive_as_warp();
      if (message.finished.sequence >= 0) {
        store_output(p, message.finished, blockIdx.x * Wide::kHeads + 16 * warp, 0, o, factor);
      }
      T(cursor.n - 20, 7);
      if (message.kind == Message::kEnd) return;
#pragma unroll
      for (int i = 0; i < kSummerColumns / 2; ++i) o[i] = 0;
      continue;
    }

    T(cursor.n - 20, 5);
    shrink(o, factor);
    const Operand rows = Operand::swizzled(shared_address(shared.stages[cursor.stage])), weights = rows + kRopeOffset;
    wgmma_begin(o);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      wgmma_256(o, weights.columns(step), rows.rows(step));
      wgmma_192(o + 128, weights.columns(step), rows.columns(256 / 16).rows(step));
    }
    wgmma_finish(o);
    T(cursor.n - 20, 6);
    shared.ring.empty[cursor.stage].arrive_as_warp();
  }
}

__global__ void __launch_bounds__(384, 1) attend_wide(const __grid_constant__ Problem p) {
  let_next_start();
  extern __shared__ __align__(1024) WideShared memory[];
  WideShared& shared = memory[0];
  const int warp = uniform_warp_index();
  if (threadIdx.x < kStages) {
    shared.ring.init(threadIdx.x, 8);
    shared.scored[threadIdx.x].init(1);
  }
  __syncthreads();
  wait_for_inputs();

  if (warp < 4) {
    shrink_registers<32>();
    feed<Wide>(p, shared.ring, shared_address(shared.stages), kStages);
  } else if (warp < 8) {
    grow_registers<216>();
    score(p, shared, warp % 4);
  } else {
    grow_registers<256>();
    if (p.split && blockIdx.x == 0 && warp < 10) Schedule<Wide>{p}.describe_part(blockIdx.y, warp % 2);
    sum_values(p, shared, warp % 4);
  }
}

ffi::Error run_wgmma(Queue& queue, const Problem& p) {
  return launch_attention<Wide>(queue, attend_wide, 384, sizeof(WideShared), p);
}

DSV2_ATTENTION_HANDLER(MlaDecodeWgmma, run_wgmma);
DSV2_ATTENTION_HANDLER(SparseMlaWgmma, run_wgmma);

}  // namespace dsv2::mla

// Absorbed attention for 64 heads a block, with wgmma: bound by the tensor cores.
//
// A tile is 64 cache rows, and a block is three warpgroups: the producer, the scorer and the summer. The scorer keeps
// nearly all of the queries in registers. That halves its reads of shared memory and leaves room for three stages: one
// loading, one being scored and one being summed. It writes a tile's weights over that tile's rope keys, which nobody
// needs again. The summer's registers hold 448 of the output's columns, and the scorer takes the other 64: with the 26
// registers that wgmma cannot use in each warpgroup, that is the whole register file.
//
// The scorer hands a tile over only once the next tile's scores are under way. The tensor cores then work on the values
// during the next softmax; handed over at once, both products would finish together and leave them idle.

#include "../cuda/wgmma.cuh"
#include "launch.cuh"
#include "softmax.cuh"

namespace dsv2::mla {

struct Wide {
  static constexpr int kHeads = 64, kRows = 64, kOverhead = 2, kSplitCost = 10;
  static constexpr int kLatent = 512, kWidth = 576, kRowBytes = 2 * kWidth, kStageBytes = 9 * kBlockBytes;
  static constexpr bool kGuess = false, kReadOnce = false;  // The block for the next 64 heads reads the same rows.
};

static_assert(!kFp8Cache);

constexpr int kStages = 3, kRopeOffset = 8 * kBlockBytes;
constexpr int kHeldSteps = 31;  // Of the queries' 36 steps of 16 columns, those that stay in registers.
constexpr int kSummerColumns = 448;

struct WideShared {
  uint4 stages[kStages][Wide::kStageBytes / 16];
  uint4 query_rope[kBlockBytes / 16];
  uint4 query_last_step[128];
  float2 factors[kStages][32];  // For each pair of heads: the output's decay, or at a segment's end its normaliser.
  Ring ring;
  Barrier scored[kStages];
};
static_assert(kStages == PYTHON_MOST_STAGES && sizeof(WideShared) == kStages * Wide::kStageBytes + PYTHON_SPARE_BYTES);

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
  fence_async_proxy();
  sync_scorers();
}

__device__ void start_scores(WideShared& shared, int stage, const uint32_t (&q)[kHeldSteps][4], float (&s)[32]) {
  const Operand keys = Operand::swizzled(shared_address(shared.stages[stage]));
  const Operand query_rope = Operand::swizzled(shared_address(shared.query_rope));
#pragma unroll
  for (int step = 0; step < kHeldSteps; ++step) {
    wgmma(s, q[step], keys.columns(step), step > 0);
  }
  wgmma<64>(s, Operand::plain(shared_address(shared.query_last_step)), keys.columns(kHeldSteps));
#pragma unroll
  for (int step = 0; step < 4; ++step) wgmma<64>(s, query_rope.columns(step), keys.columns(32 + step));
}

// Starts the scorer's own columns of a tile's output.
__device__ void start_values(WideShared& shared, int stage, float (&o)[32]) {
  const Operand rows = Operand::swizzled(shared_address(shared.stages[stage]));
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    wgmma<64, true>(o, rows.columns(32 + step), rows.columns(kSummerColumns / 16).rows(step));
  }
}

// Scores a segment's tiles, starting with the one at `cursor`, and leaves `cursor` at the message that ends them.
__device__ void score_tiles(const Problem& p, WideShared& shared, Cursor& cursor, const uint32_t (&q)[kHeldSteps][4],
                            Softmax& softmax, float (&o)[32]) {
  Ring& ring = shared.ring;
  while (ring.full[cursor.stage].wait(cursor.parity), ring.message[cursor.stage].kind == Message::kRows) {
    float s[32];
    fence_async_proxy();
    wgmma_begin(s);
    start_scores(shared, cursor.stage, q, s);
    wgmma_finish(s);

    int stage;
    while (true) {
      stage = cursor.stage;
      cursor.advance(kStages);
      sync_scorers();  // Every warp is done with the rope keys.
      const float2 decay =
          softmax.add(s, ring.message[stage].seen, p.scale, [&](int step, const uint32_t (&weights)[4]) {
            store_matrices(shared_address(shared.stages[stage]) + fragment_offset(32 + step), weights);
          });
      shared.factors[stage][threadIdx.x % 128 / 4] = decay;
      shrink(o, decay);
      const bool next_is_ready =
          ring.full[cursor.stage].passed(cursor.parity) && ring.message[cursor.stage].kind == Message::kRows;
      fence_async_proxy();
      // Holding a tile back while the next is still loading would only delay the load after it.
      if (!sync_scorers_and(next_is_ready)) break;

      float next[32];
      wgmma_begin(o, next);
      start_values(shared, stage, o);
      start_scores(shared, cursor.stage, q, next);
      shared.scored[stage].arrive();
      wgmma_finish(o, next);
#pragma unroll
      for (int i = 0; i < 32; ++i) s[i] = next[i];
      ring.empty[stage].arrive();
    }

    wgmma_begin(o);
    start_values(shared, stage, o);
    shared.scored[stage].arrive();
    wgmma_finish(o);
    ring.empty[stage].arrive();
  }
}

// A whole sequence's output leaves through the boundary's stage, in rows padded against bank conflicts. Stores from
// registers would hold the summer up for three tiles' time.
constexpr int kOutputPitch = 2 * Wide::kLatent + 16;

template <int kCount>
__device__ void stage_output(uint32_t stage, int first_column, const float (&o)[kCount], float2 inverse) {
  const int thread = threadIdx.x % 128;
  const uint32_t row = stage + (thread / 32 * 16 + thread % 16) * kOutputPitch + thread / 16 % 2 * 16;
#pragma unroll
  for (int i = 0; i < kCount; i += 8) {
    uint32_t values[4];
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const float factor = pair % 2 ? inverse.y : inverse.x;
      values[pair] = pack(o[i + 2 * pair] * factor, o[i + 2 * pair + 1] * factor);
    }
    store_matrices(row + 2 * first_column + 4 * i, values);
  }
  fence_async_proxy();
}

__device__ void score(const Problem& p, WideShared& shared, int warp) {
  const int first_head = blockIdx.x * Wide::kHeads + 16 * warp;
  Cursor cursor;
  Softmax softmax;
  float o[32] = {};
  shared.ring.full[0].wait(0);
  while (true) {
    const Message boundary = shared.ring.message[cursor.stage];
    const float2 inverse = softmax.finish(p, boundary.finished, first_head);
    shared.factors[cursor.stage][threadIdx.x % 128 / 4] = inverse;
    uint32_t q[kHeldSteps][4];
    take_queries(shared, cursor.stage, q);  // After the last segment these are stale rows, and go unused.
    if (boundary.finished.part == kWhole) {
      stage_output(shared_address(shared.stages[cursor.stage]), kSummerColumns, o, inverse);
    }
    shared.scored[cursor.stage].arrive();
    if (boundary.finished.part != kWhole) store_part(p, boundary.finished.part, first_head, kSummerColumns, o, inverse);
    if (boundary.kind == Message::kEnd) return;
    shared.ring.empty[cursor.stage].arrive();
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
      const auto [sequence, part] = message.finished;
      const int first_head = blockIdx.x * Wide::kHeads + 16 * warp;
      if (sequence >= 0 && part == kWhole) {
        const uint32_t stage = shared_address(shared.stages[cursor.stage]);
        stage_output(stage, 0, o, factor);
        __syncwarp();
        if (lane_index() < min(16, p.heads - first_head)) {
          Elem* row = p.out + (int64_t{sequence} * p.heads + first_head + lane_index()) * Wide::kLatent;
          store_bytes(row, stage + (16 * warp + lane_index()) * kOutputPitch, 2 * Wide::kLatent);
          commit_stores();
        }
        wait_for_stores_to_read();
      }
      shared.ring.empty[cursor.stage].arrive();
      if (part != kWhole) store_part(p, part, first_head, 0, o, factor);
      if (message.kind == Message::kEnd) return;
#pragma unroll
      for (int i = 0; i < kSummerColumns / 2; ++i) o[i] = 0;
      continue;
    }

    shrink(o, factor);
    const Operand rows = Operand::swizzled(shared_address(shared.stages[cursor.stage])), weights = rows + kRopeOffset;
    wgmma_begin(o);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      wgmma<256, true>(o, weights.columns(step), rows.rows(step));
      wgmma<192, true>(o + 128, weights.columns(step), rows.columns(256 / 16).rows(step));
    }
    wgmma_finish(o);
    shared.ring.empty[cursor.stage].arrive();
  }
}

__global__ void __launch_bounds__(384, 1) attend_wide(const __grid_constant__ Problem p) {
  let_next_start(p.readers);
  extern __shared__ __align__(1024) WideShared memory[];
  WideShared& shared = memory[0];
  const int warp = uniform_warp_index();
  if (threadIdx.x < kStages) {
    shared.ring.init(threadIdx.x, 2 * 128);
    shared.scored[threadIdx.x].init(128);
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
    sum_values(p, shared, warp % 4);
  }
}

ffi::Error attend_wgmma(Queue& queue, const Problem& p) {
  return launch_attention<Wide>(queue, attend_wide, 384, sizeof(WideShared), p);
}

DSV2_ATTENTION_HANDLER(AttendWgmma, attend_wgmma);
DSV2_MERGE_HANDLER(MergeWgmma);

}  // namespace dsv2::mla

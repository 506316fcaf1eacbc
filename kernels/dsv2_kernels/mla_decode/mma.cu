// Absorbed attention for 16 heads a block, with mma.sync: bound by bandwidth, or by latency for one short sequence.
//
// A tile is 32 cache rows. Four warps each multiply a quarter of the rows' width by the queries, which they keep in
// registers, and share out the softmax through shared memory. Each then accumulates a quarter of the output's columns.
// So every cache value is read from shared memory once as a key and once as a value.
//
// Unpacking an fp8 tile would take one such block longer than its bytes take to arrive. So two blocks then share an SM,
// and each fills the other's waits.

#include "../cuda/wgmma.cuh"
#include "launch.cuh"
#include "split_softmax.cuh"

namespace dsv2::mla {

constexpr int kThreads = 128 + kProducers;
constexpr int kBlocksPerSm = kFp8Cache && DSV2_SHARED_MEMORY > 128 << 10 ? 2 : 0;  // 0 asks nothing of ptxas.

template <int kLatentWidth, int kRopeWidth>
struct Narrow {
  static constexpr int kHeads = 16, kRows = 32, kOverhead = 1, kSplitCost = 4;
  static constexpr int kLatent = kLatentWidth, kWidth = kLatentWidth + kRopeWidth;
  static constexpr int kRowBytes = cache_row_bytes(kLatentWidth, kRopeWidth), kStageBytes = kRows * kRowBytes;
  static_assert(kHeads * kWidth * 2 <= kStageBytes);  // A stage may hold the queries.
  static constexpr bool kGuess = true, kReadOnce = true;
};

struct alignas(128) NarrowShared {
  Exchange exchange;
  Ring ring;
};
static_assert(sizeof(NarrowShared) == PYTHON_SPARE_BYTES);

// Of each 16 columns, a lane holds two pairs for each of its heads: with `kFourInARow`, the even and the odd ones of
// four in a row. `store` gets the head, the first pair of those 16 columns, this pair's place after it, and its values.
template <bool kFourInARow, int kCount, class Store>
__device__ void for_each_pair(const Problem& p, int first_head, const float (&o)[kCount], float2 inverse, Store store) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int head = first_head + lane_index() / 4 + 8 * half;
    if (head >= p.heads) continue;
    const float factor = half ? inverse.y : inverse.x, *own = o + 2 * half;
#pragma unroll
    for (int i = 0; i < kCount; i += 8) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float2 pair =
            kFourInARow ? float2{own[i + j], own[i + j + 4]} : float2{own[i + 4 * j], own[i + 4 * j + 1]};
        store(head, i, kFourInARow ? lane_index() % 4 * 2 + j : lane_index() % 4 + 4 * j, pair.x * factor,
              pair.y * factor);
      }
    }
  }
}

template <bool kFourInARow, int kCount>
__device__ void store(const Problem& p, Destination to, int first_head, int first_column, const float (&o)[kCount],
                      float2 inverse) {
  if (to.part == kWhole) {
    for_each_pair<kFourInARow>(p, first_head, o, inverse, [&](int head, int base, int pair, float x, float y) {
      Elem* row = p.out + (int64_t{to.sequence} * p.heads + head) * p.latent + first_column;
      (reinterpret_cast<uint32_t*>(row) + pair)[base] = pack(x, y);
    });
  } else if constexpr (kFourInARow) {
    for_each_pair<true>(p, first_head, o, inverse, [&](int head, int base, int pair, float x, float y) {
      float* row = p.part_out + (to.part * p.heads + head) * p.latent + first_column;
      (reinterpret_cast<float2*>(row) + pair % 4 * 2 + pair / 4)[base] = {x, y};  // In store_part's order.
    });
  } else {
    store_part(p, to.part, first_head, first_column, o, inverse);
  }
}

template <class Tiling>
__device__ void consume(const Problem& p, NarrowShared& shared, const char* buffers, int warp) {
  using Rows = std::conditional_t<kFp8Cache, Fp8Rows<Tiling>, PlainRows<Tiling>>;
  constexpr int kColumns = Tiling::kLatent / 4;  // Of the output, for each warp.
  const int first_head = blockIdx.x * Tiling::kHeads;

  Rows rows{warp};
  float o[kColumns / 2];
  SplitSoftmax<Rows> softmax(shared.exchange, warp);
  for (Cursor cursor;; cursor.advance(p.stages)) {
    shared.ring.full[cursor.stage].wait(cursor.parity);
    const Message message = shared.ring.message[cursor.stage];
    const char* stage = buffers + cursor.stage * Tiling::kStageBytes;

    if (message.kind != Message::kRows) {
      if (message.kind == Message::kQueries) {
        rows.take_queries(stage);
        shared.ring.empty[cursor.stage].arrive();
      }
      if (message.finished.sequence >= 0) {
        float2 inverse = softmax.finish(p, message.finished, first_head);
        inverse.x *= Rows::kOutputFactor, inverse.y *= Rows::kOutputFactor;
        store<Rows::kFourInARow>(p, message.finished, first_head, warp * kColumns, o, inverse);
      }
      if (message.kind == Message::kEnd) return;
      softmax.restart();
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) o[i] = 0;
      continue;
    }

    float s[16] = {};
    uint32_t weights[2][4];
    rows.score(stage, s);
    shrink(o, softmax.weigh(s, stage, message.seen.x, p.scale, weights));
    rows.add_values(stage, weights, o);
    shared.ring.empty[cursor.stage].arrive();
  }
}

template <class Tiling>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) attend_narrow(const __grid_constant__ Problem p) {
  let_next_start(p.readers);
  extern __shared__ NarrowShared memory[];
  NarrowShared& shared = memory[0];
  const char* buffers = reinterpret_cast<const char*>(memory + 1);
  const int warp = uniform_warp_index();
  if (threadIdx.x < p.stages) shared.ring.init(threadIdx.x, 128);
  __syncthreads();

  if (warp >= 4) {
    if constexpr (kTradesRegisters) shrink_registers<40>();
    return feed<Tiling>(p, shared.ring, shared_address(buffers), p.stages);
  }
  if constexpr (kTradesRegisters) grow_registers<216>();
  wait_for_inputs();
  consume<Tiling>(p, shared, buffers, warp);
}

template <class Tiling>
ffi::Error launch_narrow(Queue& queue, const Problem& p) {
  const unsigned shared_bytes = sizeof(NarrowShared) + p.stages * Tiling::kStageBytes;
  return launch_attention<Tiling>(queue, attend_narrow<Tiling>, kThreads, shared_bytes, p);
}

ffi::Error attend_mma(Queue& queue, const Problem& p) {
  return p.latent == 512 ? launch_narrow<Narrow<512, 64>>(queue, p) : launch_narrow<Narrow<192, 192>>(queue, p);
}

DSV2_ATTENTION_HANDLER(AttendMma, attend_mma);
DSV2_MERGE_HANDLER(MergeMma);

}  // namespace dsv2::mla

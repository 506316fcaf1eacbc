// Absorbed attention for 16 heads a block, with mma.sync: bound by bandwidth, or by latency for one short sequence.
//
// A tile is 32 cache rows. Four warps each multiply a quarter of the rows' width by the queries, which they keep in
// registers, and add up their scores through shared memory. All four then run the same softmax, and each accumulates a
// quarter of the output's columns. So every cache value is read from shared memory once as a key and once as a value.

#include "launch.cuh"
#include "softmax.cuh"

namespace dsv2::mla {

template <int kLatentWidth, int kRopeWidth>
struct Narrow {
  static constexpr int kHeads = 16, kRows = 32, kOverhead = 1, kSplitCost = 4;
  static constexpr int kLatent = kLatentWidth, kWidth = kLatentWidth + kRopeWidth;
  static constexpr int kStageBytes = kRows * kWidth * 2;
  static constexpr bool kGuess = true, kReadOnce = true;
};

struct alignas(128) NarrowShared {
  float4 scores[4][4][32];  // [warp][8 cache rows][lane]
  Ring ring;
};
static_assert(sizeof(NarrowShared) == PYTHON_SPARE_BYTES);

template <int kCount>
__device__ void store_whole(const Problem& p, int sequence, int first_head, int first_column, const float (&o)[kCount],
                            float2 inverse) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int head = first_head + lane_index() / 4 + 8 * half;
    if (head >= p.heads) continue;
    uint32_t* row = reinterpret_cast<uint32_t*>(p.out + (int64_t{sequence} * p.heads + head) * p.latent + first_column);
    const float factor = half ? inverse.y : inverse.x;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      row[i + lane_index() % 4] = pack(o[i + 2 * half] * factor, o[i + 2 * half + 1] * factor);
    }
  }
}

template <class Tiling>
__device__ void consume(const Problem& p, NarrowShared& shared, uint32_t buffers, int warp) {
  constexpr int kKeySteps = Tiling::kWidth / 64, kValueSteps = Tiling::kLatent / 64;  // Of 16 columns, for each warp.
  const int lane = lane_index(), first_head = blockIdx.x * Tiling::kHeads;
  // A warp's share of the keys is 16 columns of every block. ldmatrix takes an operand's quarters in these orders:
  const uint32_t query_offset = chunk_offset<32>(lane % 16, 2 * warp + lane / 16);
  const uint32_t key_offset = chunk_offset<32>(lane % 8 + lane / 16 * 8, 2 * warp + lane / 8 % 2);

  uint32_t q[kKeySteps][4];
  float o[kValueSteps * 8];
  Softmax softmax;
  for (Cursor cursor;; cursor.advance(p.stages)) {
    shared.ring.full[cursor.stage].wait(cursor.parity);
    const Message message = shared.ring.message[cursor.stage];
    const uint32_t stage = buffers + cursor.stage * Tiling::kStageBytes;

    if (message.kind != Message::kRows) {
      if (message.kind == Message::kQueries) {
#pragma unroll
        for (int step = 0; step < kKeySteps; ++step) load_matrices(q[step], stage + query_offset + step * 32 * 128);
        shared.ring.empty[cursor.stage].arrive();
      }
      if (message.finished.sequence >= 0) {
        const float2 inverse = softmax.finish(p, message.finished, first_head, warp == 0);
        const auto [sequence, part] = message.finished;
        if (part == kWhole) {
          store_whole(p, sequence, first_head, warp * kValueSteps * 16, o, inverse);
        } else {
          store_part(p, part, first_head, warp * kValueSteps * 16, o, inverse);
        }
      }
      if (message.kind == Message::kEnd) return;
      softmax = {};
#pragma unroll
      for (int i = 0; i < kValueSteps * 8; ++i) o[i] = 0;
      continue;
    }

    float s[16] = {};
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t keys[4];
        load_matrices(keys, stage + key_offset + (step * 32 + half * 16) * 128);
        mma(s + 8 * half, q[step], keys);
        mma(s + 8 * half + 4, q[step], keys + 2);
      }
    }
    sync_scorers();  // The last tile's scores have been read.
#pragma unroll
    for (int i = 0; i < 4; ++i) shared.scores[warp][i][lane] = {s[4 * i], s[4 * i + 1], s[4 * i + 2], s[4 * i + 3]};
    sync_scorers();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 a = shared.scores[0][i][lane], b = shared.scores[1][i][lane];
      const float4 c = shared.scores[2][i][lane], d = shared.scores[3][i][lane];
      s[4 * i] = (a.x + b.x) + (c.x + d.x), s[4 * i + 1] = (a.y + b.y) + (c.y + d.y);
      s[4 * i + 2] = (a.z + b.z) + (c.z + d.z), s[4 * i + 3] = (a.w + b.w) + (c.w + d.w);
    }

    uint32_t weights[2][4];
    const auto keep = [&](int step, const uint32_t (&w)[4]) { memcpy(weights[step], w, sizeof(w)); };
    shrink(o, softmax.add(s, message.seen, p.scale, keep));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int step = 0; step < kValueSteps; ++step) {
        const int chunk = 2 * (warp * kValueSteps + step) + lane / 16;
        uint32_t values[4];
        load_matrices_transposed(values, stage + chunk_offset<32>(lane % 16, chunk) + half * 16 * 128);
        mma(o + 8 * step, weights[half], values);
        mma(o + 8 * step + 4, weights[half], values + 2);
      }
    }
    shared.ring.empty[cursor.stage].arrive();
  }
}

template <class Tiling>
__global__ void __launch_bounds__(256) attend_narrow(const __grid_constant__ Problem p) {
  let_next_start(p.readers);
  extern __shared__ NarrowShared memory[];
  NarrowShared& shared = memory[0];
  const uint32_t buffers = shared_address(memory + 1);
  const int warp = uniform_warp_index();
  if (threadIdx.x < p.stages) shared.ring.init(threadIdx.x, 128);
  __syncthreads();

  if (warp >= 4) return feed<Tiling>(p, shared.ring, buffers, p.stages);
  wait_for_inputs();
  consume<Tiling>(p, shared, buffers, warp);
}

template <class Tiling>
ffi::Error launch_narrow(Queue& queue, const Problem& p) {
  const unsigned shared_bytes = sizeof(NarrowShared) + p.stages * Tiling::kStageBytes;
  return launch_attention<Tiling>(queue, attend_narrow<Tiling>, 256, shared_bytes, p);
}

ffi::Error attend_mma(Queue& queue, const Problem& p) {
  return p.latent == 512 ? launch_narrow<Narrow<512, 64>>(queue, p) : launch_narrow<Narrow<192, 192>>(queue, p);
}

DSV2_ATTENTION_HANDLER(AttendMma, attend_mma);
DSV2_MERGE_HANDLER(MergeMma);

}  // namespace dsv2::mla

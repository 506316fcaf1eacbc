// The grouped matmul for experts that have few tokens each, where the time is that of reading their weights.
//
// Each block streams whole rows, which lie together in memory, through a ring of slots. A multiplying warp owns some of
// the columns, and keeps those of a tile's tokens in registers. So nothing but weights is copied to shared memory, and
// the work can be divided at any stage. The price is a sum over those warps after each stage, for which a last
// warpgroup has three warps. Its fourth fetches.
#pragma once

#include "../../cuda/wgmma.cuh"
#include "ring.cuh"

namespace dsv2::experts {

constexpr int kSummingWarps = 3, kHelpingRegisters = 56;

struct Matmul {
  Matrix routed[2], shared[2];  // Gate and up, or down.
  Plan* plan;
  int terms;
  const Elem* in;
  Elem* out;
  Readers readers;
  bool settled;  // Whether the way down may read its weights before its wait.
};

// Waits for a slot, and fills it.
template <Direction kDirection>
__device__ void fetch(const Matmul& m, const Ring<kDirection>& ring, int group, uint64_t policy, unsigned stage) {
  using L = Layout<kDirection>;
  Shared<kDirection>& s = Shared<kDirection>::get();
  s.multiplied[ring.slot].wait(ring.lap ^ 1);
  fence_async_proxy();
  if (!elected()) return;
  const int scales = L::row_scales(group);
  arrive_expecting(s.full[ring.slot], 2 * kHalfRows * (L::kRowBytes + scales * (sizeof(DSV2_SCALE) + kZeros)));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto copy = [&](int place, const void* from, int bytes) {
      load_bytes(shared_address(s.slots[ring.slot][half]) + place, from, bytes, s.full[ring.slot], policy);
    };
    const Matrix& matrix = (group < 0 ? m.shared : m.routed)[kDirection == kUp ? half : 0];
    const int64_t row = (L::cuts_rows(group) ? 0 : max(group, ~group)) * L::kOutputs + stage * L::kStageOutputs +
                        (kDirection == kDown ? half * kHalfRows : 0);
    if (L::cuts_rows(group)) {
#pragma unroll
      for (int i = 0; i < kHalfRows; ++i) {
        copy(i * L::kRowBytes, matrix.values + ((row + i) * kSlices + ~group) * L::kRowBytes, L::kRowBytes);
      }
    } else {
      copy(0, matrix.values + row * L::kRowBytes, kHalfRows * L::kRowBytes);
    }
    if (kQuantised) copy(L::kFactorsAt, matrix.scales.factors + row * scales, kHalfRows * scales * sizeof(DSV2_SCALE));
    if (kZeros) copy(L::kZerosAt, matrix.scales.zeros + row * scales, kHalfRows * scales);
  }
}

template <Direction kDirection>
__device__ void keep_fetching(const Matmul& m) {
  constexpr int kStages = Layout<kDirection>::kStages;
  Shared<kDirection>& s = Shared<kDirection>::get();
  if (elected()) {
    arrive_expecting(s.planned, sizeof(Plan));
    load_bytes(shared_address(&s.plan), m.plan, sizeof(Plan), s.planned, kEvictNormal);
  }
  s.planned.wait(0);

  Rounds<kStages> rounds(s.plan);
  Ring<kDirection> ring;
  const auto draw = [&] { return lane_index() == 0 ? atomicAdd(&m.plan->tickets[kDirection], 1) : 0; };
  for (int ticket = blockIdx.x; rounds.reach(ticket);) {
    const Span span = rounds.span();
    const unsigned end = uniform(span.end);
    unsigned index = uniform(span.begin);
    int drawn = index == end ? draw() : 0;
    while (index < end) {
      const Tile tile = s.plan.tiles[index / kStages];
      const int group = uniform(tile.group), tile_end = min(end, (index / kStages + 1) * kStages);
      const uint64_t policy = uniform(tile.alone) ? kEvictFirst : kEvictNormal;
      ring.post({int(index), tile_end});
#pragma unroll 1
      for (; index < tile_end; ++index, ring.advance()) {
        if (index + 1 == end) drawn = draw();  // Late, to share the work out well, but not so late as to wait for it.
        fetch(m, ring, group, policy, index % kStages);
      }
    }
    ticket = gridDim.x + uniform(drawn);
  }
  ring.post({});
}

// Unpacks int4 with one product for each pair, where `Unpacker` takes two. The zero point is subtracted from four codes
// at once, as integers, and 64 is added to keep them positive. Read as bfloat16, such a byte is a subnormal, and 64
// times the scale is exact. So the weights are the same, but over `kLowered`, which lets the raised scale fit.
constexpr bool kQuickInt4 = kCodes == Codes::kInt4 && std::is_same_v<DSV2_SCALE, __nv_bfloat16> && !kFloat16;
constexpr float kLowered = kQuickInt4 ? 0x1p33f : 1;

__device__ inline uint4 unpack_lowered(uint4 piece, int octet, Scale scale) {
  if constexpr (!kQuickInt4) return unpack_octet(piece, octet, scale);
  const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w}, bias = 0x40404040 - 0x01010101 * scale.zero;
  const uint32_t factor = twice(reinterpret_cast<const uint16_t&>(scale.factor));
  const uint32_t raised = fma2(factor, 0x71807180), offset = fma2(factor, 0xb200b200);  // 2^100 and -2^-27.
  const uint32_t high = words[octet] & 0xf0f0f0f0, even = words[octet] - high + bias, odd = (high >> 4) + bias;
  const auto pair = [&](int i) { return fma2(pick_bytes(even, odd, 0x8480 + 0x1111 * i), raised, offset); };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// Lane 4g + q has two neighbouring rows of half g % 2 in each band, and the q-th piece of each step. A dot product does
// not mind the order of its columns, so it has the same pieces of its tokens.
template <Direction kDirection, int kRuns>
struct Multiplier {
  using L = Layout<kDirection>;

  uint4 tokens[kRuns][L::kSteps * kOctets];

  __device__ static unsigned column(int step) {
    return warp_index() * L::kWarpColumns + step * kStep + lane_index() % 4 * kPieceColumns;
  }

  __device__ Multiplier(const Matmul& m, const uint16_t* rows, int count) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      unsigned row = rows[min(run * kRun + lane_index() / 4, count - 1)];
      if (kDirection == kUp) row /= m.terms;
      const Elem* from = m.in + row * L::kInputs + column(0);
#pragma unroll
      for (int i = 0; i < L::kSteps * kOctets; ++i) {
        tokens[run][i] = load16(from + i / kOctets * kStep + i % kOctets * 8);
      }
    }
  }

  __device__ static Scale scale_at(const char* half, int row, int step, int group) {
    if constexpr (!kQuantised) return {};
    const unsigned first = L::cuts_rows(group) ? ~group * L::kInputs : 0;
    int index = row * L::row_scales(group);
    // Spelt out, so that steps with one scale share the work on it, and others differ by a constant.
    if (L::kWarpColumns % DSV2_GROUP == 0 && L::kInputs % DSV2_GROUP == 0) {
      index += (first + column(0)) / DSV2_GROUP + step * kStep / DSV2_GROUP;
    } else {
      index += (first + column(DSV2_GROUP % L::kWarpColumns ? step : 0)) / DSV2_GROUP;
    }
    return {reinterpret_cast<const DSV2_SCALE*>(half + L::kFactorsAt)[index],
            kZeros ? uint8_t(half[L::kZerosAt + index]) : kUsualZero};
  }

  __device__ void multiply(float4 (&sums)[kBands][kRuns], int slot, int group) const {
    const char* half = Shared<kDirection>::get().slots[slot][lane_index() / 4 % 2];
#pragma unroll
    for (int step = 0; step < L::kSteps; ++step) {
      uint4 pieces[2 * kBands];
      Scale scales[2 * kBands];
#pragma unroll
      for (int i = 0; i < 2 * kBands; ++i) {
        const int row = i / 2 * 8 + lane_index() / 8 * 2 + i % 2;
        pieces[i] = load16(half + row * L::kRowBytes + bytes_of(column(0)) + bytes_of(step * kStep));
        scales[i] = scale_at(half, row, step, group);
      }
#pragma unroll
      for (int i = 0; i < kOctets * kBands; ++i) {
        const int octet = i / kBands, band = i % kBands;
        const uint4 a = unpack_lowered(pieces[2 * band], octet, scales[2 * band]);
        const uint4 b = unpack_lowered(pieces[2 * band + 1], octet, scales[2 * band + 1]);
        const auto x = [&](int run) { return tokens[run][step * kOctets + octet]; };
#pragma unroll
        for (int run = 0; run < kRuns; ++run) mma(sums[band][run], {a.x, b.x, a.y, b.y}, {x(run).x, x(run).y});
#pragma unroll
        for (int run = 0; run < kRuns; ++run) mma(sums[band][run], {a.z, b.z, a.w, b.w}, {x(run).z, x(run).w});
      }
    }
  }
};

template <Direction kDirection, int kRuns>
__device__ void multiply_tile(const Matmul& m, Ring<kDirection>& ring, const Tile tile, int stages) {
  if constexpr (kRuns > 1) {
    if (tile.tokens <= kRun * (kRuns - 1)) return multiply_tile<kDirection, kRuns - 1>(m, ring, tile, stages);
  }
  Shared<kDirection>& s = Shared<kDirection>::get();
  const Multiplier<kDirection, kRuns> multiplier(m, s.plan.rows + tile.first, tile.tokens);
#pragma unroll 1
  for (; stages; --stages, ring.advance()) {
    float4 sums[kBands][kRuns] = {};
    s.full[ring.slot].wait(ring.lap);
    multiplier.multiply(sums, ring.slot, tile.group);
    s.summed[ring.buffer()].wait(ring.buffer_lap() ^ 1);
#pragma unroll
    for (int i = 0; i < kRuns * kBands; ++i) {
      s.sums[ring.buffer()][i][warp_index()][lane_index()] = sums[i % kBands][i / kBands];
    }
    s.multiplied[ring.slot].arrive();
  }
}

// Sums one of a stage's fragments over the warps. A lane has two neighbouring rows for two tokens.
template <Direction kDirection>
__device__ void finish_fragment(int buffer, unsigned fragment, const Tile& tile, Elem* out) {
  using L = Layout<kDirection>;
  Shared<kDirection>& s = Shared<kDirection>::get();
  const int half = lane_index() / 4 % 2, token = fragment / kBands * kRun + lane_index() % 4 * 2;
  const auto row_of = [&](int token) { return token < tile.tokens ? s.plan.rows[tile.first + token] : -1; };
  const int rows[] = {row_of(token + (kDirection == kUp && half)), row_of(token + 1)};
  float4 c = s.sums[buffer][fragment][0][lane_index()];
#pragma unroll
  for (int warp = 1; warp < L::kBusyWarps; ++warp) {
    const float4 more = s.sums[buffer][fragment][warp][lane_index()];
    c.x += more.x, c.y += more.y, c.z += more.z, c.w += more.w;
  }
  c = {c.x * kLowered, c.y * kLowered, c.z * kLowered, c.w * kLowered};
  out += fragment % kBands * 8 + lane_index() / 8 * 2 + (kDirection == kDown ? half * kHalfRows : 0);
  const auto store = [&](int row, uint32_t pair) {
    if (row >= 0) *reinterpret_cast<uint32_t*>(out + row * L::kOutputs) = pair;
  };
  if (kDirection == kDown) return store(rows[0], pack(c.x, c.z)), store(rows[1], pack(c.y, c.w));
  // The lane with gate's sums finishes the first token, and that with up's the second.
  const auto activate = [&](float first, float second) {
    const float other = __shfl_xor_sync(kAllLanes, half ? first : second, 4);
    return quick_silu(half ? other : first) * (half ? second : other);
  };
  store(rows[0], pack(activate(c.x, c.y), activate(c.z, c.w)));
}

// The warps take fragments in turn, from one stage into the next. `fragment` is this warp's first.
template <Direction kDirection>
__device__ void keep_summing(const Matmul& m, int fragment) {
  using L = Layout<kDirection>;
  Shared<kDirection>& s = Shared<kDirection>::get();
  Ring<kDirection> ring;
  for (Span span; ring.next(span);) {
    const Tile tile = s.plan.tiles[span.begin / L::kStages];
    const int fragments = kBands * ceil_div(tile.tokens, kRun);
    Elem* out = m.out + span.begin % L::kStages * L::kStageOutputs;
#pragma unroll 1
    for (; span.begin < span.end; ++span.begin, ring.advance(), out += L::kStageOutputs, fragment -= fragments) {
      s.multiplied[ring.slot].wait(ring.lap);
#pragma unroll 1
      for (; fragment < fragments; fragment += kSummingWarps) {
        finish_fragment<kDirection>(ring.buffer(), fragment, tile, out);
      }
      s.summed[ring.buffer()].arrive();
    }
  }
}

template <Direction kDirection>
__global__ void __launch_bounds__(Layout<kDirection>::kThreads, 1) stream_matmul(const __grid_constant__ Matmul m) {
  using L = Layout<kDirection>;
  Shared<kDirection>& s = Shared<kDirection>::get();
  static_assert(sizeof(s) <= kSharedBytes);
  const int thread = threadIdx.x, warp = uniform_warp_index();
  if (thread < kPosts) {
    s.posted[thread].init(1);
    if (thread < L::kSlots) s.full[thread].init(1), s.multiplied[thread].init(32 * L::kBusyWarps);
    if (thread < kBuffers) s.summed[thread].init(32 * kSummingWarps);
    if (thread == 0) s.planned.init(1);
    fence_async_proxy();
  }
  __syncthreads();
  // The way down starts only after this wait, so it may read the plan and fill its ring while the way up still runs.
  if (kDirection == kUp) wait_for_inputs();
  let_next_start(m.readers);

  if (warp >= L::kWarps) {
    shrink_registers<kHelpingRegisters>();
    if (warp != L::kWarps || !m.settled) wait_for_inputs();
    if (warp == L::kWarps) return keep_fetching<kDirection>(m);
    keep_summing<kDirection>(m, L::kWarps + kSummingWarps - warp);
  } else {
    grow_registers<L::kRegisters>();
    if (warp >= L::kBusyWarps) return;
    wait_for_inputs();
    Ring<kDirection> ring;
    for (Span span; ring.next(span);) {
      multiply_tile<kDirection, kMostRuns>(m, ring, s.plan.tiles[span.begin / L::kStages], span.end - span.begin);
    }
  }
}

}  // namespace dsv2::experts

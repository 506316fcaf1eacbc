// The top k of a query's row of scores: radix selection, then a scan that writes the positions in rising order, so that
// the same inputs always give the same list. With few queries a cluster of blocks shares each row.
#pragma once

#include "queries.cuh"

namespace dsv2 {

constexpr int kSelectThreads = 512;
constexpr int kRun = 16;  // Consecutive scores that a thread takes at once.

// Calls visit(keys, position) for runs of consecutive scores in [begin, end), the same number of times in every
// thread. Scores past the end read as 0, which is below the key of every number.
template <typename Visit>
__device__ void for_each_run(const uint32_t* scores, int begin, int end, Visit visit) {
  for (int first = begin; first < end; first += kSelectThreads * kRun) {
    const int position = first + threadIdx.x * kRun;
    uint32_t keys[kRun] = {};
    if (position < end) {
#pragma unroll
      for (int i = 0; i < kRun; i += 4) {
        const uint4 vector = *reinterpret_cast<const uint4*>(scores + position + i);
        keys[i] = vector.x, keys[i + 1] = vector.y, keys[i + 2] = vector.z, keys[i + 3] = vector.w;
      }
      if (position + kRun > end) {
#pragma unroll
        for (int i = 0; i < kRun; ++i) keys[i] = position + i < end ? keys[i] : 0;
      }
    }
    visit(keys, position);
  }
}

__global__ void __launch_bounds__(kSelectThreads) select_kernel(Arguments in) {
  __shared__ int scratch[2][32];
  Team team;
  wait_for_inputs();
  const int visible = locate(in, in.first_row + blockIdx.y).visible;
  int* chosen = in.chosen + int64_t(in.first_row + blockIdx.y) * in.k;
  if (visible <= in.k) {
    for (int i = Team::rank() * kSelectThreads + threadIdx.x; i < in.k; i += Team::size() * kSelectThreads)
      chosen[i] = i < visible ? i : -1;
    return;
  }

  const uint32_t* scores = in.scores + int64_t(blockIdx.y) * in.stride;
  const int share = ceil_div(visible, Team::size() * kRun) * kRun;
  const int begin = Team::rank() * share, end = min(begin + share, visible);
  const auto for_each_key = [&](auto visit) {
    for_each_run(scores, begin, end, [&](const auto& keys, int position) {
      if (position >= end) return;
#pragma unroll
      for (uint32_t key : keys) visit(key);
    });
  };
  const Cut cut = find_cut(team, in.k, for_each_key);

  int above = 0, equal = 0;  // At earlier positions.
  if (Team::size() > 1) {
    for_each_key([&](uint32_t key) { above += key > cut.key, equal += key == cut.key; });
    const uint4 mine = make_uint4(block_scan(above, scratch[0]).total, block_scan(equal, scratch[1]).total, 0, 0);
    const Team::Messages& counts = team.exchange<1>(mine);
    const uint4 earlier = lane_index() < Team::rank() ? counts[lane_index()][0] : uint4{};
    above = __reduce_add_sync(kAllLanes, earlier.x), equal = __reduce_add_sync(kAllLanes, earlier.y);
  }

  int turn = 0;
  for_each_run(scores, begin, end, [&](const auto& keys, int position) {
    uint32_t is_above = 0, is_equal = 0, bit = 1;
#pragma unroll
    for (uint32_t key : keys) is_above |= key > cut.key ? bit : 0, is_equal |= key == cut.key ? bit : 0, bit *= 2;
    const Scan scan = block_scan(__popc(is_above) << 16 | __popc(is_equal), scratch[turn++ % 2]);
    int ties = equal + (scan.before & 0xffff), slot = above + (scan.before >> 16) + min(ties, cut.ties);
    for (uint32_t left = is_above | is_equal; left; left &= left - 1) {
      const int i = __ffs(left) - 1;
      if ((is_above >> i & 1 || ties++ < cut.ties) && slot < in.k) chosen[slot++] = position + i;
    }
    above += scan.total >> 16, equal += scan.total & 0xffff;
  });
}

}  // namespace dsv2

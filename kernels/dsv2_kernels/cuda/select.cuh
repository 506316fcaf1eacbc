// Finding the k-th largest of a row of floats without sorting it, in one block or in a cluster of blocks.
#pragma once

#include <climits>

#include "team.cuh"

namespace dsv2 {

// Unsigned keys in the same order as the floats, with -0 equal to 0.
__device__ inline uint32_t ordered_key(float x) { return x < 0 ? ~__float_as_uint(x) : __float_as_uint(x) | 1u << 31; }
__device__ inline float key_value(uint32_t key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

// The sum over this lane and the lanes before it.
__device__ inline int warp_running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    int earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

struct Scan {
  int before, total;
};

// Sums over the threads before this one and over all. `scratch` has a word for each warp; two calls with no barrier
// between them must not share it.
__device__ inline Scan block_scan(int value, int* scratch) {
  const int lane = lane_index(), warp = warp_index();
  const int running = warp_running_sum(value);
  if (lane == 31) scratch[warp] = running;
  __syncthreads();
  const int of_warp = lane < blockDim.x / 32 ? scratch[lane] : 0;
  return {running - value + __reduce_add_sync(kAllLanes, lane < warp ? of_warp : 0), __reduce_add_sync(kAllLanes, of_warp)};
}

// The largest keys are those above `key`, and `ties` of those equal to it.
struct Cut {
  uint32_t key;
  int ties;
};

// Radix selection of the team's `wanted` largest keys, from 1 to all of them, a byte at a time. `for_each_key(f)`
// calls f on each of this thread's keys. Blocks must have at least 512 threads.
template <typename ForEachKey>
__device__ Cut find_cut(Team& team, int wanted, ForEachKey for_each_key) {
  constexpr int kBins = 256;
  __shared__ uint4 histogram[kBins / 4];
  __shared__ int scratch[32];
  __shared__ struct {
    int digit, above, within;
  } boundary;

  uint32_t prefix = 0, known = 0;
#pragma unroll 1
  for (int shift = 24; shift >= 0; shift -= 8) {
    if (threadIdx.x < kBins / 4) histogram[threadIdx.x] = {};
    __syncthreads();
    for_each_key([&](uint32_t key) {
      if ((key & known) == prefix) atomicAdd(reinterpret_cast<int*>(histogram) + (key >> shift) % kBins, 1);
    });
    __syncthreads();
    const Team::Messages& histograms = team.exchange<kBins / 4>(histogram[threadIdx.x % (kBins / 4)]);

    const int digit = kBins - 1 - int(threadIdx.x);  // Downwards, so that a scan counts the keys above a digit.
    int within = 0;
#pragma unroll
    for (int rank = 0; rank < Team::kLargest; ++rank)
      if (digit >= 0 && rank < Team::size()) within += reinterpret_cast<const int*>(histograms[rank])[digit];
    const int above = block_scan(within, scratch).before;
    if (above < wanted && wanted <= above + within) boundary = {digit, above, within};
    __syncthreads();

    prefix |= uint32_t(boundary.digit) << shift;
    known = ~0u << shift;
    wanted -= boundary.above;
    if (wanted == boundary.within) return {prefix, INT_MAX};  // The whole bin is wanted: lower digits decide nothing.
  }
  return {prefix, wanted};
}

}  // namespace dsv2

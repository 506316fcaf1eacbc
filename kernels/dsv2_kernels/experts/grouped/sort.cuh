// A counting sort of the choices by expert, which also cuts each expert's rows into tiles.
//
// One block serves one expert. Every block counts all the ids for itself, which is quicker than waiting for the others.
// The order within an expert is left to chance, since no row's result depends on its place. The shared MLP comes first,
// as one more expert, chosen by every token, for each slice of it that is as wide as a routed one.
#pragma once

#include "../../cuda/sm90.cuh"

namespace dsv2::experts {

constexpr int kUnit = 16;  // Groups are padded, and tiles cut, in units of this many rows.
constexpr int kSortThreads = 1024;

struct __align__(16) Tile {
  int group;  // A routed expert, or ~slice of the shared one.
  int first_row, units;
  int alone;  // Whether no other tile reads the same weights.
};

struct Work {
  int tiles;
  int tickets[2];  // For each of the two matmuls, how many pieces of work were handed out after every block's first.
  int past_early;  // How many warps on the way up have written all their results for early tiles (wgmma.cuh).
};

static_assert(kUnit == PYTHON_UNIT && sizeof(Tile) == 4 * PYTHON_WORDS && sizeof(Work) <= 4 * PYTHON_WORDS);

struct Sorted {
  Work* work;
  Tile* tiles;
  int* token_of_row;
  int* row_of_choice;
};

struct Choices {
  const int* ids;
  int tokens, top_k, experts, slices;
};

// Calls f(choice, id) on this thread's share of the choices, with several loads in flight.
template <typename F>
__device__ void for_each_choice(const Choices& choices, F f) {
  constexpr int kBatch = 8;
  const int count = choices.tokens * choices.top_k;
  for (int first = threadIdx.x; first < count; first += kBatch * kSortThreads) {
    int ids[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      ids[i] = first + i * kSortThreads < count ? __ldcg(choices.ids + first + i * kSortThreads) : -1;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) f(first + i * kSortThreads, ids[i]);
  }
}

// A copy of the tokens in the order of columns that codes.cuh describes, which further blocks make meanwhile.
struct Interleaving {
  const uint32_t* pairs;
  uint4* out;
  int octets;

  static constexpr int kEach = 8;  // Octets for a thread.
  int blocks() const { return ceil_div(octets, kEach * kSortThreads); }

  __device__ void copy(int block) const {
    const int first = block * kEach * kSortThreads + threadIdx.x;
    uint4 values[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int octet = min(first + i * kSortThreads, octets - 1);
      const uint32_t* from = pairs + octet / 8 * 32 + octet % 8;
      values[i] = {from[0], from[8], from[16], from[24]};
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (first + i * kSortThreads < octets) out[first + i * kSortThreads] = values[i];
    }
  }
};

__global__ void __launch_bounds__(kSortThreads)
    sort_choices(Choices choices, Sorted sorted, int tile_units, Interleaving interleaving, Readers readers) {
  __shared__ int counts[kSortThreads], units_before, tiles_before, placed;
  const int thread = threadIdx.x, expert = int(blockIdx.x) - choices.slices;
  if (thread == 0) {
    const int slices = min(int(blockIdx.x), choices.slices), units = ceil_div(choices.tokens, kUnit);
    units_before = slices * units, tiles_before = slices * ceil_div(units, tile_units), placed = 0;
  }
  let_next_start(readers);
  wait_for_inputs();
  if (expert >= choices.experts) return interleaving.copy(expert - choices.experts);

  for (int base = 0; base <= expert; base += kSortThreads) {
    counts[thread] = 0;
    __syncthreads();
    for_each_choice(choices, [&](int, int id) {
      if (id >= base && id <= expert && id - base < kSortThreads) atomicAdd(&counts[id - base], 1);
    });
    __syncthreads();
    const int units = base + thread < expert ? ceil_div(counts[thread], kUnit) : 0;
    const int2 sums = {__reduce_add_sync(kAllLanes, units), __reduce_add_sync(kAllLanes, ceil_div(units, tile_units))};
    if (thread % 32 == 0 && sums.x) atomicAdd(&units_before, sums.x), atomicAdd(&tiles_before, sums.y);
  }
  __syncthreads();

  const int size = expert < 0 ? choices.tokens : counts[expert % kSortThreads];
  const int first_row = units_before * kUnit, units = ceil_div(size, kUnit), tiles = ceil_div(units, tile_units);
  if (expert < 0) {
    for (int token = thread; token < size; token += kSortThreads) sorted.token_of_row[first_row + token] = token;
  } else if (size) {
    for_each_choice(choices, [&](int choice, int id) {
      if (id != expert) return;
      const int row = first_row + atomicAdd(&placed, 1);
      sorted.token_of_row[row] = choice / choices.top_k;
      sorted.row_of_choice[choice] = row;
    });
  }
  // Padding rows compute token 0 again, and nothing reads their results.
  if (size + thread < units * kUnit) sorted.token_of_row[first_row + size + thread] = 0;
  // Tiles of even height: a short last tile would wait on its weights with the tensor cores idle.
  for (int tile = thread; tile < tiles; tile += kSortThreads) {
    const int height = units / tiles, taller = units % tiles;
    sorted.tiles[tiles_before + tile] = {expert < 0 ? ~int(blockIdx.x) : expert,
                                         first_row + (tile * height + min(tile, taller)) * kUnit,
                                         height + (tile < taller), tiles == 1};
  }
  if (thread == 0 && expert == choices.experts - 1) *sorted.work = {tiles_before + tiles, {0, 0}, 0};
}

}  // namespace dsv2::experts

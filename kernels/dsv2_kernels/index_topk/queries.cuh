// What both of the indexer's kernels are given, and how they find a query's sequence.
#pragma once

#include "../cuda/select.cuh"

namespace dsv2 {

struct Arguments {
  const uint4* q;
  const float* weights;
  const uint4* key_pages;
  const int *page_table, *query_lens, *context_lens;
  int* chosen;
  uint32_t* scores;  // As ordered keys, `stride` for each row from `first_row` on.
  int batch, table_width, page_size, k, stride, first_row, end_row;
};

struct Query {
  int sequence;
  int visible;    // The number of positions it chooses among: 0 for a row after the last sequence.
  int following;  // The rows from this one to the end of its sequence.
};

__device__ Query locate(const Arguments& in, int row) {
  for (int first = 0; first < in.batch; first += 32) {
    const int sequence = first + lane_index();
    const int length = sequence < in.batch ? in.query_lens[sequence] : 0;
    const int context = sequence < in.batch ? in.context_lens[sequence] : 0;
    const int end = warp_running_sum(length);
    if (const uint32_t reached = __ballot_sync(kAllLanes, row < end)) {
      const int owner = __ffs(reached) - 1;
      const int visible = __shfl_sync(kAllLanes, context + row - (end - length) + 1, owner);
      return {first + owner, min(visible, in.stride), __shfl_sync(kAllLanes, end - row, owner)};
    }
    row -= __shfl_sync(kAllLanes, end, 31);
  }
  return {0, 0, INT_MAX};
}

}  // namespace dsv2

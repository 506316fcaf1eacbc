// The custom call: sort, gate and up, down, combine. The host waits for none of the four launches.
#pragma once

#include "combine.cuh"
#include "sort.cuh"

namespace dsv2::experts {

using In = ffi::AnyBuffer;
using Out = ffi::Result<ffi::AnyBuffer>;

enum Direction { kUp, kDown };

// What the two grouped matmuls are given, besides their weights.
struct Grouped {
  const void* x;
  In active, rows;  // Each sorted row's activations, and its expert's output.
  Sorted sorted;
  int hidden, width, slices;
  int most_tiles, tile_units;
  int tokens, mean_group;  // The second is of a routed expert, in rows.
};

// `launch_matmuls` takes gate, up and down from the operands, and then the shared ones if there are slices.
// If `kInterleaved`, it gets a copy of the tokens (sort.cuh), which lies after the last row that the way down
// writes. `own` are its own attributes.
template <auto launch_matmuls, bool kInterleaved, class... Own>
ffi::Error run(Queue queue, In x, In ids, In weights, ffi::RemainingArgs operands, Out out, Out work, Out tiles,
               Out token_of_row, Out row_of_choice, Out active, Out rows, int32_t experts, int32_t slices,
               bool add_residual, int32_t tile_units, Own... own) {
  Optionals rest(operands);
  const int tokens = size(x, 0), hidden = size(x, 1);
  const Sorted sorted = {data<Work>(work), data<Tile>(tiles), data<int>(token_of_row), data<int>(row_of_choice)};
  const Choices choices = {data<int>(ids), tokens, size(ids, 1), experts, slices};
  uint4* const spare = data<uint4>(rows) + size_t(size(*active, 0)) * (hidden / 8);
  const Interleaving copy = {data<uint32_t>(x), spare, kInterleaved ? tokens * (hidden / 8) : 0};
  const Shape by_group = {dim3(slices + experts + copy.blocks()), kSortThreads};
  DSV2_TRY(queue.launch(sort_choices, by_group, choices, sorted, tile_units, copy));
  const int width = size(*active, 1), most_tiles = size(*tiles, 0);
  const int mean_group = tokens * choices.top_k / experts;
  const void* in = kInterleaved ? spare : x.untyped_data();
  const Grouped grouped = {in, *active, *rows, sorted, hidden, width, slices, most_tiles, tile_units, tokens, mean_group};
  DSV2_TRY(launch_matmuls(queue, grouped, rest, own...));
  const Combine combine = {data<float>(weights), sorted.row_of_choice, data<uint4>(rows),
                           rest.next<uint4>(add_residual), data<uint4>(out), hidden / 8, queue.readers};
  const Shape by_token = {dim3(tokens, ceil_div(combine.chunks, kCombineThreads)), kCombineThreads};
  return queue.launch(combine_rows, by_token, choices, combine);
}

}  // namespace dsv2::experts

// No record stage: XLA's graph would order these four kernels fully, where a captured stream keeps their overlap.
#define DSV2_GROUPED_HANDLER(symbol, function, own_attributes)                                     \
  DSV2_STREAM_HANDLER(symbol, function,                                                            \
                      .Arg<In>().Arg<In>().Arg<In>().RemainingArgs()                               \
                      .Ret<In>().Ret<In>().Ret<In>().Ret<In>().Ret<In>().Ret<In>().Ret<In>()       \
                      .Attr<int32_t>("experts").Attr<int32_t>("slices").Attr<bool>("add_residual") \
                      .Attr<int32_t>("tile_units") own_attributes)

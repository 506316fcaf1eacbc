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
  In x, active, rows;  // The tokens, each sorted row's activations, and its expert's output.
  Sorted sorted;
  int hidden, width, slices;
  int most_tiles, tile_units, blocks;
};

// `launch_matmuls` takes gate, up and down from the operands, and then the shared ones if there are slices.
template <ffi::Error launch_matmuls(Queue&, const Grouped&, Optionals&)>
ffi::Error run(Queue queue, In x, In ids, In weights, ffi::RemainingArgs operands, Out out, Out work, Out tiles,
               Out token_of_row, Out row_of_choice, Out active, Out rows, int32_t experts, int32_t slices,
               bool add_residual, int32_t tile_units, int32_t blocks) {
  Optionals rest(operands);
  const int tokens = size(x, 0), hidden = size(x, 1);
  const Sorted sorted = {data<Work>(work), data<Tile>(tiles), data<int>(token_of_row), data<int>(row_of_choice)};
  const Choices choices = {data<int>(ids), tokens, size(ids, 1), experts, slices};
  DSV2_TRY(queue.launch(sort_choices, {dim3(slices + experts), kSortThreads}, choices, sorted, tile_units));
  const int width = size(*active, 1), most_tiles = size(*tiles, 0);
  const Grouped grouped = {x, *active, *rows, sorted, hidden, width, slices, most_tiles, tile_units, blocks};
  DSV2_TRY(launch_matmuls(queue, grouped, rest));
  const Combine combine = {data<float>(weights), sorted.row_of_choice, data<uint4>(rows),
                           rest.next<uint4>(add_residual), data<uint4>(out), hidden / 8, queue.readers};
  const Shape by_token = {dim3(tokens, ceil_div(combine.chunks, kCombineThreads)), kCombineThreads};
  return queue.launch(combine_rows, by_token, choices, combine);
}

}  // namespace dsv2::experts

// No record stage: XLA's graph would order these four kernels fully, where a captured stream keeps their overlap.
#define DSV2_GROUPED_HANDLER(symbol, launch_matmuls)                                            \
  DSV2_STREAM_HANDLER(symbol, run<launch_matmuls>,                                              \
                      .Arg<In>().Arg<In>().Arg<In>().RemainingArgs()                            \
                      .Ret<In>().Ret<In>().Ret<In>().Ret<In>().Ret<In>().Ret<In>().Ret<In>()    \
                      .Attr<int32_t>("experts").Attr<int32_t>("slices").Attr<bool>("add_residual") \
                      .Attr<int32_t>("tile_units").Attr<int32_t>("blocks"))

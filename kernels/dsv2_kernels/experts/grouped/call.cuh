// The host's side: sort, gate and up, down, combine. Each is a call of its own, so that each starts early.
#pragma once

#include "../../cuda/weights.cuh"
#include "combine.cuh"
#include "sort.cuh"

namespace dsv2::experts {

using In = ffi::AnyBuffer;
using Out = ffi::Result<ffi::AnyBuffer>;

enum Direction { kUp, kDown };

// The sort's results, which both matmuls take and give back in place. Down may write its rows before it has waited, so
// XLA must not have lent their memory to anything since the sort.
struct Workspace {
  Sorted sorted;
  In active, rows;  // Each sorted row's activations, and its expert's output.
  int most_tiles;

  static Workspace of(ffi::RemainingRets results) {
    const auto at = [&](int index) { return **results.get<In>(index); };
    return {{data<Work>(at(0)), data<Tile>(at(1)), data<int>(at(2)), data<int>(at(3))}, at(4), at(5), size(at(1), 0)};
  }

  // What lies after the last row that the way down writes.
  uint4* spare() const { return data<uint4>(rows) + size_t(size(active, 0)) * (size(rows, 1) / 8); }
  bool interleaves() const { return size(rows, 0) > size(active, 0); }
};

// What a grouped matmul is given.
struct Grouped : Workspace {
  const void* x;                // Or its copy in the order of columns that codes.cuh describes.
  Matrix routed[3], shared[3];  // Gate, up and down.
  int hidden, width, slices, tile_units;
  int tokens, mean_group;  // The second is of a routed expert, in rows.
  int blocks;              // For a kernel with one on each SM.
};

inline ffi::Error sort(Queue queue, In x, In ids, ffi::RemainingRets results, int experts, int slices, int tile_units) {
  const Workspace w = Workspace::of(results);
  const Choices choices = {data<int>(ids), size(ids, 0), size(ids, 1), experts, slices};
  const Interleaving copy = {data<uint32_t>(x), w.spare(), w.interleaves() ? size(x, 0) * (size(x, 1) / 8) : 0};
  const Shape by_group = {dim3(slices + experts + copy.blocks()), kSortThreads};
  return queue.launch(sort_choices, by_group, choices, w.sorted, tile_units, copy, queue.readers);
}

// Both take all the weights, and then the workspace. So down's exist before up starts, and down may read them early.
template <ffi::Error launch(Queue&, const Grouped&)>
ffi::Error matmul(Queue queue, In x, ffi::RemainingArgs operands, ffi::RemainingRets results, int experts, int slices,
                  int tile_units, int top_k, int blocks) {
  Grouped g = {Workspace::of(results)};
  g.x = g.interleaves() ? g.spare() : x.untyped_data();
  Optionals weights(operands);
  for (Matrix& matrix : g.routed) matrix = Matrix::next(weights);
  for (Matrix& matrix : g.shared) matrix = Matrix::next(weights, slices);
  g.tokens = size(x, 0), g.hidden = size(x, 1), g.width = size(g.active, 1), g.slices = slices;
  g.tile_units = tile_units, g.mean_group = g.tokens * top_k / experts, g.blocks = blocks;
  return launch(queue, g);
}

inline ffi::Error combine(Queue queue, In rows, In row_of_choice, In ids, In weights, ffi::RemainingArgs operands,
                          Out out, int experts, int slices) {
  const Choices choices = {data<int>(ids), size(ids, 0), size(ids, 1), experts, slices};
  const uint4* residual = Optionals(operands).next<uint4>(!operands.empty());
  const Combine c = {data<float>(weights), data<int>(row_of_choice), data<uint4>(rows), residual,
                     data<uint4>(out),     size(rows, 1) / 8,        queue.readers};
  const Shape by_token = {dim3(choices.tokens, ceil_div(c.chunks, kCombineThreads)), kCombineThreads};
  return queue.launch(combine_rows, by_token, choices, c);
}

}  // namespace dsv2::experts

// clang-format off
#define DSV2_GROUPS .Attr<int>("experts").Attr<int>("slices")
#define DSV2_MATMUL_OPERANDS                              \
  .Arg<In>().RemainingArgs().RemainingRets() DSV2_GROUPS \
  .Attr<int>("tile_units").Attr<int>("top_k").Attr<int>("blocks")

// `launch` is a template of the direction.
#define DSV2_GROUPED_HANDLERS(name, launch)                                                                    \
  DSV2_HANDLER(name##Sort, sort, .Arg<In>().Arg<In>().RemainingRets() DSV2_GROUPS.Attr<int>("tile_units"));    \
  DSV2_HANDLER(name##Up, matmul<launch<kUp>>, DSV2_MATMUL_OPERANDS);                                           \
  DSV2_HANDLER(name##Down, matmul<launch<kDown>>, DSV2_MATMUL_OPERANDS);                                       \
  DSV2_HANDLER(name##Combine, combine,                                                                         \
               .Arg<In>().Arg<In>().Arg<In>().Arg<In>().RemainingArgs().Ret<In>() DSV2_GROUPS)
// clang-format on

// The host's side of Hopper's grouped matmul (wgmma.cuh).

#include <algorithm>

#include "../../cuda/tensor_map.cuh"
#include "wgmma.cuh"

namespace dsv2::experts {

constexpr int kSharedBytes = 227 * 1024;
static_assert(kSharedBytes == PYTHON_SHARED_MEMORY && kDepth == PYTHON_DEPTH);
static_assert(kQuantised ? Short::kUnits == PYTHON_SHORT_UNITS && Tall::kUnits == PYTHON_TALL_UNITS
                         : Tall::kUnits == PYTHON_MOST_UNITS);

template <Direction kDirection, class T>
ffi::Error launch(Queue& queue, const Grouped& g) {
  constexpr bool kIsUp = kDirection == kUp;
  Matmul m = {};
  m.sorted = g.sorted, m.tile_units = g.tile_units, m.readers = queue.readers;
  m.stages = std::min(kMaxStages, (kSharedBytes - stages_offset(g.tile_units)) / T::stage_bytes(g.tile_units));
  m.in = static_cast<const char*>(kIsUp ? g.x : g.active.untyped_data());
  m.depth = kIsUp ? g.hidden : g.width, m.outputs = kIsUp ? g.width : g.hidden;
  m.pieces = ceil_div(m.outputs, kIsUp ? kHalf : 2 * kHalf);
  m.late_tiles = ceil_div(2 * g.blocks, ceil_div(g.width, kHalf));
  // Short groups only stream their weights, and those of several tiles are bound by the tensor cores throughout.
  const bool streams = g.mean_group < 4 * kUnit;
  const bool spread = !kQuantised && !streams && g.mean_group <= Tall::kUnits * kUnit;
  m.evicting_units = streams ? g.tile_units : (g.tile_units - 1) / 2;
  m.spread_slices = spread ? g.slices : 0, m.slice_tiles = ceil_div(g.tokens, g.tile_units * kUnit);
  const Extent box = {T::kWeightRowBytes, kHalf};
  for (int half = 0; half < 2; ++half) {
    const Matrix& stack = m.routed_matrices[half] = g.routed[kIsUp ? half : 2];
    const Matrix& one = m.shared_matrices[half] = g.shared[kIsUp ? half : 2];
    DSV2_TRY(describe(m.routed[half], stack.values, {bytes_of(stack.width), m.outputs, stack.rows / m.outputs}, box));
    if (!g.slices) continue;
    DSV2_TRY(describe(m.shared[half], one.values, {bytes_of(one.width), one.rows}, box));
  }
  const In out = kIsUp ? g.active : g.rows;
  DSV2_TRY(describe(m.out, out.untyped_data(), {2 * m.outputs, size(out, 0)}, {kRowBytes, kUnit}));
  return queue.launch(grouped_matmul<kDirection, T>, {dim3(g.blocks), kMatmulThreads, kSharedBytes}, m, g.width);
}

template <Direction kDirection>
ffi::Error launch_matmul(Queue& queue, const Grouped& g) {
  return (g.tile_units > Short::kUnits ? launch<kDirection, Tall> : launch<kDirection, Short>)(queue, g);
}

DSV2_GROUPED_HANDLERS(ExpertsWgmma, launch_matmul);

}  // namespace dsv2::experts

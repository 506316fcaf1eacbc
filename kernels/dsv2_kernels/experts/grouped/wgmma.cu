// The host's side of Hopper's grouped matmul (wgmma.cuh).

#include <cudaTypedefs.h>

#include <algorithm>

#include "wgmma.cuh"

namespace dsv2::experts {

constexpr int kSharedBytes = 227 * 1024;
static_assert(kSharedBytes == PYTHON_SHARED_MEMORY && kMaxUnits == PYTHON_MOST_UNITS && kDepth == PYTHON_DEPTH);

// Describes a 16-bit matrix, or a stack of them, to TMA, in boxes of `box_rows` by 64 columns.
ffi::Error describe(CUtensorMap& map, In array, uint32_t box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  if (!encode) return ffi::Error::Internal("the driver has no cuTensorMapEncodeTiled");
  const int stacked = array.dimensions().size() == 3;
  const cuuint64_t stack = stacked ? size(array, 0) : 1;
  const cuuint64_t rows = size(array, stacked), columns = size(array, stacked + 1);
  const cuuint64_t shape[] = {columns, rows, stack}, strides[] = {2 * columns, 2 * columns * rows};
  const cuuint32_t box[] = {kDepth, box_rows, 1}, steps[] = {1, 1, 1};
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, array.untyped_data(), shape, strides, box,
                                 steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) return ffi::Error::Internal("cuTensorMapEncodeTiled: error " + std::to_string(status));
  return ffi::Error::Success();
}

ffi::Error launch_matmuls(Queue& queue, const Grouped& g, Optionals& operands) {
  const In routed[] = {operands.next_buffer(), operands.next_buffer(), operands.next_buffer()};
  const auto next_shared = [&] { return g.slices ? operands.next_buffer() : routed[0]; };  // A stand-in is not read.
  const In shared[] = {next_shared(), next_shared(), next_shared()};

  Matmul way_up = {};
  way_up.sorted = g.sorted, way_up.tile_units = g.tile_units;
  way_up.stages = std::min(kMaxStages, (kSharedBytes - stages_offset(g.tile_units)) / stage_bytes(g.tile_units));
  Matmul way_down = way_up;
  way_up.depth = g.hidden, way_up.pieces = ceil_div(g.width, kHalf), way_up.in = data<char>(g.x);
  way_down.depth = g.width, way_down.pieces = ceil_div(g.hidden, 2 * kHalf), way_down.in = data<char>(g.active);
  for (int half = 0; half < 2; ++half) {
    DSV2_TRY(describe(way_up.routed[half], routed[half], kHalf));
    DSV2_TRY(describe(way_up.shared[half], shared[half], kHalf));
    DSV2_TRY(describe(way_down.routed[half], routed[2], kHalf));
    DSV2_TRY(describe(way_down.shared[half], shared[2], kHalf));
  }
  DSV2_TRY(describe(way_up.out, g.active, kUnit));
  DSV2_TRY(describe(way_down.out, g.rows, kUnit));

  const Shape persistent = {dim3(g.blocks), kMatmulThreads, kSharedBytes};
  DSV2_TRY(queue.launch(grouped_matmul<kUp>, persistent, way_up, g.width));
  return queue.launch(grouped_matmul<kDown>, persistent, way_down, g.width);
}

DSV2_GROUPED_HANDLER(ExpertsWgmma, launch_matmuls);

}  // namespace dsv2::experts

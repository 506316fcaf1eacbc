// The host's side of Hopper's grouped matmul (wgmma.cuh).

#include <cudaTypedefs.h>

#include <algorithm>

#include "wgmma.cuh"

namespace dsv2::experts {

constexpr int kSharedBytes = 227 * 1024;
static_assert(kSharedBytes == PYTHON_SHARED_MEMORY && kDepth == PYTHON_DEPTH);
static_assert(kQuantised ? Short::kUnits == PYTHON_SHORT_UNITS && Tall::kUnits == PYTHON_TALL_UNITS
                         : Tall::kUnits == PYTHON_MOST_UNITS);

struct Extent {
  int bytes, rows, stack = 1;  // `bytes` are a row's.
};

// Describes a matrix, or a stack of them, to TMA. Columns are counted in bytes, and a box is swizzled over its width.
ffi::Error describe(CUtensorMap& map, const void* values, Extent array, Extent box) {
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  if (!encode) return ffi::Error::Internal("the driver has no cuTensorMapEncodeTiled");
  const cuuint64_t bytes = array.bytes, rows = array.rows, stack = array.stack;
  const cuuint64_t shape[] = {bytes, rows, stack}, strides[] = {bytes, bytes * rows};
  const cuuint32_t box_shape[] = {cuuint32_t(box.bytes), cuuint32_t(box.rows), 1}, steps[] = {1, 1, 1};
  const auto swizzle = box.bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : box.bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                         : CU_TENSOR_MAP_SWIZZLE_32B;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<void*>(values), shape, strides,
                                 box_shape, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) return ffi::Error::Internal("cuTensorMapEncodeTiled: error " + std::to_string(status));
  return ffi::Error::Success();
}

// `routed` and `shared` are gate, up and down.
template <Direction kDirection, class T>
ffi::Error launch(Queue& queue, const Grouped& g, const Matrix* routed, const Matrix* shared, int blocks) {
  constexpr bool kIsUp = kDirection == kUp;
  Matmul m = {};
  m.sorted = g.sorted, m.tile_units = g.tile_units;
  m.stages = std::min(kMaxStages, (kSharedBytes - stages_offset(g.tile_units)) / T::stage_bytes(g.tile_units));
  m.in = data<char>(kIsUp ? g.x : g.active);
  m.depth = kIsUp ? g.hidden : g.width, m.outputs = kIsUp ? g.width : g.hidden;
  m.pieces = ceil_div(m.outputs, kIsUp ? kHalf : 2 * kHalf);
  const Extent box = {T::kWeightRowBytes, kHalf};
  for (int half = 0; half < 2; ++half) {
    const Matrix& stack = m.routed_matrices[half] = routed[kIsUp ? half : 2];
    const Matrix& one = m.shared_matrices[half] = shared[kIsUp ? half : 2];
    DSV2_TRY(describe(m.routed[half], stack.values, {bytes_of(stack.width), m.outputs, stack.rows / m.outputs}, box));
    if (!g.slices) continue;
    DSV2_TRY(describe(m.shared[half], one.values, {bytes_of(one.width), one.rows}, box));
  }
  const In out = kIsUp ? g.active : g.rows;
  DSV2_TRY(describe(m.out, out.untyped_data(), {2 * m.outputs, size(out, 0)}, {kRowBytes, kUnit}));
  return queue.launch(grouped_matmul<kDirection, T>, {dim3(blocks), kMatmulThreads, kSharedBytes}, m, g.width);
}

ffi::Error launch_matmuls(Queue& queue, const Grouped& g, Optionals& operands, int blocks) {
  Matrix w[6];
  for (int i = 0; i < 6; ++i) w[i] = Matrix::next(operands, i < 3 || g.slices);
  const bool tall = g.tile_units > Short::kUnits;
  DSV2_TRY((tall ? launch<kUp, Tall> : launch<kUp, Short>)(queue, g, w, w + 3, blocks));
  return (tall ? launch<kDown, Tall> : launch<kDown, Short>)(queue, g, w, w + 3, blocks);
}

constexpr auto run_wgmma = run<launch_matmuls, kQuantised, int32_t>;
DSV2_GROUPED_HANDLER(ExpertsWgmma, run_wgmma, .Attr<int32_t>("blocks"));

}  // namespace dsv2::experts

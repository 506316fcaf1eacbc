// project for a few tokens. A block takes 16 output rows, or 8 of gate and the same 8 of up, and its warps split the
// columns (skinny.cuh). The norm needs no pass of its own: its weight multiplies x as it is loaded, the squares are
// summed alongside, and the scale that they give is applied to the result.
#include "../cuda/skinny.cuh"
#include "call.cuh"

namespace dsv2 {

static_assert(kTileRows == PYTHON_TILE_ROWS);

__device__ inline WeightTile weights_of(const Projection& p, const Share& share) {
  const int left = share.matrix.rows - share.first_row;
  if (p.gated) return WeightTile::pair(share.matrix, p.weights[1], share.first_row, left);
  return WeightTile::run(share.matrix, share.first_row, left);
}

// In float16, x times the norm's weight may leave the type's range. So each token's part of a chunk is scaled to a size
// near 1, and the product is scaled back. Returns the sum of this lane's squares.
template <class Chunk>
__device__ float multiply_within_range(const Chunk& chunk, float4& sum, typename Chunk::Vectors& x,
                                       const typename Chunk::Vectors& norm, const typename Chunk::Scales& scales) {
  float square = 0;
#pragma unroll
  for (const uint4& vector : x) square += squares(vector);
  const float exact = fminf(fmaxf(rsqrtf(warp_sum<4>(square) / Chunk::kColumns), 0x1p-14f), 0x1p15f);
  const uint32_t power = __float_as_uint(exact) & 0x7f800000;  // A power of two scales without rounding.
  const uint32_t scale = pack(__uint_as_float(power), __uint_as_float(power));
  const float size = __uint_as_float(0x7f000000 - power);
#pragma unroll
  for (int i = 0; i < Chunk::kColumns / 32; ++i) x[i] = times(times(x[i], {scale, scale, scale, scale}), norm[i]);
  const float even = __shfl_sync(kAllLanes, size, 4 * lane_token());
  const float odd = __shfl_sync(kAllLanes, size, 4 * lane_token() + 4);
  float4 part = {};
  wait_for_warps_copies();
  chunk.multiply(part, x, scales);
  sum = {sum.x + even * part.x, sum.y + odd * part.y, sum.z + even * part.z, sum.w + odd * part.w};
  return square;
}

template <bool kNorm, int kWarps, int kSteps>
__global__ void __launch_bounds__(kWarps * 32, 128 / (kWarps * kSteps * kOctets))
    project(const __grid_constant__ Projection p) {
  __shared__ Sums<kWarps> sums;
  __shared__ float square_sums[kWarps][kTileTokens];

  const Share tile = p.tile(blockIdx.x, kTileRows);
  const WeightTile weights = weights_of(p, tile);
  auto& chunk = Chunk<kSteps>::of_warp();
  const Elem* x_row = p.x + lane_row() * p.width;
  const int row = result_row(), token = result_token(), at = token * tile.matrix.rows + tile.first_row + row;
  const bool has_result = token < p.tokens && tile.first_row + row < tile.matrix.rows && !(p.gated && row >= 8);
  wait_for_inputs();
  let_next_start(p.readers);

  const Elem residual = has_result && p.residual ? p.residual[at] : Elem{};
  float4 sum = {};
  float square = 0;
#pragma unroll 1
  for (int first = warp_index() * kSteps * kStep; first < p.width; first += kWarps * kSteps * kStep) {
    const auto scales = chunk.fetch(weights, first);
    typename Chunk<kSteps>::Vectors x, norm;
    chunk.load_beside(x, x_row, lane_row() < p.tokens, first, p.width);
    if constexpr (kNorm) chunk.load_beside(norm, p.norm, lane_row() < p.tokens, first, p.width);
    issue_loads();
    if constexpr (kNorm && kFloat16) {
      square += multiply_within_range(chunk, sum, x, norm, scales);
      continue;
    } else if constexpr (kNorm) {
#pragma unroll
      for (int i = 0; i < kSteps * kOctets; ++i) square += squares(x[i]), x[i] = times(x[i], norm[i]);
    }
    wait_for_warps_copies();
    chunk.multiply(sum, x, scales);
  }
  sums.put(sum);
  if constexpr (kNorm) {
    square = warp_sum<4>(square);
    if (lane_column() == 0) square_sums[warp_index()][lane_row()] = square;
  }
  __syncthreads();
  if (!has_result) return;

  float scale = 1;
  if constexpr (kNorm) {
    square = 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) square += square_sums[w][token];
    scale = p.scale(square);
  }
  float result = scale * sums.total(row, token);
  if (p.gated) result = silu(result) * scale * sums.total(row + 8, token);
  p.store(tile.output, at, result + to_float(residual));
}

template <bool kNorm, int kWarps, int kPlainSteps>
ffi::Error launch(Queue& queue, const Projection& p) {
  constexpr int kSteps = steps_for(kPlainSteps);
  const Shape shape = {p.tiles(kTileRows), kWarps * 32, kWarps * sizeof(Chunk<kSteps>)};
  return queue.launch(project<kNorm, kWarps, kSteps>, shape, p);
}

ffi::Error run(Queue queue, ffi::AnyBuffer x, ffi::RemainingArgs operands, ffi::RemainingRets results, bool norm,
               float eps, bool gated, bool residual, bool many_tiles) {
  const Projection p = Projection::of(queue, x, operands, results, norm, eps, gated, residual);
  // Small blocks leave room for the next kernel to start. But where an SM gets only one, that has to keep it busy.
  if (norm) return launch<true, 8, 4>(queue, p);
  if (many_tiles) return launch<false, 8, 4>(queue, p);
  if (p.width > 4096 && (kQuantised || kRoomForLongChunks)) return launch<false, 16, 8>(queue, p);
  return launch<false, 8, 8>(queue, p);
}

DSV2_PROJECT_HANDLER(Project, run, .Attr<bool>("many_tiles"));

}  // namespace dsv2

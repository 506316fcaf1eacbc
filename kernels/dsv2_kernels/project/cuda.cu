// project for a few tokens. A block takes 16 output rows, or 8 of gate and the same 8 of up, and its warps split the
// columns (skinny.cuh). The norm needs no pass of its own: its weight multiplies x as it is loaded, the squares are
// summed alongside, and the scale that they give is applied to the result.
#include "../cuda/skinny.cuh"

namespace dsv2 {

constexpr int kMostWeights = 4;

struct Projection {
  const bf16 *x, *norm, *residual;
  const bf16* weights[kMostWeights];
  void* outputs[kMostWeights];
  int rows[kMostWeights];
  int tokens, width, cores, prefetch, late, piece;
  float eps;
  bool gated, float_output;
};

// A block's rows: 8 from `top` and 8 from `bottom`, of which those inside the matrix count.
struct Tile {
  const bf16 *top, *bottom;
  void* output;
  int top_row, bottom_row, rows;

  __device__ Tile(const Projection& p, int index) {
    top = p.weights[0], output = p.outputs[0], rows = p.rows[0];
    if (p.gated) {
      bottom = p.weights[1], top_row = bottom_row = index * 8;
      return;
    }
#pragma unroll
    for (int i = 1; i < kMostWeights; ++i) {
      if (index * kTileRows < rows) break;
      index -= ceil_div(rows, kTileRows);
      top = p.weights[i], output = p.outputs[i], rows = p.rows[i];
    }
    bottom = top, top_row = index * kTileRows, bottom_row = top_row + 8;
  }

  __device__ const bf16* row(int i, int width) const {
    return (i < 8 ? top : bottom) + int64_t(min(i < 8 ? top_row + i : bottom_row + i - 8, rows - 1)) * width;
  }
};

// Only some blocks find room beside the kernels before, so the first on each core fetches for later ones too.
__device__ void prefetch_weights(const Projection& p) {
  if (blockIdx.x >= p.cores || threadIdx.x) return;
  const int row_bytes = p.width * sizeof(bf16);
  if (p.norm && blockIdx.x == 0) prefetch(p.norm, row_bytes);
#pragma unroll 1
  for (int index = blockIdx.x; index < p.prefetch; index += p.cores) {
    const Tile tile(p, index);
    const int rows = min(p.gated ? 8 : kTileRows, tile.rows - tile.top_row);
    prefetch_gently(tile.row(0, p.width), rows * row_bytes, p.piece);
    if (p.gated) prefetch_gently(tile.row(8, p.width), rows * row_bytes, p.piece);
  }
}

__device__ uint4 times(uint4 a, uint4 b) {
  auto two = [](uint32_t a, uint32_t b) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0));
    return a;
  };
  return {two(a.x, b.x), two(a.y, b.y), two(a.z, b.z), two(a.w, b.w)};
}

template <bool kNorm, int kWarps, int kSteps, int kBlocks>
__global__ void __launch_bounds__(kWarps * 32, kBlocks) project(const Projection p) {
  __shared__ Sums<kWarps> sums;
  __shared__ float square_sums[kWarps][kTileTokens];

  if (!p.late) let_next_start();
  prefetch_weights(p);
  const Tile tile(p, blockIdx.x);
  const bf16 *top = tile.row(lane_row(), p.width), *bottom = tile.row(lane_row() + 8, p.width);
  const bf16* x_row = p.x + lane_row() * p.width;
  const int row = result_row(), token = result_token(), at = token * tile.rows + tile.top_row + row;
  const bool has_result = token < p.tokens && tile.top_row + row < tile.rows && !(p.gated && row >= 8);
  wait_for_inputs();
  if (p.late) let_next_start();

  const bf16 residual = has_result && p.residual ? p.residual[at] : bf16{};
  float4 sum = {};
  float square = 0;
#pragma unroll 1
  for (int first = warp_index() * kSteps * kStep; first < p.width; first += kWarps * kSteps * kStep) {
    Chunk<kSteps> chunk;
    chunk.load(top, bottom, first, p.width);
    uint4 x[kSteps], norm[kSteps];
    chunk.load_beside(x, x_row, lane_row() < p.tokens);
    if constexpr (kNorm) chunk.load_beside(norm, p.norm, lane_row() < p.tokens);
    issue_loads();
    if constexpr (kNorm) {
#pragma unroll
      for (int s = 0; s < kSteps; ++s) square += squares(x[s]), x[s] = times(x[s], norm[s]);
    }
    chunk.multiply(sum, x);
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
    scale = rsqrtf(__fdividef(square, p.width) + p.eps);
  }
  float result = scale * sums.total(row, token);
  if (p.gated) result = silu(result) * scale * sums.total(row + 8, token);
  result += __bfloat162float(residual);
  if (p.float_output) {
    static_cast<float*>(tile.output)[at] = result;
  } else {
    static_cast<bf16*>(tile.output)[at] = __float2bfloat16(result);
  }
}

ffi::Error run(Queue queue, ffi::AnyBuffer x, ffi::RemainingArgs operands, ffi::RemainingRets results, bool norm,
               float eps, bool gated, bool residual) {
  Optionals rest(operands);
  Projection p{data<bf16>(x), rest.next<bf16>(norm), rest.next<bf16>(residual)};
  int tiles = 0;
  for (size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer output = **results.get<ffi::AnyBuffer>(i);
    p.weights[i] = rest.next<bf16>(true), p.outputs[i] = output.untyped_data(), p.rows[i] = size(output, 1);
    p.float_output = output.element_type() == ffi::F32;
    tiles += ceil_div(p.rows[i], gated ? 8 : kTileRows);
  }
  if (gated) p.weights[1] = rest.next<bf16>(true);
  p.tokens = size(x, 0), p.width = size(x, 1), p.cores = Queue::cores(), p.eps = eps, p.gated = gated;
  p.piece = (norm ? tune("NP", 64) : tune("OP", 16)) << 10;
  p.prefetch = std::min(tiles, (tune("PPRE", 16) << 20) / (kTileRows * p.width * 2)), p.late = tune("LATE", 1) & (norm ? 1 : 16);
  const int shape = norm ? tune("PN", 0) : tune("PO", 0);
  if (shape == 1) return queue.launch(norm ? project<true, 16, 4, 1> : project<false, 16, 4, 2>, {tiles, 512}, p);
  if (shape == 2) return queue.launch(norm ? project<true, 8, 2, 4> : project<false, 8, 2, 4>, {tiles, 256}, p);
  return queue.launch(norm ? project<true, 8, 4, 2> : project<false, 8, 4, 3>, {tiles, 256}, p);
}

}  // namespace dsv2

DSV2_HANDLER(Project, dsv2::run,
             .Arg<xla::ffi::AnyBuffer>()
                 .RemainingArgs()
                 .RemainingRets()
                 .Attr<bool>("norm")
                 .Attr<float>("eps")
                 .Attr<bool>("gated")
                 .Attr<bool>("residual"));

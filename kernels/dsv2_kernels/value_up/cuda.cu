// value_up for up to a few hundred tokens. A block takes 16 value rows of one head and up to 32 tokens, and its four
// warps split the latent, so that the 16 heads of the smallest model make 128 blocks with one load each to wait for.
#include "../cuda/skinny.cuh"

namespace dsv2 {

constexpr int kWarps = 4, kSteps = 4;
static_assert(kTileRows == PYTHON_TILE_ROWS);

template <int kTokenTiles>
__global__ void __launch_bounds__(kWarps * 32)
    value_up(const Elem* o, const Elem* kv_b, Elem* out, int tokens, int latent, int head_rows, int value,
             Readers readers) {
  __shared__ Sums<kWarps> block_sums[kTokenTiles];
  const int head = blockIdx.y, heads = gridDim.y;
  const int first_row = blockIdx.x * kTileRows, first_token = blockIdx.z * kTokenTiles * kTileTokens;
  const Elem* tile = kv_b + int64_t((head + 1) * head_rows - value + first_row) * latent;

  let_next_start(readers);
  if (threadIdx.x == 0 && blockIdx.z == 0) prefetch(tile, kTileRows * latent * sizeof(Elem));
  wait_for_inputs();

  auto& chunk = Chunk<kSteps>::of_warp();
  float4 sums[kTokenTiles] = {};
#pragma unroll 1
  for (int first = warp_index() * kSteps * kStep; first < latent; first += kWarps * kSteps * kStep) {
    chunk.fetch(WeightTile::run(tile, latent), first);
    uint4 x[kTokenTiles][kSteps];
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      const int token = first_token + i * kTileTokens + lane_row();
      chunk.load_beside(x[i], o + (token * heads + head) * latent, token < tokens, first, latent);
    }
    wait_for_warps_copies();
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) chunk.multiply(sums[i], x[i]);
  }
#pragma unroll
  for (int i = 0; i < kTokenTiles; ++i) block_sums[i].put(sums[i]);
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kTokenTiles; ++i) {
    const int token = first_token + i * kTileTokens + result_token();
    const float sum = block_sums[i].total(result_row(), result_token());
    if (token < tokens) out[(token * heads + head) * value + first_row + result_row()] = to_elem(sum);
  }
}

using ffi::AnyBuffer;

ffi::Error run(Queue queue, AnyBuffer o, AnyBuffer kv_b, ffi::Result<AnyBuffer> out) {
  const int tokens = size(o, 0), heads = size(o, 1), value = size(*out, 2);
  const int tiles = tokens <= kTileTokens ? 1 : 4;
  const dim3 grid(value / kTileRows, heads, ceil_div(tokens, tiles * kTileTokens));
  return queue.launch(tiles == 1 ? value_up<1> : value_up<4>, {grid, kWarps * 32, kWarps * sizeof(Chunk<kSteps>)},
                      data<Elem>(o), data<Elem>(kv_b), data<Elem>(out), tokens, size(o, 2), size(kv_b, 0) / heads,
                      value, queue.readers);
}

DSV2_HANDLER(ValueUp, run, .Arg<AnyBuffer>().Arg<AnyBuffer>().Ret<AnyBuffer>());

}  // namespace dsv2

// experts for up to eight tokens, in two launches that read each chosen expert once (skinny.cuh).
//
// A choice is one entry of `ids`. The first choice to name an expert stands for all that do: it computes that expert
// for every token, times the token's weight for it, which is 0 for most. The activations of the shared MLP and of all
// choices lie side by side in one row for each token, so `down` is one long product, with no sum across blocks.
// `gate_up` has a short block for each 8 of those columns. `down` has a long one for each 16 output rows.
#include "../cuda/skinny.cuh"

namespace dsv2 {

constexpr int kMostChoices = 128;

struct Mlp {
  const bf16 *gate, *up, *down;
  int width;
};

struct Mixture {
  const bf16* x;
  const int* ids;
  const float* weights;
  Mlp routed, shared;
  const bf16* residual;
  bf16 *out, *activations;
  int tokens, top_k, experts, hidden, cores, prefetch, down_prefetch, piece, late;

  __host__ __device__ int choices() const { return tokens * top_k; }
  __host__ __device__ int columns() const { return shared.width + choices() * routed.width; }
  __device__ int64_t offset(int expert) const { return int64_t(expert) * routed.width * hidden; }
};

// One token's weight for one expert.
__device__ float share(const Mixture& p, int token, int expert) {
  float sum = 0;
#pragma unroll 2
  for (int i = token * p.top_k; i < (token + 1) * p.top_k; ++i) {
    const float weight = p.weights[i];
    sum += p.ids[i] == expert ? weight : 0;
  }
  return sum;
}

template <int kWarps, int kSteps, int kBlocks>
__global__ void __launch_bounds__(kWarps * 32, kBlocks) gate_up(const Mixture p) {
  __shared__ Sums<kWarps> sums;
  const int column = blockIdx.x * 8;

  // The shared MLP is known before the router has chosen. Only some blocks find room beside the kernels before, so
  // the first on each core fetches for later ones too.
  if (blockIdx.x < p.cores && threadIdx.x == 0) {
#pragma unroll 1
    for (int row = column; row < p.prefetch; row += p.cores * 8) {
      prefetch_gently(p.shared.gate + row * p.hidden, 8 * p.hidden * sizeof(bf16), p.piece);
      prefetch_gently(p.shared.up + row * p.hidden, 8 * p.hidden * sizeof(bf16), p.piece);
    }
  }
  wait_for_inputs();
  let_next_start();

  int expert = -1;
  int64_t offset = int64_t(column) * p.hidden;
  if (column >= p.shared.width) {
    const int choice = (column - p.shared.width) / p.routed.width, row = (column - p.shared.width) % p.routed.width;
    expert = p.ids[choice];
    bool repeated = false;
#pragma unroll 1
    for (int earlier = lane_index(); earlier < choice; earlier += 32) repeated |= p.ids[earlier] == expert;
    if (__any_sync(kAllLanes, repeated) || expert < 0 || expert >= p.experts) return;
    offset = p.offset(expert) + row * p.hidden;
  }
  offset += lane_row() * p.hidden;
  const bf16* gate = (expert < 0 ? p.shared.gate : p.routed.gate) + offset;
  const bf16* up = (expert < 0 ? p.shared.up : p.routed.up) + offset;
  const bf16* x_row = p.x + lane_row() * p.hidden;

  float4 sum = {};
#pragma unroll 1
  for (int first = warp_index() * kSteps * kStep; first < p.hidden; first += kWarps * kSteps * kStep) {
    Chunk<kSteps> chunk;
    chunk.load(gate, up, first, p.hidden);
    chunk.multiply(sum, x_row, lane_row() < p.tokens);
  }
  const int row = result_row(), token = result_token();
  const bool has_result = row < 8 && token < p.tokens;
  const float weight = has_result && expert >= 0 ? share(p, token, expert) : 1;
  sums.put(sum);
  __syncthreads();
  if (!has_result) return;
  const float activation = silu(sums.total(row, token)) * sums.total(row + 8, token);
  p.activations[token * p.columns() + column + row] = __float2bfloat16(weight == 0 ? 0 : weight * activation);
}

// A run of the activations' columns, and the block's 16 rows of the matrix that they meet.
struct Segment {
  const bf16* rows;
  int column, width, expert;
};

// Called by one warp. Returns how many segments there are: the shared MLP's, even if empty, and one for each expert.
__device__ int list_segments(const Mixture& p, int first_row, Segment* segments) {
  if (lane_index() == 0) segments[0] = {p.shared.down + first_row * p.shared.width, 0, p.shared.width, -1};
  int count = 1;
#pragma unroll 1
  for (int base = 0; base < p.choices(); base += 32) {
    const int choice = base + lane_index(), expert = choice < p.choices() ? __ldcv(p.ids + choice) : -1;
    bool leads = 0 <= expert && expert < p.experts;
    leads &= __ffs(__match_any_sync(kAllLanes, expert)) - 1 == lane_index();
#pragma unroll 1
    for (int earlier = 1; earlier < count; ++earlier) leads &= segments[earlier].expert != expert;
    const unsigned leaders = __ballot_sync(kAllLanes, leads);
    if (leads) {
      segments[count + __popc(leaders & ((1u << lane_index()) - 1))] = {
          p.routed.down + p.offset(expert) + first_row * p.routed.width, p.shared.width + choice * p.routed.width,
          p.routed.width, expert};
    }
    count += __popc(leaders);
    __syncwarp();
  }
  return count;
}

template <int kWarps, int kSteps, int kBlocks>
__global__ void __launch_bounds__(kWarps * 32, kBlocks) down(const Mixture p) {
  constexpr int kColumns = kSteps * kStep;
  __shared__ Sums<kWarps> sums;
  __shared__ Segment segments[1 + kMostChoices];
  __shared__ int segment_count;
  const int first_row = blockIdx.x * kTileRows;

  // While gate_up ends, the first segments are fetched. The ids are not certain to be written yet, but a wrong guess
  // is harmless, and they are read again.
  if (warp_index() == 0) {
    const int count = list_segments(p, first_row, segments);
    __syncwarp();
    if (lane_index() < min(count, p.down_prefetch) && segments[lane_index()].width) {
      prefetch(segments[lane_index()].rows, kTileRows * segments[lane_index()].width * sizeof(bf16));
    }
    wait_for_inputs();
    segment_count = list_segments(p, first_row, segments);
  }
  wait_for_inputs();
  if (!p.late) let_next_start();
  __syncthreads();
  const int count = segment_count;
  const int at = result_token() * p.hidden + first_row + result_row();
  const bf16 residual = p.residual && result_token() < p.tokens ? p.residual[at] : bf16{};

  // The warps take the chunks of all segments in turn.
  int index = 0, first = warp_index() * kColumns;
  Segment segment = segments[0];
  Chunk<kSteps> chunk;
  const auto load_next = [&] {
    while (first >= segment.width) {
      if (++index == count) return false;
      first -= ceil_div(segment.width, kColumns) * kColumns;
      segment = segments[index];
    }
    const bf16* top = segment.rows + lane_row() * segment.width;
    chunk.load(top, top + 8 * segment.width, first, segment.width);
    return true;
  };
  float4 sum = {};
  while (load_next()) {
    chunk.multiply(sum, p.activations + lane_row() * p.columns() + segment.column, lane_row() < p.tokens);
    if (index + p.late >= count) let_next_start();
    first += kWarps * kColumns;
  }
  let_next_start();
  sums.put(sum);
  __syncthreads();
  if (result_token() < p.tokens) {
    p.out[at] = __float2bfloat16(sums.total(result_row(), result_token()) + __bfloat162float(residual));
  }
}

using ffi::AnyBuffer;

Mixture mixture(AnyBuffer ids, int experts, int hidden, int width, int shared_width) {
  Mixture p{};
  p.ids = data<int>(ids), p.tokens = size(ids, 0), p.top_k = size(ids, 1);
  p.experts = experts, p.hidden = hidden, p.routed.width = width, p.shared.width = shared_width;
  return p;
}

ffi::Error run_gate_up(Queue queue, AnyBuffer x, AnyBuffer ids, AnyBuffer weights, AnyBuffer gate, AnyBuffer up,
                       ffi::RemainingArgs operands, ffi::Result<AnyBuffer> activations, int shared_width) {
  Optionals rest(operands);
  Mixture p = mixture(ids, size(gate, 0), size(gate, 2), size(gate, 1), shared_width);
  p.x = data<bf16>(x), p.weights = data<float>(weights), p.activations = data<bf16>(activations);
  p.routed.gate = data<bf16>(gate), p.routed.up = data<bf16>(up);
  p.shared.gate = rest.next<bf16>(shared_width), p.shared.up = rest.next<bf16>(shared_width);
  p.cores = Queue::cores();
  p.prefetch = std::min(shared_width, (tune("GPRE", 24) << 20) / (4 * p.hidden)), p.piece = tune("GP", 16) << 10;
  const unsigned blocks = p.columns() / 8;
  const int g = tune("G", 0);
  if (g == 1) return queue.launch(gate_up<8, 8, 2>, {blocks, 256}, p);
  if (g == 2) return queue.launch(gate_up<8, 2, 5>, {blocks, 256}, p);
  if (g == 3) return queue.launch(gate_up<4, 4, 6>, {blocks, 128}, p);
  return queue.launch(gate_up<8, 4, 3>, {blocks, 256}, p);
}

ffi::Error run_down(Queue queue, AnyBuffer activations, AnyBuffer ids, AnyBuffer routed, ffi::RemainingArgs operands,
                    ffi::Result<AnyBuffer> out, int shared_width, bool residual) {
  Optionals rest(operands);
  Mixture p = mixture(ids, size(routed, 0), size(routed, 1), size(routed, 2), shared_width);
  p.activations = data<bf16>(activations), p.routed.down = data<bf16>(routed), p.out = data<bf16>(out);
  p.shared.down = rest.next<bf16>(shared_width), p.residual = rest.next<bf16>(residual);
  p.down_prefetch = tune("DPRE", 1), p.late = tune("DLATE", 2);
  const unsigned tiles = p.hidden / kTileRows;
  const int d = tune("D", 0);
  if (d == 1) return queue.launch(down<22, 4, 1>, {tiles, 22 * 32}, p);
  if (d == 2) return queue.launch(down<11, 4, 2>, {tiles, 11 * 32}, p);
  if (d == 3) return queue.launch(down<16, 2, 2>, {tiles, 16 * 32}, p);
  return queue.launch(down<16, 4, 1>, {tiles, 512}, p);
}

DSV2_HANDLER(FewExpertsGateUp, run_gate_up,
             .Arg<AnyBuffer>()    // x
                 .Arg<AnyBuffer>()  // ids
                 .Arg<AnyBuffer>()  // weights
                 .Arg<AnyBuffer>()  // gate
                 .Arg<AnyBuffer>()  // up
                 .RemainingArgs()
                 .Ret<AnyBuffer>()
                 .Attr<int>("shared_width"));

DSV2_HANDLER(FewExpertsDown, run_down,
             .Arg<AnyBuffer>()    // activations
                 .Arg<AnyBuffer>()  // ids
                 .Arg<AnyBuffer>()  // down
                 .RemainingArgs()
                 .Ret<AnyBuffer>()
                 .Attr<int>("shared_width")
                 .Attr<bool>("residual"));

}  // namespace dsv2

// The grouped matmul from SM 8.0's instructions, for plain and quantised weights (weights.cuh).
//
// A block multiplies some rows of one expert's weights by one tile of its tokens, both of which pass through a ring of
// stages by cp.async. Each warp owns 32 of the rows and meets every token. So no weight is unpacked twice, and all
// warps have work however short the tile. On the way up a warp's rows are 16 of gate and the same 16 of up, and the
// activation happens in registers.
#include <algorithm>

#include "call.cuh"

namespace dsv2::experts {

// Rows of `kChunks` chunks of 16 bytes in shared memory, permuted so that reading them meets in no bank. Plain rows
// are read by ldmatrix, eight at once. Of quantised ones, two are read at once, in runs of `kRun` chunks for each lane.
template <int kChunks, int kRun>
struct Swizzled {
  static constexpr int kRowBytes = 16 * kChunks, kRowChunks = kChunks;

  __device__ static int flip(int row, int chunk) {
    if (!kQuantised) return kChunks > 4 ? row % 8 : row / 2 % 4;
    if (kRun == 1) return kChunks > 4 ? row % 2 * 4 : 0;
    return row % 2 + (kRun == 4 ? chunk / 8 % 2 * 2 : 0);
  }

  __device__ static uint32_t offset(int row, int chunk) { return row * kRowBytes + 16 * (chunk ^ flip(row, chunk)); }
};

// A stage holds `kSteps` steps of the block's weights, and the same columns of up to `kUnits` units of tokens.
template <int kTileUnits, int kBlockWarps, int kStageSteps, int kMostStages>
struct Tiling {
  static constexpr int kUnits = kTileUnits, kSteps = kStageSteps, kDepth = kSteps * kStep;
  static constexpr int kThreads = 32 * kBlockWarps, kRows = 32 * kBlockWarps;
  using Weights = Swizzled<4 * kSteps, 1>;
  using Tokens = Swizzled<kDepth / 8, kOctets>;
  static constexpr int kWeightBytes = kRows * Weights::kRowBytes;
  static constexpr int kStageBytes = kWeightBytes + kUnits * kUnit * Tokens::kRowBytes;
  static constexpr int kStages = std::min(DSV2_SHARED_MEMORY / kStageBytes, kMostStages);
  static_assert(2 * kStageBytes <= PYTHON_SHARED_MEMORY);
};

// Short tiles only stream weights, which is much slower in runs of less than 128 bytes a row. Tall ones fill the
// registers with sums. Small blocks cover each other's barriers, where an SM has room for two.
using Short = Tiling<2, 4, 2, kQuantised ? 3 : 4>;
using Tall = std::conditional_t<kQuantised, Tiling<8, 8, 1, 3>, Tiling<8, 4, 2, 3>>;
static_assert(Short::kUnits == PYTHON_FEWEST_UNITS && Tall::kUnits == PYTHON_MOST_UNITS);

struct Matmul {
  Matrix routed[2], shared[2];  // Gate and up, or down twice.
  const Elem* in;
  Elem* out;
  Sorted sorted;
  int inputs, outputs;  // The widths of `in` and `out`.
  int pieces;           // The blocks of one tile.
  Readers readers;
};

// A block's work. A slice of the shared MLP is some rows of its gate and up, and some columns of its down.
template <Direction kDirection, class T>
struct Piece {
  static constexpr int kOutputs = kDirection == kUp ? T::kRows / 2 : T::kRows;

  const Matrix* matrices;
  int first_row, first_column = 0;  // Of the group, in those.
  int outputs, depth;               // The group's, which the last slice may cut short.
  int first_output;

  __device__ Piece(const Matmul& m, int group)
      : matrices(group < 0 ? m.shared : m.routed), first_row(max(group, 0) * m.outputs), outputs(m.outputs),
        depth(m.inputs), first_output(blockIdx.x % m.pieces * kOutputs) {
    if (group >= 0) return;
    if (kDirection == kUp) first_row = ~group * outputs, outputs = min(outputs, matrices->rows - first_row);
    if (kDirection == kDown) first_column = ~group * depth, depth = min(depth, matrices->width - first_column);
  }

  // The output that a row of the stage makes. Lane 4g + q multiplies a warp's rows g, g + 8, g + 16 and g + 24, so
  // those are neighbouring outputs, which it can store together.
  __device__ int output(int row) const {
    if (kDirection == kUp) return first_output + row / 32 * 16 + row % 8 * 2 + row / 8 % 2;
    return first_output + row / 32 * 32 + row % 8 * 4 + row / 8 % 4;
  }

  __device__ const Matrix& matrix(int row) const { return matrices[kDirection == kUp ? row / 16 % 2 : 0]; }
  // Rows past the last output repeat it, and are not stored.
  __device__ int matrix_row(int row) const { return first_row + min(output(row), outputs - 1); }
};

// One thread's part in copying `kRows` rows into a stage, which is the same chunk of every so many.
template <class Layout, int kRows, int kThreads, bool kOnce>
struct Copier {
  static constexpr int kAtOnce = kThreads / Layout::kRowChunks, kPasses = ceil_div(kRows, kAtOnce);

  const char* sources[kPasses];

  __device__ static int chunk() { return threadIdx.x % Layout::kRowChunks; }
  __device__ static int row(int pass) { return threadIdx.x / Layout::kRowChunks + pass * kAtOnce; }

  template <class Source>
  __device__ explicit Copier(Source source) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      sources[pass] = static_cast<const char*>(source(min(row(pass), kRows - 1))) + 16 * chunk();
    }
  }

  // The rows' part for the `index`-th stage. What lies past their `bytes` becomes zero.
  __device__ void start(uint32_t to, int index, int bytes) const {
    const int first = index * Layout::kRowBytes;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if ((pass + 1) * kAtOnce > kRows && row(pass) >= kRows) break;
      const uint32_t place = to + Layout::offset(row(0), chunk()) + pass * kAtOnce * Layout::kRowBytes;
      copy_async_or_zero<kOnce, true>(place, sources[pass] + first, first + 16 * chunk() >= bytes);
    }
  }
};

// A warp's part of one step, an octet at a time. A lane that unpacks takes a whole piece of its rows, and the same
// columns of its tokens: as in skinny.cuh, a dot product does not mind their order.
template <class T>
struct Fragments {
  uint32_t stage, pieces[4][4];
  int step;

  __device__ Fragments(uint32_t stage, int step) : stage(stage), step(step) {
    const uint32_t first = T::Weights::offset(32 * warp_index() + lane_index() / 4, 4 * step + lane_index() % 4);
#pragma unroll
    for (int i = 0; kQuantised && i < 4; ++i) load_shared(pieces[i], stage + first + 8 * i * T::Weights::kRowBytes);
  }

  // For the warp's rows 16 * half to 16 * half + 15, and each of two products.
  __device__ void weights(uint32_t (&a)[2][4], int half, int octet, const Scale (&scales)[4]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (kQuantised) {
        const uint32_t* piece = pieces[2 * half + i];
        const uint4 w = unpack_octet({piece[0], piece[1], piece[2], piece[3]}, octet, scales[2 * half + i]);
        a[0][i] = w.x, a[0][i + 2] = w.y, a[1][i] = w.z, a[1][i + 2] = w.w;
      } else {
        const int row = 32 * warp_index() + lane_index() % 16, chunk = 4 * step + 2 * i + lane_index() / 16;
        load_matrices(a[i], stage + T::Weights::offset(row, chunk) + 16 * half * T::Weights::kRowBytes);
      }
    }
  }

  // For the tokens 8n to 8n + 7, and both products. `octet` counts from the start of the stage.
  __device__ static void tokens(uint32_t (&b)[4], uint32_t stage, int n, int octet) {
    const int step = octet / kOctets;
    const uint32_t rows = stage + T::kWeightBytes + 8 * n * T::Tokens::kRowBytes;
    if constexpr (kQuantised) {
      const int chunk = (4 * step + lane_index() % 4) * kOctets + octet % kOctets;
      load_shared(b, rows + T::Tokens::offset(lane_index() / 4, chunk));
    } else {
      load_matrices(b, rows + T::Tokens::offset(lane_index() % 8, 4 * step + lane_index() / 8));
    }
  }
};


// A warp's sums. The tensor cores would idle after each barrier until the next fragments arrive, so a stage's last few
// products are held back, and done after it. Unpacking leaves no registers for that.
template <class T, int kUnits>
struct Products {
  static constexpr int kRuns = 2 * kUnits;  // Of eight tokens.
  static constexpr int kHeld = kRuns > 8 && !kQuantised ? 4 : 0, kFirstHeld = kRuns - kHeld;
  static constexpr int kRounds = T::kSteps * kOctets * kRuns;
  static constexpr int kAhead = kQuantised ? 1 : 3;  // Rounds by which the tokens are read early.

  float sums[2][kRuns][4] = {};
  uint32_t held_weights[2][2][4] = {}, held_tokens[kRuns][4] = {};

  __device__ void multiply(int run, const uint32_t (&a)[2][2][4], const uint32_t (&b)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) mma(sums[i % 2][run], a[i % 2][i / 2], b + i / 2 * 2);
  }

  __device__ void multiply_held() {
#pragma unroll
    for (int run = kFirstHeld; run < kRuns; ++run) multiply(run, held_weights, held_tokens[run]);
  }

  __device__ void add(uint32_t stage, const Scale (&scales)[T::kSteps][4]) {
    uint32_t a[2][2][4], b[kRounds][4];
    const auto load_tokens = [&](int round) {
      if (round < kRounds) Fragments<T>::tokens(b[round], stage, round % kRuns, round / kRuns);
    };
#pragma unroll
    for (int round = 0; round < kAhead; ++round) load_tokens(round);
#pragma unroll
    for (int step = 0; step < T::kSteps; ++step) {
      const Fragments<T> fragments(stage, step);
#pragma unroll
      for (int i = 0; i < kOctets * kRuns; ++i) {
        const int round = step * kOctets * kRuns + i, run = i % kRuns;
        if (run == 0) {
          fragments.weights(a[0], 0, i / kRuns, scales[step]);
          fragments.weights(a[1], 1, i / kRuns, scales[step]);
        }
        load_tokens(round + kAhead);
        if (round == 0) multiply_held();
        if (round < kRounds - kHeld) {
          multiply(run, a, b[round]);
        } else {
          memcpy(held_tokens[run], b[round], sizeof(b[0]));
        }
      }
    }
    memcpy(held_weights, a, sizeof(a));
  }
};

template <Direction kDirection, int kUnits>
__device__ inline void store(const Matmul& m, const float (&sums)[2][2 * kUnits][4], int first_row, int output) {
  Elem* to = m.out + int64_t{first_row + lane_index() % 4 * 2} * m.outputs + output;
#pragma unroll
  for (int n = 0; n < 2 * kUnits; ++n, to += 8 * m.outputs) {
    const float *a = sums[0][n], *b = sums[1][n];
    if (kDirection == kUp) {
      *reinterpret_cast<uint32_t*>(to) = pack(quick_silu(a[0]) * b[0], quick_silu(a[2]) * b[2]);
      *reinterpret_cast<uint32_t*>(to + m.outputs) = pack(quick_silu(a[1]) * b[1], quick_silu(a[3]) * b[3]);
    } else {
      *reinterpret_cast<uint2*>(to) = {pack(a[0], a[2]), pack(b[0], b[2])};
      *reinterpret_cast<uint2*>(to + m.outputs) = {pack(a[1], a[3]), pack(b[1], b[3])};
    }
  }
}

template <Direction kDirection, class T, int kUnits>
__device__ void multiply_tile(const Matmul& m, const Tile& tile, uint32_t stages) {
  if constexpr (kUnits > 1) {
    if (tile.units < kUnits) return multiply_tile<kDirection, T, kUnits - 1>(m, tile, stages);
  }
  const Piece<kDirection, T> piece(m, tile.group);
  // A short tile is usually its expert's only one, so its weights will not be wanted again.
  const Copier<typename T::Weights, T::kRows, T::kThreads, std::is_same_v<T, Short>> weights([&](int row) {
    return piece.matrix(row).row(piece.matrix_row(row)) + bytes_of(piece.first_column);
  });
  const Copier<typename T::Tokens, kUnits * kUnit, T::kThreads, false> tokens([&](int row) -> const void* {
    row += tile.first_row;
    return m.in + int64_t{kDirection == kUp ? __ldcg(m.sorted.token_of_row + row) : row} * m.inputs;
  });
  const int count = ceil_div(piece.depth, T::kDepth);
  const auto copy = [&](int index) {
    const uint32_t stage = stages + index % T::kStages * T::kStageBytes;
    if (index < count) {
      weights.start(stage, index, bytes_of(piece.depth));
      tokens.start(stage + T::kWeightBytes, index, 2 * piece.depth);
    }
    commit_copies();
  };
#pragma unroll 1
  for (int index = 0; index < T::kStages - 1; ++index) copy(index);

  const int own_row = 32 * warp_index() + lane_index() / 4;
  RowScales rows[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) rows[i] = piece.matrix(own_row + 8 * i).scales_of(piece.matrix_row(own_row + 8 * i));
  Scale scales[T::kSteps][4], next[T::kSteps][4];  // Read a stage ahead.
  const auto read_scales = [&](int index) {
#pragma unroll
    for (int i = 0; i < 4 * T::kSteps; ++i) {
      const int column = index * T::kDepth + i / 4 * kStep + lane_index() % 4 * kPieceColumns;
      next[i / 4][i % 4] = rows[i % 4].at(piece.first_column + min(column, piece.depth - 1));
    }
  };
  read_scales(0);

  Products<T, kUnits> products;
  wait_for_groups<T::kStages - 2>();
  __syncthreads();
#pragma unroll 1
  for (int index = 0; index < count; ++index) {
    copy(index + T::kStages - 1);
#pragma unroll
    for (int i = 0; i < 4 * T::kSteps; ++i) scales[i / 4][i % 4] = next[i / 4][i % 4];
    read_scales(index + 1);
    products.add(stages + index % T::kStages * T::kStageBytes, scales);
    wait_for_groups<T::kStages - 2>();
    __syncthreads();
  }
  products.multiply_held();
  if (piece.output(own_row) < piece.outputs) {
    store<kDirection, kUnits>(m, products.sums, tile.first_row, piece.output(own_row));
  }
}

// The grid has blocks for the worst routing, and those past the last tile leave at once.
template <Direction kDirection, class T>
__global__ void __launch_bounds__(T::kThreads, 256 / T::kThreads) grouped_matmul(const __grid_constant__ Matmul m) {
  extern __shared__ __align__(128) char shared[];
  wait_for_inputs();
  let_next_start(m.readers);
  const int index = blockIdx.x / m.pieces, tiles = __ldcg(&m.sorted.work->tiles);
  const int4 fields = __ldcg(reinterpret_cast<const int4*>(m.sorted.tiles + index));
  if (index < tiles) multiply_tile<kDirection, T, T::kUnits>(m, {fields.x, fields.y, fields.z}, shared_address(shared));
}

template <Direction kDirection, class T>
ffi::Error launch(Queue& queue, Matmul m, int most_tiles) {
  m.pieces = ceil_div(m.outputs, Piece<kDirection, T>::kOutputs);
  const Shape shape = {dim3(most_tiles * m.pieces), T::kThreads, T::kStages * T::kStageBytes};
  return queue.launch(grouped_matmul<kDirection, T>, shape, m);
}

template <Direction kDirection>
ffi::Error launch_matmul(Queue& queue, const Grouped& g) {
  const Matrix *w = g.routed, *s = g.shared;
  const Elem* x = static_cast<const Elem*>(g.x);
  const Matmul up = {{w[0], w[1]}, {s[0], s[1]}, x, data<Elem>(g.active), g.sorted, g.hidden, g.width};
  const Matmul down = {{w[2], w[2]}, {s[2], s[2]}, up.out, data<Elem>(g.rows), g.sorted, g.width, g.hidden};
  Matmul m = kDirection == kUp ? up : down;
  m.readers = queue.readers;
  return (g.tile_units == Tall::kUnits ? launch<kDirection, Tall> : launch<kDirection, Short>)(queue, m, g.most_tiles);
}

DSV2_GROUPED_HANDLERS(ExpertsMma, launch_matmul);

}  // namespace dsv2::experts

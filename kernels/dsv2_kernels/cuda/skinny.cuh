// The product of 16 weight rows with a few tokens, which the decode kernels share.
//
// Such a product waits for memory. A block's warps take chunks of columns in turn, and each copies its own into shared
// memory with cp.async, whole cache lines at a time, so that nothing but the final sums needs a barrier. Lane 4g + q
// then reads piece q of every four (weights.cuh) from the g-th "top" row and the g-th "bottom" row, and those columns
// of token g. That is not the order of mma's fragments, which a dot product does not mind. Eight tokens cost what one
// does, and the warps' sums are added in a fixed order. Widths are multiples of 32.
//
// The weights go through shared memory because kernels overlap: beside attention's shared memory, what is left of the
// L1 cache seems to hold too few loads in flight for loading straight into registers.
#pragma once

#include "sm90.cuh"
#include "weights.cuh"

namespace dsv2 {

constexpr int kTileRows = 16;
constexpr int kTileTokens = 8;
static_assert(kTileTokens == PYTHON_FEW);

__device__ inline int lane_row() { return lane_index() / 4; }
__device__ inline int lane_column() { return lane_index() % 4 * kPieceColumns; }
__device__ inline int lane_token() { return lane_index() % 4 * 2; }

// Keeps the compiler from saving registers by using one load before it issues the next, which multiplies the latency.
__device__ inline void issue_loads() { __syncwarp(); }

__device__ inline void wait_for_warps_copies() {
  wait_for_copies();
  __syncwarp();
}

// Starts to bring the scales of some rows into L2, if each has its own. Both numbers are multiples of 16.
__device__ inline void prefetch_scales(const Matrix& m, int row, int count) {
  if (!kQuantised || m.block_rows > 1) return;
  prefetch(m.scales.factors + int64_t{row} * m.groups, count * m.groups * sizeof(DSV2_SCALE));
  if (kZeros) prefetch(m.scales.zeros + int64_t{row} * m.groups, count * m.groups);
}

__device__ inline void prefetch_rows(const Matrix& m, int row, int count) {
  prefetch_scales(m, row, count);
  prefetch(m.row(row), count * bytes_of(m.width));
}

// Sixteen rows of `width` columns, in two runs of eight. Only the first `top_rows` and `bottom_rows` exist.
struct WeightTile {
  const char *top, *bottom;
  int width, top_rows, bottom_rows;
  RowScales top_scales, bottom_scales;  // Of this lane's rows.

  // Up to eight rows of each of two matrices.
  __device__ static WeightTile pair(const Matrix& top, const Matrix& bottom, int row, int count = 8) {
    const int own = row + lane_row();
    return {top.row(row), bottom.row(row), top.width, count, count, top.scales_of(own), bottom.scales_of(own)};
  }

  __device__ static WeightTile run(const Matrix& m, int row, int count = kTileRows) {
    const int own = row + lane_row();
    return {m.row(row), m.row(row + 8), m.width, count, count - 8, m.scales_of(own), m.scales_of(own + 8)};
  }

  // For a kernel that is built only for plain weights.
  __device__ static WeightTile run(const Elem* first, int width, int count = kTileRows) {
    return run({reinterpret_cast<const char*>(first), {}, count, width}, 0, count);
  }
};

// A chunk's steps, given those for plain weights. Quantised ones take 256 columns, of which a lane can hold the tokens.
constexpr int steps_for(int plain_steps) { return kQuantised ? 256 / kStep : plain_steps; }

// One warp's buffer for 16 rows by kSteps steps. In odd rows, neighbouring steps swap places, which keeps the reads
// free of bank conflicts.
template <int kSteps>
struct alignas(128) Chunk {
  static constexpr int kColumns = kSteps * kStep, kPieces = kSteps * 4;
  using Vectors = uint4[kSteps * kOctets];  // A lane's columns of one token.

  struct Scales {
    Scale top[kSteps], bottom[kSteps];
  };

  uint4 pieces[kTileRows][kPieces];

  // Where a lane's piece of a step begins, or the row's last piece.
  __device__ static unsigned own_column(int first, int step, int width) {
    return min(first + step * kStep + lane_column(), width - kPieceColumns);
  }

  // Starts the copy, and reads the scales that this lane will need. Weights outside the rows become zero.
  __device__ Scales fetch(const WeightTile& rows, int first) {
    const int piece = lane_index() % kPieces, column = first + kPieceColumns * piece;
#pragma unroll
    for (int base = 0; base < 8; base += 32 / kPieces) {
      const int row = base + lane_index() / kPieces, place = piece ^ row % 2 * 4;
      const int offset = row * bytes_of(rows.width) + bytes_of(first) + 16 * piece;
      const auto copy = [&](int to_row, const char* run, int count) {
        const bool exists = column < rows.width && row < count;
        copy_async_or_zero<true>(shared_address(&pieces[to_row][place]), run + offset, !exists);
      };
      copy(row, rows.top, rows.top_rows);
      copy(row + 8, rows.bottom, rows.bottom_rows);
    }
    Scales scales;
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      const int own = own_column(first, s, rows.width);
      scales.top[s] = rows.top_scales.at(own), scales.bottom[s] = rows.bottom_scales.at(own);
      if (own < first + s * kStep + lane_column()) scales.top[s].factor = scales.bottom[s].factor = DSV2_SCALE{};
    }
    return scales;
  }

  // The same columns of an activation row, in global or shared memory; zeros unless `wanted`.
  __device__ static void load_beside(Vectors& x, const Elem* row, bool wanted, int first, int width) {
    const int end = wanted ? width - first - lane_column() : 0;
#pragma unroll
    for (int i = 0; i < kSteps * kOctets; ++i) {
      const int column = i / kOctets * kStep;
      x[i] = load16_if(column < end, row + first + lane_column() + column + i % kOctets * 8);
    }
  }

  // After wait_for_warps_copies(). On return the buffer may be filled again.
  __device__ void multiply(float4& sum, const Vectors& x, const Scales& scales = {}) const {
    float4 other = {};  // Two chains of mma are half as long as one.
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      const int place = (4 * s + lane_index() % 4) ^ lane_row() % 2 * 4;
      const uint4 top_piece = pieces[lane_row()][place], bottom_piece = pieces[lane_row() + 8][place];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const uint4 top = unpack_octet(top_piece, octet, scales.top[s]), own = x[s * kOctets + octet];
        const uint4 bottom = unpack_octet(bottom_piece, octet, scales.bottom[s]);
        mma(sum, {top.x, bottom.x, top.y, bottom.y}, {own.x, own.y});
        mma(other, {top.z, bottom.z, top.w, bottom.w}, {own.z, own.w});
      }
    }
    sum = {sum.x + other.x, sum.y + other.y, sum.z + other.z, sum.w + other.w};
    __syncwarp();
  }

  __device__ void multiply(float4& sum, const Elem* row, bool wanted, int first, int width,
                           const Scales& scales = {}) const {
    Vectors x;
    if constexpr (kQuantised) {
      // Zeros would cost instructions. So `row` must exist even if it is not wanted, and then its sums mean nothing.
#pragma unroll
      for (int i = 0; i < kSteps * kOctets; ++i) {
        x[i] = load16(row + own_column(first, i / kOctets, width) + i % kOctets * 8);
      }
      issue_loads();
    } else {
      load_beside(x, row, wanted, first, width);
    }
    wait_for_warps_copies();
    multiply(sum, x, scales);
  }

  // The block's dynamic shared memory starts with one chunk for each warp.
  __device__ static Chunk& of_warp(int warp = warp_index()) {
    extern __shared__ __align__(128) char dynamic_memory[];
    return reinterpret_cast<Chunk*>(dynamic_memory)[warp];
  }
};

// Whether 16 warps can each have a Chunk<8>, with some to spare.
constexpr bool kRoomForLongChunks = DSV2_SHARED_MEMORY >= 18 * sizeof(Chunk<8>);

// Shared memory in which a block's warps add up their results. Rows 0 to 7 are the top ones.
template <int kWarps>
struct Sums {
  float parts[kWarps][kTileTokens][kTileRows + 4];  // Padded, so that a warp's stores meet in no bank.

  __device__ void put(float4 sum) {
    auto* mine = parts[warp_index()] + lane_token();
    mine[0][lane_row()] = sum.x, mine[1][lane_row()] = sum.y;
    mine[0][lane_row() + 8] = sum.z, mine[1][lane_row() + 8] = sum.w;
  }

  // After a __syncthreads().
  __device__ float total(int row, int token) const {
    float sum = 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) sum += parts[w][token][row];
    return sum;
  }
};

// Each of a block's first 128 threads finishes one result; later threads get a token beyond the tile.
__device__ inline int result_row() { return threadIdx.x % kTileRows; }
__device__ inline int result_token() { return threadIdx.x / kTileRows; }

}  // namespace dsv2

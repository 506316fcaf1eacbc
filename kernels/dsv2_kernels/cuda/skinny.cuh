// The product of 16 weight rows with a few tokens, which the decode kernels share.
//
// Such a product waits for memory, so weights go straight from global memory into tensor-core fragments, 16 bytes a
// lane. That shuffles the columns, which a dot product does not mind if the tokens are loaded in the same way. Lane
// 4g + q reads columns 8q to 8q + 7 of every 32, from the g-th "top" row, the g-th "bottom" row and token g. It ends
// with a float4: (top g, bottom g) x (tokens 2q, 2q + 1). A block's warps take chunks of columns in turn, and their
// sums are added in a fixed order. Widths are multiples of 32, and at least one chunk.
#pragma once

#include "common.cuh"

namespace dsv2 {

constexpr int kTileRows = 16;
constexpr int kTileTokens = 8;
constexpr int kStep = 32;  // The columns of one load.

__device__ inline int lane_row() { return lane_index() / 4; }
__device__ inline int lane_column() { return lane_index() % 4 * 8; }
__device__ inline int lane_token() { return lane_index() % 4 * 2; }

// Keeps the compiler from saving registers by using one load before it issues the next, which multiplies the latency.
__device__ inline void issue_loads() { __syncwarp(); }

// A lane's part of 16 rows by kSteps * 32 columns. A chunk that would pass the rows' end is moved back instead, and
// meets zeros in the columns that it then repeats, so that no load of weights needs a condition.
template <int kSteps>
struct Chunk {
  static constexpr int kColumns = kSteps * kStep;

  uint4 top[kSteps], bottom[kSteps];
  int column, repeated;

  __device__ void load(const bf16* top_row, const bf16* bottom_row, int first, int width) {
    repeated = max(first + kColumns - width, 0), column = first - repeated + lane_column();
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      top[s] = stream16(top_row + column + s * kStep), bottom[s] = stream16(bottom_row + column + s * kStep);
    }
  }

  // The same columns of an activation row, in global or shared memory; zeros unless `wanted`.
  __device__ void load_beside(uint4 (&x)[kSteps], const bf16* row, bool wanted) const {
#pragma unroll
    for (int s = 0; s < kSteps; ++s) x[s] = load16_if(wanted && s * kStep >= repeated, row + column + s * kStep);
  }

  __device__ void multiply(float4& sum, const uint4 (&x)[kSteps]) const {
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      mma(sum, {top[s].x, bottom[s].x, top[s].y, bottom[s].y}, {x[s].x, x[s].y});
      mma(sum, {top[s].z, bottom[s].z, top[s].w, bottom[s].w}, {x[s].z, x[s].w});
    }
  }

  __device__ void multiply(float4& sum, const bf16* row, bool wanted) const {
    uint4 x[kSteps];
    load_beside(x, row, wanted);
    issue_loads();
    multiply(sum, x);
  }
};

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

inline int tune(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }  // TUNE

}  // namespace dsv2

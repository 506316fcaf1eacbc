// Quantised weights in Hopper's grouped matmul: how a stage holds them, and how a lane turns them into fragments.
//
// Of every 64 columns, lane 4g + q unpacks the 16 from 16q on, which lie together and have one scale. wgmma takes a
// lane's pairs to be 8 columns apart instead, so the tokens' columns are put in that order: pair 8q + i lies at
// 4i + q. The sort makes such a copy of the tokens, and the way up writes its activations so.
#pragma once

#include "../../cuda/weights.cuh"
#include "../../cuda/wgmma.cuh"
#include "call.cuh"

namespace dsv2::experts {

constexpr int kDepth = 64;  // The columns of a step.
constexpr int kHalf = 128;  // The rows of half a piece.

template <class T>
__device__ T shared_at(uint32_t address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

// The row of a half that the fragments' `place`-th row holds. On the way up, that is the way down's order of columns.
template <Direction kDirection>
__device__ int row_at(int place) {
  return kDirection == kUp ? place / 64 * 64 + place % 8 / 2 * 16 + place % 64 / 8 * 2 + place % 2 : place;
}

// A panel holds the scales of a piece's rows for several stages, because a stage's few bytes a row are slow to fetch.
// Rows of scales have no alignment that TMA could use, so the aligned chunks of 16 bytes that hold them are copied as
// they are. Those have room for one group more, in case the panel begins inside one.
struct Panel {
  static constexpr int kGroups = kZeros ? 16 : 32 / sizeof(DSV2_SCALE);  // Whole chunks, so all panels lie alike.
  static constexpr int kZerosAt = kGroups * sizeof(DSV2_SCALE) + 16, kRowBytes = kZerosAt + (kZeros ? 32 : 0);
  static constexpr int kBytes = kQuantised ? 2 * kHalf * kRowBytes : 0;

  // Four lanes copy a row's scales for the groups from `first` to `last`.
  __device__ static void copy(uint32_t to, const RowScales& row, uint32_t first, uint32_t last) {
    const uint32_t begin = row.first + first, end = row.first + last;
    const auto copy_chunk = [&](uint32_t to, auto* array) {
      constexpr int kEach = 16 / sizeof(*array);
#pragma unroll
      for (int done = 0; done <= kGroups / kEach; done += 4) {
        const uint32_t chunk = done + lane_index() % 4, index = (begin / kEach + chunk) * kEach;
        if (index <= end) copy_async(to + 16 * chunk, array + index);
      }
    };
    copy_chunk(to, row.factors);
    if constexpr (kZeros) copy_chunk(to + kZerosAt, row.zeros);
  }

  // A row of a piece's first panel, as the offsets at which the scales of the matrix's first group would lie.
  struct Row {
    uint32_t factors, zeros;

    __device__ static Row of(int place, const RowScales& row, uint32_t group) {
      const uint32_t begin = row.first + group, size = sizeof(DSV2_SCALE);
      const uint32_t start = place * kRowBytes;
      return {start + begin * size % 16 - group * size, start + kZerosAt + begin % 16 - group};
    }

    __device__ Scale at(uint32_t panel, uint32_t group) const {
      return {shared_at<DSV2_SCALE>(panel + factors + group * sizeof(DSV2_SCALE)),
              kZeros ? shared_at<uint8_t>(panel + zeros + group) : kUsualZero};
    }
  };
};

// A lane's 16 columns of one row.
struct Run {
  using Words = std::conditional_t<kCodes == Codes::kInt4, uint2, uint4>;

  alignas(Words) uint32_t words[sizeof(Words) / 4];
  Scale scale;

  // From a box whose rows have `kRowBytes`, which TMA has swizzled.
  template <int kRowBytes>
  __device__ void read(uint32_t box, int row, int step) {
    const int place = row * kRowBytes + lane_index() % 4 * sizeof(Words);
    const int swizzled = place ^ (place >> 3 & (kRowBytes - 16));
    reinterpret_cast<Words&>(words) = shared_at<Words>(box + (swizzled ^ step * bytes_of(kDepth)));
  }
};

// The fragments of a step's four products, from a lane's two rows.
__device__ inline void unpack_fragments(uint32_t (&a)[4][4], const Run (&runs)[2]) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const Unpacker unpacker(runs[row].scale);
#pragma unroll
    for (int i = 0; i < 8; ++i) a[i / 2][i % 2 * 2 + row] = unpacker.pair(runs[row].words, i);
  }
}

}  // namespace dsv2::experts

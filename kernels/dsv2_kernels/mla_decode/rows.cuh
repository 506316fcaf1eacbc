// How a warp of mma.cu multiplies by a tile of 32 cache rows, for each format of cache. Both classes have these steps:
//
//   take_queries  keeps the warp's share of 16 heads' queries in registers
//   score         multiplies them by its share of the rows' width
//   take_values   may unpack values ahead, while the warps exchange their scores
//   add_values    adds its quarter of the weighted latents to the output
#pragma once

#include "feed.cuh"

namespace dsv2::mla {

template <class Tiling>
struct PlainRows {
  static constexpr int kKeySteps = Tiling::kWidth / 64, kValueSteps = Tiling::kLatent / 64;  // Of 16 columns.
  static constexpr bool kFourInARow = false;
  static constexpr float kOutputFactor = 1;

  const int warp;
  uint32_t q[kKeySteps][4];

  // A warp's share of the keys is 16 columns of every block. ldmatrix takes an operand's quarters in these orders.
  __device__ void take_queries(const char* stage) {
    const int lane = lane_index();
    const uint32_t first = shared_address(stage) + chunk_offset<16>(lane % 16, 2 * warp + lane / 16);
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) load_matrices(q[step], first + step * 16 * 128);
  }

  __device__ void score(const char* stage, float (&s)[16]) const {
    const int lane = lane_index();
    const uint32_t first = shared_address(stage) + chunk_offset<32>(lane % 8 + lane / 16 * 8, 2 * warp + lane / 8 % 2);
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t keys[4];
        load_matrices(keys, first + (step * 32 + half * 16) * 128);
        mma(s + 8 * half, q[step], keys);
        mma(s + 8 * half + 4, q[step], keys + 2);
      }
    }
  }

  __device__ void take_values(const char*) {}

  __device__ void add_values(const char* stage, const uint32_t (&weights)[2][4], float (&o)[8 * kValueSteps]) const {
    const int lane = lane_index();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int step = 0; step < kValueSteps; ++step) {
        const int chunk = 2 * (warp * kValueSteps + step) + lane / 16;
        uint32_t values[4];
        load_matrices_transposed(values, shared_address(stage) + chunk_offset<32>(lane % 16, chunk) + half * 16 * 128);
        mma(o + 8 * step, weights[half], values);
        mma(o + 8 * step + 4, weights[half], values + 2);
      }
    }
  }
};

// Rows lie in the stage as they do in the cache. Each is an odd number of 16-byte chunks, so eight in a row meet no
// bank twice. ldmatrix moves codes two at a time, as if they were 16-bit values, so a lane gets other columns than mma
// expects: as keys four in a row, which the queries' order follows, and as values two neighbours from each of two rows,
// which makes one product for the even columns and one for the odd.
template <class Tiling>
struct Fp8Rows {
  static constexpr int kLatent = Tiling::kLatent, kRope = Tiling::kWidth - kLatent, kPitch = Tiling::kRowBytes;
  static constexpr int kValueSteps = kLatent / 64, kRopeSteps = kRope / 64;
  static constexpr int kHeldSteps = kTradesRegisters ? kValueSteps * 3 / 4 : 0;  // Of the values, unpacked ahead.
  static constexpr bool kFourInARow = true;
  static_assert(kPitch / 16 % 2 == 1);

  // In bf16, kCodeShrink is undone in two parts, so that neither an operand nor a sum leaves float32's range.
  static constexpr float kQueryFactor = kFloat16 ? 1 : 0x1p60f, kRowFactor = kCodeShrink / kQueryFactor;
  static constexpr float kOutputFactor = kQueryFactor;

  const int warp;
  uint32_t q[kValueSteps][4], q_rope[kRopeSteps][4];
  uint32_t row_factors[4];  // The scales of this lane's two rows in each eight, times kRowFactor.
  uint32_t even[kValueSteps][4], odd[kValueSteps][4];  // The values' columns.

  __device__ void take_queries(const char* stage) {
    const int lane = lane_index();
    const uint32_t factor = pack(kQueryFactor, kQueryFactor);
#pragma unroll
    for (int step = 0; step < kValueSteps; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int chunk = 2 * (warp * kValueSteps + step) + lane % 4 / 2;
        const uint2 four =
            reinterpret_cast<const uint2*>(stage + chunk_offset<16>(lane / 4 + 8 * half, chunk))[lane % 2];
        q[step][half] = fma2(four.x, factor), q[step][half + 2] = fma2(four.y, factor);
      }
    }
#pragma unroll
    for (int step = 0; step < kRopeSteps; ++step) {
      const int chunk = kLatent / 8 + 2 * (warp * kRopeSteps + step) + lane / 16;
      load_matrices(q_rope[step], shared_address(stage) + chunk_offset<16>(lane % 16, chunk));
    }
  }

  // Where this lane points ldmatrix for 16 columns of codes in all 32 rows.
  __device__ uint32_t codes_address(const char* stage, int step) const {
    return shared_address(stage) + lane_index() * kPitch + 16 * (warp * kValueSteps + step);
  }

  __device__ void score(const char* stage, float (&s)[16]) {
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < kValueSteps; ++step) {
      uint32_t codes[4];
      load_matrices(codes, codes_address(stage, step));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t keys[2] = {shrunken_codes<0, 1>(codes[i]), shrunken_codes<2, 3>(codes[i])};
        mma(s + 4 * i, q[step], keys);
      }
    }
    const char* scales = stage + lane % 4 * 2 * kPitch + fp8_scale_offset(kLatent, kRope);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float even = *reinterpret_cast<const float*>(scales + 8 * i * kPitch) * kRowFactor;
      const float odd = *reinterpret_cast<const float*>(scales + (8 * i + 1) * kPitch) * kRowFactor;
      s[4 * i] *= even, s[4 * i + 1] *= odd, s[4 * i + 2] *= even, s[4 * i + 3] *= odd;
      row_factors[i] = pack(even, odd);
    }
    const uint32_t rope = shared_address(stage) + (lane % 8 + lane / 16 * 8) * kPitch + kLatent + lane / 8 % 2 * 16;
#pragma unroll
    for (int step = 0; step < kRopeSteps; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t keys[4];
        load_matrices(keys, rope + half * 16 * kPitch + 32 * (warp * kRopeSteps + step));
        mma(s + 8 * half, q_rope[step], keys);
        mma(s + 8 * half + 4, q_rope[step], keys + 2);
      }
    }
  }

  __device__ void unpack_values(const char* stage, int step) {
    uint32_t codes[4];
    load_matrices_transposed(codes, codes_address(stage, step));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto scaled = [&](uint32_t pair) { return kFloat16 ? fma2(pair, row_factors[i]) : pair; };
      even[step][i] = scaled(shrunken_codes<0, 2>(codes[i])), odd[step][i] = scaled(shrunken_codes<1, 3>(codes[i]));
    }
  }

  __device__ void take_values(const char* stage) {
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) unpack_values(stage, step);
  }

  // A row's scale goes on its weights, of which there are fewer. In float16 those could overflow, so it goes on the
  // values.
  __device__ void add_values(const char* stage, const uint32_t (&weights)[2][4], float (&o)[8 * kValueSteps]) {
    uint32_t scaled_weights[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      scaled_weights[i / 4][i % 4] = kFloat16 ? weights[i / 4][i % 4] : fma2(weights[i / 4][i % 4], row_factors[i / 2]);
    }
#pragma unroll
    for (int step = 0; step < kValueSteps; ++step) {
      if (step >= kHeldSteps) unpack_values(stage, step);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        mma(o + 8 * step, scaled_weights[half], even[step] + 2 * half);
        mma(o + 8 * step + 4, scaled_weights[half], odd[step] + 2 * half);
      }
    }
  }
};

}  // namespace dsv2::mla

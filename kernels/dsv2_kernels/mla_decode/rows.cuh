// How a warp of mma.cu multiplies by a tile of 32 cache rows, for each format of cache. Both classes have these steps:
//
//   take_queries  keeps the warp's share of 16 heads' queries in registers
//   score         multiplies them by its share of the rows' width
//   scale_of      gives a row's scale, which its weight must include and the softmax's sum must not
//   pack_weights  rounds two weights to the values' type
//   add_values    adds its quarter of the weighted latents to the output
#pragma once

#include "softmax.cuh"

namespace dsv2::mla {

struct RowScale {
  float logarithm, inverse;
};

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

  __device__ static RowScale scale_of(const char*, int) { return {0, 1}; }
  __device__ static uint32_t pack_weights(float low, float high) { return pack(low, high); }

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
//
// Both products are in float16, which holds every code. The queries are brought into its range by a power of two. A
// row's scale is not put on its weight, which might then leave that range: its logarithm is added to the score instead.
template <class Tiling>
struct Fp8Rows {
  static constexpr int kLatent = Tiling::kLatent, kRope = Tiling::kWidth - kLatent, kPitch = Tiling::kRowBytes;
  static constexpr int kValueSteps = kLatent / 64, kRopeSteps = kRope / 64;
  static constexpr bool kFourInARow = true;
  static constexpr float kOutputFactor = kCodeShrink;
  static_assert(kPitch / 16 % 2 == 1);

  const int warp;
  uint32_t q[kValueSteps][4], q_rope[kRopeSteps][4];
  float score_factor;

  __device__ void take_queries(const char* stage) {
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < kValueSteps; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int chunk = 2 * (warp * kValueSteps + step) + lane % 4 / 2;
        const uint2 four =
            reinterpret_cast<const uint2*>(stage + chunk_offset<16>(lane / 4 + 8 * half, chunk))[lane % 2];
        q[step][half] = four.x, q[step][half + 2] = four.y;
      }
    }
    score_factor = kCodeShrink;
    if constexpr (!kFloat16) {
      float largest = 0x1p-40f;
#pragma unroll
      for (int i = 0; i < 4 * kValueSteps; ++i) {
        const float2 pair = unpack(q[i / 4][i % 4]);
        largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
      }
      const uint32_t unit = (__reduce_max_sync(kAllLanes, __float_as_uint(largest)) & 0x7f800000) - (14 << 23);
      const float factor = inverse_of_power(unit);
      score_factor *= __uint_as_float(unit);
#pragma unroll
      for (int i = 0; i < 4 * kValueSteps; ++i) {
        const float2 pair = unpack(q[i / 4][i % 4]);
        q[i / 4][i % 4] = pack_float16(pair.x * factor, pair.y * factor);
      }
    }
#pragma unroll
    for (int step = 0; step < kRopeSteps; ++step) {
      const int chunk = kLatent / 8 + 2 * (warp * kRopeSteps + step) + lane / 16;
      load_matrices(q_rope[step], shared_address(stage) + chunk_offset<16>(lane % 16, chunk));
    }
  }

  __device__ static float inverse_of_power(uint32_t bits) { return __uint_as_float(0x7f000000 - bits); }

  // Where this lane points ldmatrix for 16 columns of codes in all 32 rows.
  __device__ uint32_t codes_address(const char* stage, int step) const {
    return shared_address(stage) + lane_index() * kPitch + 16 * (warp * kValueSteps + step);
  }

  __device__ static int scale_bits(const char* stage, int row) {
    return *reinterpret_cast<const int*>(stage + row * kPitch + fp8_scale_offset(kLatent, kRope));
  }

  __device__ void score(const char* stage, float (&s)[16]) const {
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < kValueSteps; ++step) {
      uint32_t codes[4];
      load_matrices(codes, codes_address(stage, step));
#pragma unroll
      for (int i = 0; i < 4; ++i) mma_float16(s + 4 * i, q[step], widen_codes<false>(codes[i]));
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float factor = __int_as_float(scale_bits(stage, i / 2 * 8 + lane % 4 * 2 + i % 2)) * score_factor;
      float* own = s + i / 2 * 4 + i % 2;
      own[0] *= factor, own[2] *= factor;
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

  // A power of two's bits, as a number, are its biased exponent times 2^23.
  __device__ static RowScale scale_of(const char* stage, int row) {
    const int bits = scale_bits(stage, row);
    return {fmaf(float(bits), 0x1p-23f, -127), inverse_of_power(bits)};
  }

  __device__ static uint32_t pack_weights(float low, float high) { return pack_float16(low, high); }

  __device__ void add_values(const char* stage, const uint32_t (&weights)[2][4], float (&o)[8 * kValueSteps]) const {
#pragma unroll
    for (int step = 0; step < kValueSteps; ++step) {
      uint32_t codes[4];
      load_matrices_transposed(codes, codes_address(stage, step));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        // The even and the odd columns of eight rows each.
        const uint2 upper = widen_codes<true>(codes[2 * half]), lower = widen_codes<true>(codes[2 * half + 1]);
        mma_float16(o + 8 * step, weights[half], {upper.x, lower.x});
        mma_float16(o + 8 * step + 4, weights[half], {upper.y, lower.y});
      }
    }
  }
};

}  // namespace dsv2::mla

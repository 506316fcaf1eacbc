// The weight loader: how a kernel finds a matrix's values and scales, and turns them into `Elem` in registers.
//
// A library is built for one kind of weight (quantised.py), so a kernel has one body for all of them. It moves rows in
// pieces of 16 bytes, which hold one, two or four octets: runs of eight columns. A piece has a single scale.
#pragma once

#include "sm80.cuh"

#ifndef DSV2_CODES
#define DSV2_CODES kPlain
#define DSV2_SCALE float
#define DSV2_ZEROS false
#endif

namespace dsv2 {

enum class Codes { kPlain, kFp8, kInt8, kInt4 };

constexpr Codes kCodes = Codes::DSV2_CODES;
constexpr bool kQuantised = kCodes != Codes::kPlain, kZeros = DSV2_ZEROS;
constexpr int kOctets = kCodes == Codes::kPlain ? 1 : kCodes == Codes::kInt4 ? 4 : 2;
constexpr int kPieceColumns = 8 * kOctets;
constexpr int kStep = 4 * kPieceColumns;  // The columns of one piece for each of the four lanes that share a row.
static_assert(PYTHON_STEP % kPieceColumns == 0);

// The bytes of so many columns.
__host__ __device__ constexpr int bytes_of(int columns) { return unsigned(columns) / kPieceColumns * 16; }

// As they lie in memory: nothing waits for their loads until a piece is unpacked.
struct Scale {
  DSV2_SCALE factor;
  uint8_t zero;
};

struct RowScales {
  const DSV2_SCALE* factors;
  const uint8_t* zeros;
  uint32_t per_column;  // 2^32 over the columns of a group, rounded up, which divides any column below 2^16 exactly.

  __device__ Scale at(int column) const {
    if constexpr (!kQuantised) return {};
    const int group = __umulhi(column, per_column);
    return {factors[group], kZeros ? zeros[group] : uint8_t{kCodes == Codes::kInt4 ? 8 : 128}};
  }
};

// A stack of matrices is one matrix with all their rows, since blocks of scales tile each exactly.
struct Matrix {
  const char* values;
  RowScales scales;
  int rows, width, block_rows, groups;

  // From the operands that a weight flattens into.
  static Matrix next(Optionals& operands, bool present = true) {
    if (!present) return {};
    const auto last = [](ffi::AnyBuffer array) { return int(array.dimensions().back()); };
    const ffi::AnyBuffer values = operands.next_buffer();
    Matrix matrix{data<char>(values), {}, int(values.element_count() / last(values)), last(values)};
    if constexpr (kQuantised) {
      const ffi::AnyBuffer factors = operands.next_buffer();
      matrix.width *= kPieceColumns / 16, matrix.groups = last(factors);
      matrix.block_rows = matrix.rows ? matrix.rows / (factors.element_count() / matrix.groups) : 1;
      const uint32_t group = matrix.width / matrix.groups;
      matrix.scales = {data<DSV2_SCALE>(factors), operands.next<uint8_t>(kZeros), ~0u / group + 1};
    }
    return matrix;
  }

  __device__ const char* row(int index) const { return values + int64_t{index} * bytes_of(width); }

  // A row past the end gets the last one's.
  __device__ RowScales scales_of(int index) const {
    if constexpr (!kQuantised) return {};
    const int64_t first = int64_t(unsigned(min(index, rows - 1)) / block_rows) * groups;
    return {scales.factors + first, scales.zeros + first, scales.per_column};
  }
};

// The same result as below in fewer instructions, where scales are bf16 too. Read as bf16, a code is that many times
// the least subnormal, 2^-133, so one product and one sum give (code - zero) / 64 exactly.
__device__ inline uint4 unpack_int4_in_pairs(uint32_t codes, Scale scale) {
  const float factor = 64 * float(scale.factor), zero = scale.zero / -64.0f;
  const auto pair = [&](int i) {
    const uint32_t subnormals = widen_bytes(codes & 0x0f0f0f0f, codes >> 4 & 0x0f0f0f0f, i);
    return fma2(fma2(subnormals, 0x7f007f00 /* 2^127 */, pack(zero, zero)), pack(factor, factor));
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// One of a piece's octets: (code - zero) * scale in float32, rounded once.
__device__ inline uint4 unpack_octet(uint4 piece, int octet, Scale scale) {
  if constexpr (!kQuantised) return piece;
  const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
  if constexpr (kCodes == Codes::kInt4 && !kFloat16 && std::is_same_v<DSV2_SCALE, Elem>) {
    return unpack_int4_in_pairs(words[octet], scale);
  }
  const float factor = float(scale.factor);
  // A code's byte, put into the mantissa of a power of two, is added to that power.
  constexpr float kPower = kCodes == Codes::kInt4 ? 128 : 32768;
  const float offset = -(kPower + scale.zero) * factor;
  // The low byte is not used. It keeps this from being a constant, or the compiler would load `order` for every code.
  const uint32_t power = __float_as_uint(kPower) | __float_as_uint(offset) >> 24;
  const auto weight = [&](uint32_t bytes, int byte) {
    const uint32_t order = kCodes == Codes::kInt4 ? 0x7055 | byte << 8 : 0x7505 | byte << 4;
    return fmaf(__uint_as_float(__byte_perm(bytes, power, order)), factor, offset);
  };
  const auto pair = [&](int i) {
    if constexpr (kCodes == Codes::kInt4) {
      return pack(weight(words[octet] & 0x0f0f0f0f, i), weight(words[octet] >> 4 & 0x0f0f0f0f, i));
    }
    const uint32_t word = words[2 * octet + i / 2];
    if constexpr (kCodes == Codes::kInt8) return pack(weight(word, i % 2 * 2), weight(word, i % 2 * 2 + 1));
    const float2 codes = unpack_fp8(word >> i % 2 * 16);
    return pack(codes.x * factor, codes.y * factor);
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

}  // namespace dsv2

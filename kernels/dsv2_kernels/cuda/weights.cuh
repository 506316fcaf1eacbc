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
constexpr uint8_t kUsualZero = kCodes == Codes::kInt4 ? 8 : 128;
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
  uint32_t first;       // The place of the row's first scale in those arrays.

  __device__ unsigned group_of(int column) const { return __umulhi(column, per_column); }

  __device__ Scale at(int column) const {
    if constexpr (!kQuantised) return {};
    const uint32_t index = first + group_of(column);
    return {factors[index], kZeros ? zeros[index] : kUsualZero};
  }
};

// A stack of matrices is one matrix with all their rows, since blocks of scales tile each exactly.
struct Matrix {
  const char* values;
  RowScales scales;
  int rows, width, block_rows, groups, group;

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
      matrix.group = matrix.width / matrix.groups;
      matrix.scales = {data<DSV2_SCALE>(factors), operands.next<uint8_t>(kZeros), ~0u / matrix.group + 1};
    }
    return matrix;
  }

  __device__ const char* row(int index) const { return values + int64_t{index} * bytes_of(width); }

  // A row past the end gets the last one's.
  __device__ RowScales scales_of(int index) const {
    if constexpr (!kQuantised) return {};
    unsigned band = min(index, rows - 1);
    if (block_rows > 1) band /= block_rows;
    return {scales.factors, scales.zeros, scales.per_column, band * groups};
  }
};

// Unpacking is done on pairs, in 16-bit arithmetic, and takes three to four instructions for each. A code's bits are
// moved to where, read as an `Elem`, they are its value over a power of two. The scale is raised by that power, which
// overflows from 256 on for fp8, and from 128 on for integers in float16.
class Unpacker {
 public:
  __device__ explicit Unpacker(Scale scale) : zero_(fma2(twice(scale.zero), powers(kLift, kLift) | 0x80008000)) {
    if constexpr (kExactFactor) {
      factor_ = fma2(twice(reinterpret_cast<const uint16_t&>(scale.factor)), powers(kRaise, kRaise));
    } else {
      const float factor = float(scale.factor) * __int_as_float((127 + kRaise) << 23);
      factor_ = pack(factor, factor);
      rest_ = pack(factor - unpack(factor_).x, factor - unpack(factor_).x);
    }
  }

  // The `index`-th pair of (code - zero) * scale.
  __device__ uint32_t pair(const uint32_t* words, int index) const {
    const uint32_t centred = centred_pair(words[index / kOctets], index % kOctets);
    return fma2(centred, factor_, kExactFactor ? 0 : fma2(centred, rest_));
  }

 private:
  static constexpr bool kExactFactor = std::is_same_v<DSV2_SCALE, Elem>;  // Or else it is the sum of two.
  // A byte is that many times the least subnormal. Times 2^kLift, the largest power, it is byte / 2^kRaise.
  static constexpr int kLift = kFloat16 ? 15 : 127, kMantissa = kFloat16 ? 10 : 7;
  static constexpr int kRaise = kCodes == Codes::kFp8 ? kLift - 7 : kMantissa - 1;

  // The pair 2^low, 2^high.
  __device__ static constexpr uint32_t powers(int low, int high) {
    return (kLift + low + ((kLift + high) << 16)) << kMantissa;
  }

  // (code - zero) / 2^kRaise, exactly.
  __device__ uint32_t centred_pair(uint32_t word, int index) const {
    if constexpr (kCodes == Codes::kFp8) {
      const uint32_t extended = pick_bytes(word, 0, 0x9180 + 0x2222 * index);
      return kFloat16 ? extended << 7 & 0xbf80bf80 : extended << 4 & 0x87f087f0;
    } else if constexpr (kCodes == Codes::kInt8) {
      return fma2(pick_bytes(word, 0, 0x4140 + 0x0202 * index), powers(kLift, kLift), zero_);
    } else {
      const uint32_t nibbles = pick_bytes(word & 0x0f0f0f0f, word & 0xf0f0f0f0, 0x8480 + 0x1111 * index);
      return fma2(nibbles, powers(kLift, kLift - 4), zero_);
    }
  }

  uint32_t zero_, factor_, rest_ = 0;
};

// One of a piece's octets.
__device__ inline uint4 unpack_octet(uint4 piece, int octet, Scale scale) {
  if constexpr (!kQuantised) return piece;
  const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
  const Unpacker unpacker(scale);
  const auto pair = [&](int i) { return unpacker.pair(words, 4 * octet + i); };
  return {pair(0), pair(1), pair(2), pair(3)};
}

}  // namespace dsv2

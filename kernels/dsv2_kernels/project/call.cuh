// What both of project's kernels are given, and how they finish a result.
#pragma once

#include "../cuda/weights.cuh"

namespace dsv2 {

constexpr int kMostWeights = 4;
static_assert(kMostWeights == PYTHON_MOST_WEIGHTS);

// Some rows of one weight, and the output that they make.
struct Share {
  Matrix matrix;
  void* output;
  int first_row;
};

struct Projection {
  const Elem *x, *norm, *residual;
  Matrix weights[kMostWeights];
  void* outputs[kMostWeights];
  int tokens, width;
  float eps;
  bool gated, float_output;
  Readers readers;

  // `operands` are the norm, the residual and the weights.
  static Projection of(const Queue& queue, ffi::AnyBuffer x, ffi::RemainingArgs operands, ffi::RemainingRets results,
                       bool norm, float eps, bool gated, bool residual) {
    Optionals rest(operands);
    Projection p{data<Elem>(x), rest.next<Elem>(norm), rest.next<Elem>(residual)};
    for (size_t i = 0; i < results.size(); ++i) {
      const ffi::AnyBuffer output = **results.get<ffi::AnyBuffer>(i);
      p.weights[i] = Matrix::next(rest), p.outputs[i] = output.untyped_data();
      p.float_output = output.element_type() == ffi::F32;
    }
    if (gated) p.weights[1] = Matrix::next(rest);
    p.tokens = size(x, 0), p.width = size(x, 1), p.eps = eps, p.gated = gated, p.readers = queue.readers;
    return p;
  }

  // How many tiles of so many rows there are. If gated, half of a tile's rows are gate's and half are up's.
  unsigned tiles(int rows) const {
    if (gated) return ceil_div(weights[0].rows, rows / 2);
    unsigned count = 0;
    for (const Matrix& weight : weights) count += ceil_div(weight.rows, rows);
    return count;
  }

  __device__ Share tile(int index, int rows) const {
    if (gated) return {weights[0], outputs[0], index * (rows / 2)};
    Share share = {weights[0], outputs[0]};
#pragma unroll
    for (int i = 1; i < kMostWeights; ++i) {
      if (index * rows >= share.matrix.rows) {
        index -= ceil_div(share.matrix.rows, rows);
        share = {weights[i], outputs[i]};
      }
    }
    share.first_row = index * rows;
    return share;
  }

  // What the norm multiplies a token by.
  __device__ float scale(float sum_of_squares) const { return rsqrtf(__fdividef(sum_of_squares, width) + eps); }

  __device__ void store(void* output, int at, float result) const {
    if (float_output) {
      static_cast<float*>(output)[at] = result;
    } else {
      static_cast<Elem*>(output)[at] = to_elem(result);
    }
  }
};

// Exports `function`, whose last argument is the attribute that chooses its path.
#define DSV2_PROJECT_HANDLER(symbol, function, path)                                                        \
  DSV2_HANDLER(symbol, function,                                                                            \
               .Arg<ffi::AnyBuffer>().RemainingArgs().RemainingRets()                                       \
               .Attr<bool>("norm").Attr<float>("eps").Attr<bool>("gated").Attr<bool>("residual") path)

}  // namespace dsv2

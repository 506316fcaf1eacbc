// The arrays of a call, which every kernel for choose_experts is given.
#pragma once

#include "../cuda/common.cuh"

namespace dsv2 {

struct RouterArrays {
  const Elem *x, *weight, *norm;
  const float* bias;
  const uint8_t* live;
  Elem* normed;
  int* ids;
  float* weights;

  // `operands` are those that the call has of the norm, the bias and `live`.
  static RouterArrays of(ffi::AnyBuffer x, ffi::AnyBuffer weight, ffi::RemainingArgs operands, ffi::AnyBuffer normed,
                         ffi::AnyBuffer ids, ffi::AnyBuffer weights, bool norm, bool bias, bool live) {
    Optionals rest(operands);
    return {data<Elem>(x),            data<Elem>(weight), rest.next<Elem>(norm), rest.next<float>(bias),
            rest.next<uint8_t>(live), data<Elem>(normed), data<int>(ids),        data<float>(weights)};
  }
};

}  // namespace dsv2

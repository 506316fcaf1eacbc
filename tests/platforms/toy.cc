// Doubles a vector, rightly or in one of the ways in which kernels go wrong.
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <cstdlib>
#include <string>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

static ffi::Error twice(ffi::Buffer<ffi::F32> x, ffi::ResultBuffer<ffi::F32> y, std::string_view fault,
                        std::string_view only_while) {
  const size_t count = x.element_count();
  for (size_t i = 0; i < count; ++i) y->typed_data()[i] = 2 * x.typed_data()[i];
  if (!only_while.empty() && access(std::string(only_while).c_str(), F_OK) != 0) return ffi::Error::Success();

  if (fault == "error") return ffi::Error::Internal("invalid configuration argument");
  if (fault == "on_chip") return {ffi::ErrorCode::kResourceExhausted, "too much shared memory"};
  if (fault == "full") return {ffi::ErrorCode::kResourceExhausted, "out of memory"};
  if (fault == "wrong") y->typed_data()[count - 1] += 1;
  if (fault == "nan") y->typed_data()[count - 1] = NAN;
  if (fault == "abort") std::abort();
  if (fault == "exit") _exit(3);
  if (fault == "killed") raise(SIGKILL);
  if (fault == "hang") sleep(600);
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(Twice, twice,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .Ret<ffi::Buffer<ffi::F32>>()
                                  .Attr<std::string_view>("fault")
                                  .Attr<std::string_view>("only_while"));

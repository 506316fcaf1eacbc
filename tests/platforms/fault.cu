// Writes to an address that is not mapped, after which every CUDA call in the process fails.
#include <cuda_runtime.h>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

__global__ void stray(float* nowhere) { *nowhere = 1; }

static ffi::Error launch(cudaStream_t stream, ffi::AnyBuffer, ffi::Result<ffi::AnyBuffer>, ffi::Dictionary) {
  stray<<<1, 1, 0, stream>>>(reinterpret_cast<float*>(256));
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    Twice, launch,
    ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Attrs());

// The instructions that the attention kernels need and CUDA C++ does not name. Shared addresses are 32-bit.
#pragma once

#include "../cuda/common.cuh"

namespace dsv2::mla {

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A warp's index, in a form that the compiler knows to be the same in all its lanes.
__device__ inline int uniform_warp_index() { return __shfl_sync(kAllLanes, warp_index(), 0); }

// A barrier for the one group of 128 threads in a block that computes scores.
__device__ inline void sync_scorers() { asm volatile("bar.sync 1, 128;" ::: "memory"); }

// The same, and whether `condition` holds in all of them.
__device__ inline bool sync_scorers_and(bool condition) {
  int all;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; bar.red.and.pred p, 2, 128, p; selp.b32 %0, 1, 0, p; }"
               : "=r"(all)
               : "r"(int{condition})
               : "memory");
  return all;
}

struct Barrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  __device__ void arrive_if(bool condition) {
    asm volatile("{ .reg .pred p; .reg .b64 s; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared.b64 s, [%0]; }"
                 :
                 : "r"(shared_address(this)), "r"(int{condition})
                 : "memory");
  }

  __device__ void arrive_as_warp() {
    __syncwarp();
    arrive_if(lane_index() == 0);
  }

  __device__ void arrive_when_copies_land() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ bool passed(int parity) {
    int done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return done;
  }

  __device__ void wait(int parity) {
#if __CUDA_ARCH__ >= 900
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }"
                 :
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
#else
    while (!passed(parity)) __nanosleep(20);
#endif
  }
};

// Starts a copy of 16 bytes, or of zeros without touching `source`. Data read `kOnce` is the first to leave L2.
template <bool kOnce>
__device__ inline void copy_or_zero(uint32_t destination, const void* source, bool zero) {
  if constexpr (kOnce) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3; }"
        :
        : "r"(destination), "l"(source), "r"(int{zero}), "l"(policy)
        : "memory");
  } else {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
                 :
                 : "r"(destination), "l"(source), "r"(int{zero})
                 : "memory");
  }
}

__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ inline void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

__device__ inline void load_matrices(uint32_t (&r)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}

__device__ inline void load_matrices_transposed(uint32_t (&r)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}

// d[16 x 8] += a[16 x 16] b[16 x 8]
__device__ inline void mma_16x8(float* d, const uint32_t (&a)[4], const uint32_t* b) {
  float4 sum{d[0], d[1], d[2], d[3]};
  mma(sum, {a[0], a[1], a[2], a[3]}, {b[0], b[1]});
  d[0] = sum.x, d[1] = sum.y, d[2] = sum.z, d[3] = sum.w;
}

__device__ inline float reciprocal_or_zero(float x) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
  return x == 0 ? 0 : inverse;
}

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace dsv2::mla

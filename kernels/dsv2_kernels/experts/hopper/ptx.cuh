// The Hopper instructions that the grouped matmul needs. Shared memory is named by its 32-bit address.
#pragma once

#include <cuda.h>

#include "../../cuda/common.cuh"

namespace dsv2::experts {

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Barrier 0 is __syncthreads.
__device__ inline void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory");
}

__device__ inline void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Arrives once this thread's earlier `copy_16_bytes` have landed.
__device__ inline void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void await(uint32_t barrier, uint32_t parity) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
               :
               : "r"(barrier), "r"(parity)
               : "memory");
}

__device__ inline void copy_16_bytes(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// Orders ordinary accesses to shared memory before those of the tensor cores and the copy engine.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// L2 policies, as `createpolicy` encodes them.
constexpr uint64_t kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12F0000000000000;

__device__ inline void load_box(uint32_t to, const CUtensorMap* map, int3 at, uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "l"(policy)
      : "memory");
}

__device__ inline void prefetch_box(const CUtensorMap* map, int3 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(map), "r"(at.x), "r"(at.y),
               "r"(at.z));
}

__device__ inline void store_box(const CUtensorMap* map, int3 at, uint32_t from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(map), "r"(at.x),
               "r"(at.y), "r"(at.z), "r"(from)
               : "memory");
}

__device__ inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
__device__ inline void await_stores_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
__device__ inline void await_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Stores four 8x8 pieces of a warp's accumulator as bf16, each transposed. Lane l names row l % 8 of piece l / 8.
__device__ inline void store_transposed(uint32_t to, const float* values) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
               "r"(pack(values[0], values[1])), "r"(pack(values[2], values[3])), "r"(pack(values[4], values[5])),
               "r"(pack(values[6], values[7]))
               : "memory");
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
__device__ inline void await_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Keeps the compiler from moving reads of an accumulator above the wait for its products.
template <int kCount>
__device__ void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

// `multiply(d, a, b)` is d += a[64, 16] b[n, 16]^T, for the n that d's length implies. The operands
// are rows of 128 swizzled bytes, named by their address over 16. Each n is an instruction with n / 2 registers listed.
#define DSV2_EIGHT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                      "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define DSV2_MULTIPLY(n)                                                                           \
  __device__ inline void multiply(float (&d)[n / 2], uint32_t a, uint32_t b) {                     \
    asm volatile("{ .reg .b64 a, b; mov.b64 a, {%0, 0x40000040}; mov.b64 b, {%1, 0x40000040};"     \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16"                        \
                 "{" DSV2_NAMES_##n "}, a, b, 1, 1, 1, 0, 0; }"                                    \
                 : "+r"(a), "+r"(b), DSV2_VALUES_##n);                                             \
  }
#define DSV2_NAMES_16 "%2, %3, %4, %5, %6, %7, %8, %9"
#define DSV2_NAMES_32 DSV2_NAMES_16 ", %10, %11, %12, %13, %14, %15, %16, %17"
#define DSV2_NAMES_48 DSV2_NAMES_32 ", %18, %19, %20, %21, %22, %23, %24, %25"
#define DSV2_NAMES_64 DSV2_NAMES_48 ", %26, %27, %28, %29, %30, %31, %32, %33"
#define DSV2_NAMES_80 DSV2_NAMES_64 ", %34, %35, %36, %37, %38, %39, %40, %41"
#define DSV2_NAMES_96 DSV2_NAMES_80 ", %42, %43, %44, %45, %46, %47, %48, %49"
#define DSV2_NAMES_112 DSV2_NAMES_96 ", %50, %51, %52, %53, %54, %55, %56, %57"
#define DSV2_NAMES_128 DSV2_NAMES_112 ", %58, %59, %60, %61, %62, %63, %64, %65"
#define DSV2_NAMES_144 DSV2_NAMES_128 ", %66, %67, %68, %69, %70, %71, %72, %73"
#define DSV2_NAMES_160 DSV2_NAMES_144 ", %74, %75, %76, %77, %78, %79, %80, %81"
#define DSV2_NAMES_176 DSV2_NAMES_160 ", %82, %83, %84, %85, %86, %87, %88, %89"
#define DSV2_NAMES_192 DSV2_NAMES_176 ", %90, %91, %92, %93, %94, %95, %96, %97"
#define DSV2_NAMES_208 DSV2_NAMES_192 ", %98, %99, %100, %101, %102, %103, %104, %105"
#define DSV2_VALUES_16 DSV2_EIGHT(0)
#define DSV2_VALUES_32 DSV2_VALUES_16, DSV2_EIGHT(8)
#define DSV2_VALUES_48 DSV2_VALUES_32, DSV2_EIGHT(16)
#define DSV2_VALUES_64 DSV2_VALUES_48, DSV2_EIGHT(24)
#define DSV2_VALUES_80 DSV2_VALUES_64, DSV2_EIGHT(32)
#define DSV2_VALUES_96 DSV2_VALUES_80, DSV2_EIGHT(40)
#define DSV2_VALUES_112 DSV2_VALUES_96, DSV2_EIGHT(48)
#define DSV2_VALUES_128 DSV2_VALUES_112, DSV2_EIGHT(56)
#define DSV2_VALUES_144 DSV2_VALUES_128, DSV2_EIGHT(64)
#define DSV2_VALUES_160 DSV2_VALUES_144, DSV2_EIGHT(72)
#define DSV2_VALUES_176 DSV2_VALUES_160, DSV2_EIGHT(80)
#define DSV2_VALUES_192 DSV2_VALUES_176, DSV2_EIGHT(88)
#define DSV2_VALUES_208 DSV2_VALUES_192, DSV2_EIGHT(96)
DSV2_MULTIPLY(16) DSV2_MULTIPLY(32) DSV2_MULTIPLY(48) DSV2_MULTIPLY(64) DSV2_MULTIPLY(80)
DSV2_MULTIPLY(96) DSV2_MULTIPLY(112) DSV2_MULTIPLY(128) DSV2_MULTIPLY(144) DSV2_MULTIPLY(160)
DSV2_MULTIPLY(176) DSV2_MULTIPLY(192) DSV2_MULTIPLY(208)

}  // namespace dsv2::experts

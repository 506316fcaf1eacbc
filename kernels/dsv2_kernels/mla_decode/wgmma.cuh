// Hopper's warpgroup matrix instructions, for operands in blocks of [64, 64] values with the 128-byte swizzle.
#pragma once

#include <cstdint>

namespace dsv2::mla {

constexpr int kBlockBytes = 64 * 128;

// A shared-memory matrix descriptor, in halves because moving it only ever changes the low one.
struct Operand {
  uint32_t low, high;

  // Groups of eight rows are 1024 bytes apart. Only a transposed operand uses the distance between blocks.
  __device__ static Operand swizzled(uint32_t address) {
    return {address / 16 + (kBlockBytes / 16 << 16), 1024 / 16 | 1u << 30};
  }

  // [64, 16] values as matrices of 8 x 8, two to each group of eight rows.
  __device__ static Operand plain(uint32_t address) { return {address / 16 + (128 / 16 << 16), 256 / 16}; }

  __device__ Operand operator+(int bytes) const { return {low + bytes / 16, high}; }
  __device__ Operand columns(int step) const { return *this + (step / 4 * kBlockBytes + step % 4 * 32); }
  __device__ Operand rows(int step) const { return *this + step * 16 * 128; }

  __device__ uint64_t bits() const {
    uint64_t bits;
    asm volatile("mov.b64 %0, {%1, %2};" : "=l"(bits) : "r"(low), "r"(high));
    return bits;
  }
};

#define DSV2_4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define DSV2_16(d, i) DSV2_4(d, i), DSV2_4(d, i + 4), DSV2_4(d, i + 8), DSV2_4(d, i + 12)
#define DSV2_32(d, i) DSV2_16(d, i), DSV2_16(d, i + 16)
#define DSV2_FIRST_32                                                                                            \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23" \
  ", %24, %25, %26, %27, %28, %29, %30, %31"
#define DSV2_FIRST_96                                                                                              \
  DSV2_FIRST_32                                                                                                    \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53" \
  ", %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75" \
  ", %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define DSV2_FIRST_128                                                                                             \
  DSV2_FIRST_96                                                                                                    \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114" \
  ", %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define DSV2_WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 "

// d[64 x 64] (+)= a[64 x 16] b[64 x 16]^T, with a in registers.
__device__ inline void wgmma_64(float (&d)[32], const uint32_t (&a)[4], Operand b, bool accumulate) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %37, 0; " DSV2_WGMMA(64) "{" DSV2_FIRST_32
                                                                        "}, {%32, %33, %34, %35}, %36, p, 1, 1, 0; }"
               : DSV2_32(d, 0)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()), "r"(int{accumulate}));
}

// d[64 x 64] += a[64 x 16] b. Keys lie as [64 x 16], and values as [16 x 64].
template <bool kValues>
__device__ inline void wgmma_64(float (&d)[32], Operand a, Operand b) {
  asm volatile(DSV2_WGMMA(64) "{" DSV2_FIRST_32 "}, %32, %33, 1, 1, 1, 0, %34;"
               : DSV2_32(d, 0)
               : "l"(a.bits()), "l"(b.bits()), "n"(int{kValues}));
}

// d[64 x 192] += a[64 x 16] b[16 x 192]
__device__ inline void wgmma_192(float* d, Operand a, Operand b) {
  asm volatile(DSV2_WGMMA(192) "{" DSV2_FIRST_96 "}, %96, %97, 1, 1, 1, 0, 1;"
               : DSV2_32(d, 0), DSV2_32(d, 32), DSV2_32(d, 64)
               : "l"(a.bits()), "l"(b.bits()));
}

// d[64 x 256] += a[64 x 16] b[16 x 256]
__device__ inline void wgmma_256(float* d, Operand a, Operand b) {
  asm volatile(DSV2_WGMMA(256) "{" DSV2_FIRST_128 "}, %128, %129, 1, 1, 1, 0, 1;"
               : DSV2_32(d, 0), DSV2_32(d, 32), DSV2_32(d, 64), DSV2_32(d, 96)
               : "l"(a.bits()), "l"(b.bits()));
}

// Keeps the compiler from moving its own uses of an accumulator across this point.
template <int kCount>
__device__ inline void pin(float (&d)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

template <class... Accumulators>
__device__ inline void wgmma_begin(Accumulators&... d) {
  (pin(d), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

template <class... Accumulators>
__device__ inline void wgmma_finish(Accumulators&... d) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  (pin(d), ...);
}

// Makes ordinary writes to shared memory visible to wgmma and the copy engine.
__device__ inline void fence_for_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void store_matrices(uint32_t address, const uint32_t (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(address), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}

// Hands shared memory to the copy engine.
__device__ inline void store_in_bulk(void* destination, uint32_t source, int bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
      "cp.async.bulk.commit_group;"
      :
      : "l"(destination), "r"(source), "r"(bytes)
      : "memory");
}

__device__ inline void wait_for_bulk_reads() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

template <int kCount>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace dsv2::mla

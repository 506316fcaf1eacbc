// What SM 9.0 adds and later cards keep: early starts, clusters and the bulk copy engine (TMA).
//
// The first part compiles for SM 8.0 too, where a kernel starts after the one before it and a cluster is one block.
#pragma once

#include "sm80.cuh"

// The host's pass parses device code too. A toolkit with no cuda::ptx is too old for SM 9.0 in any case.
#if __CUDA_ARCH__ >= 900 || (!defined(__CUDA_ARCH__) && CUDART_VERSION >= 12050)
#define DSV2_SM90
#include <cuda.h>

#include <cuda/ptx>
#endif

namespace dsv2 {

// Returns when all earlier kernels have finished. Until then a kernel may prefetch, but touch no buffer: even a weight
// may be the result of the kernel before. early_start.py has the two exceptions, which are settled operands and the
// experts' ids. Some thread of the grid must call it, or the next kernel's wait means nothing.
__device__ inline void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this or ended, the next kernel may start and run as far as its wait_for_inputs().
__device__ inline void let_next_start(Readers readers) {
#if __CUDA_ARCH__ >= 900
  if (readers.wait_for_inputs) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Starts to bring 16-byte aligned memory into L2. It does nothing before SM 9.0, where no kernel starts early.
__device__ inline void prefetch(const void* address, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// The same for much data, by one thread, a piece at a time. Asked for all at once, it would fill the memory system's
// queues, and the kernel that is still running would wait microseconds for each of its own loads.
__device__ inline void prefetch_gently(const void* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  constexpr int kPiece = 16 << 10;
#pragma unroll 1
  for (const char *at = static_cast<const char*>(address), *end = at + bytes; at < end; at += kPiece) {
    const int size = min(kPiece, int(end - at));
    prefetch(at, size);
    // Testing a word of the piece, for anything at all, is what waits for it.
    if (__ldcv(reinterpret_cast<const unsigned*>(at + size) - 1) == ~0u) __nanosleep(0);
  }
#endif
}

// A cluster's barrier has two halves: `cluster_wait` returns once all its threads have called `cluster_arrive`.
__device__ inline void cluster_arrive() {
#if __CUDA_ARCH__ >= 900
  cuda::ptx::barrier_cluster_arrive();
#endif
}

__device__ inline void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  cuda::ptx::barrier_cluster_wait();
#else
  __syncthreads();
#endif
}

// The same place in the shared memory of another block of the cluster.
template <typename T>
__device__ T* in_block(int rank, T* shared) {
#if __CUDA_ARCH__ >= 900
  return static_cast<T*>(__cluster_map_shared_rank(shared, rank));
#else
  return shared;
#endif
}

#ifdef DSV2_SM90

// Arrives, and makes the phase wait as well for that many bytes from TMA or `send_async`.
__device__ inline void arrive_expecting(Barrier& barrier, uint32_t bytes) {
  using namespace cuda::ptx;
  mbarrier_arrive_expect_tx(sem_release, scope_cta, space_shared, &barrier.state, bytes);
}

// The same without arriving. The thread must still have an arrival to make in this phase.
__device__ inline void expect_bytes(Barrier& barrier, uint32_t bytes) {
  asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes) : "memory");
}

// `cluster_arrive` for a block that has only initialised barriers. It is much quicker, since it publishes nothing else.
__device__ inline void announce_barriers() {
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
  cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
}

// Stores 16 bytes in another block's shared memory, and counts them on that block's barrier.
__device__ inline void send_async(int rank, uint4* slot, uint4 value, Barrier& barrier) {
  const uint32_t words[] = {value.x, value.y, value.z, value.w};
  cuda::ptx::st_async(in_block(rank, &slot->x), words, in_block(rank, &barrier.state));
}

// Makes ordinary writes to shared memory visible to wgmma and TMA.
__device__ inline void fence_async_proxy() { cuda::ptx::fence_proxy_async(cuda::ptx::space_shared); }

// True in one lane of a whole warp. Under it, unlike under a test of the lane's index, a bulk copy needs no loop.
__device__ inline bool elected() {
  int chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// L2 policies, as `createpolicy` encodes them.
constexpr uint64_t kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12F0000000000000;

// cuda::ptx has no cache hint and no prefetch, and its copies take pointers, which cost registers that a producer
// warpgroup does not have.
__device__ inline void load_box(uint32_t to, const CUtensorMap* map, int3 at, Barrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

__device__ inline void load_bytes(uint32_t to, const void* from, int bytes, Barrier& barrier, uint64_t policy) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               :
               : "r"(to), "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "l"(policy)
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

__device__ inline void store_bytes(void* to, uint32_t from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
               : "memory");
}

// For `store_box` and `store_bytes`: close a group, then wait until its source may be reused, or until it has landed.
__device__ inline void commit_stores() { cuda::ptx::cp_async_bulk_commit_group(); }
__device__ inline void wait_for_stores_to_read() { cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{}); }
__device__ inline void wait_for_stores() { cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{}); }

// The reverse of `load_matrices`.
__device__ inline void store_matrices(uint32_t address, const uint32_t (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(address), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}

__device__ inline void store_matrices_transposed(uint32_t address, const uint32_t (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(address), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}

#endif

}  // namespace dsv2

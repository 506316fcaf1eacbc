// The blocks that share one row of work: the launch's cluster, or a single block where there are no clusters.
//
// They talk by writing into each other's shared memory and counting the bytes that arrive. Reading a peer's memory
// behind a cluster barrier would be simpler, but takes several times as long.
#pragma once

#include <cooperative_groups.h>

#include "common.cuh"

namespace dsv2 {

class Team {
 public:
  static constexpr int kLargest = 8;  // Every device that has clusters runs one of this size.
  static constexpr int kMessageVectors = 64;
  using Messages = uint4[kLargest][kMessageVectors];

#if __CUDA_ARCH__ >= 900
  __device__ static int size() { return cooperative_groups::this_cluster().num_blocks(); }
  __device__ static int rank() { return cooperative_groups::this_cluster().block_rank(); }
#else
  __device__ static int size() { return 1; }
  __device__ static int rank() { return 0; }
#endif

  // Once in a kernel, by all threads.
  __device__ Team() {
#if __CUDA_ARCH__ >= 900
    if (size() == 1) return;
    if (threadIdx.x < 2) {
      asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
                   :
                   : "r"(local(&mailbox().arrived[threadIdx.x]))
                   : "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
  }

  // Sends every block a message of `kVectors` vectors and returns all blocks' messages, by rank. Thread i, up to
  // kVectors * kLargest, supplies vector i % kVectors. Between two exchanges the block must pass a __syncthreads();
  // the two inboxes then keep a fast block from overwriting what a slow one still reads.
  template <int kVectors>
  __device__ const Messages& exchange(uint4 vector) {
    const int turn = turns_++, receiver = threadIdx.x / kVectors;
    Messages& inbox = mailbox().inboxes[turn % 2];
    uint4* slot = &inbox[rank()][threadIdx.x % kVectors];
    if (size() == 1) {
      if (receiver == 0) *slot = vector;
      __syncthreads();
      return inbox;
    }
#if __CUDA_ARCH__ >= 900
    const uint64_t* arrived = &mailbox().arrived[turn % 2];
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                   :
                   : "r"(local(arrived)), "r"(size() * kVectors * 16)
                   : "memory");
    }
    if (receiver < size()) {
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
                   :
                   : "r"(remote(slot, receiver)), "r"(remote(arrived, receiver)), "r"(vector.x), "r"(vector.y),
                     "r"(vector.z), "r"(vector.w)
                   : "memory");
    }
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }"
                 :
                 : "r"(local(arrived)), "r"(turn / 2 % 2)
                 : "memory");
#endif
    return inbox;
  }

 private:
  struct Mailbox {
    Messages inboxes[2];
    uint64_t arrived[2];
  };

  __device__ static Mailbox& mailbox() {
    __shared__ Mailbox mailbox;
    return mailbox;
  }

#if __CUDA_ARCH__ >= 900
  __device__ static uint32_t local(const void* shared) { return __cvta_generic_to_shared(shared); }

  __device__ static uint32_t remote(const void* shared, int rank) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(local(shared)), "r"(rank));
    return address;
  }
#endif

  int turns_ = 0;
};

}  // namespace dsv2

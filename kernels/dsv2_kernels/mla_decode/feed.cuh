// The producer: a few warps that walk a worker's schedule and copy its queries and cache rows into a ring of stages.
// Each stage comes with a message, so the consumers know nothing of pages, lengths or the schedule.
//
// Rows are copied with cp.async, unless `copy_in_bulk` takes them. That serves scattered slots as well as pages, and it
// writes zeros in place of the rows that a query must not see, whose memory may hold NaN. A tile with no row to see is
// never sent.
#pragma once

#include "schedule.cuh"

namespace dsv2::mla {

// Two blocks that unpack fp8 share an SM's registers. On Hopper the producer, which must then be a whole warpgroup,
// hands most of its own over to the consumers. Elsewhere it is smaller.
constexpr bool kTradesRegisters = kFp8Cache && DSV2_SM == 90;
constexpr int kMaxStages = 4, kProducerWarps = kFp8Cache && !kTradesRegisters ? 2 : 4, kProducers = 32 * kProducerWarps;
static_assert(PYTHON_MOST_STAGES <= kMaxStages);

// Where the result of a segment goes. Before the first segment, `sequence` is -1.
struct Destination {
  int sequence, part;
};

struct alignas(16) Message {
  enum Kind { kRows, kQueries, kEnd } kind;
  union {
    uint2 seen;            // kRows: a bit for each row.
    Destination finished;  // Otherwise: the segment before this stage is complete.
  };
};

struct Ring {
  Message message[kMaxStages];
  Barrier full[kMaxStages], empty[kMaxStages];

  __device__ void init(int stage, int consumers) {
    full[stage].init(kProducers + 1);  // Every thread's copies, and the message.
    empty[stage].init(consumers);
  }
};

struct Cursor {
  int stage = 0, parity = 0;

  __device__ void advance(int stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

// A stage of 16-bit values is a run of blocks of [kRows, 64] values. The 16-byte chunks of a block's row are permuted
// by the row's index, which is wgmma's 128-byte swizzle and also keeps ldmatrix free of bank conflicts.
template <int kRows>
__device__ inline uint32_t chunk_offset(int row, int chunk) {
  return chunk / 8 * (kRows * 128) + row * 128 + ((chunk ^ row) & 7) * 16;
}

// Eight neighbouring threads copy one row, 128 bytes at a time; `index` is -1 for a row of zeros.
template <class Tiling, int kRows, bool kOnce>
__device__ inline void copy_row(uint32_t stage, int row, const void* array, int index) {
  const int chunk = threadIdx.x % 8;
  const Elem* source = static_cast<const Elem*>(array) + uint64_t{unsigned(max(index, 0))} * Tiling::kWidth + 8 * chunk;
  const uint32_t destination = stage + chunk_offset<kRows>(row, chunk);
#pragma unroll
  for (int block = 0; block < Tiling::kWidth / 64; ++block) {
    copy_async_or_zero<kOnce>(destination + block * kRows * 128, source + 64 * block, index < 0);
  }
}

template <class Tiling>
__device__ inline void copy_queries(const Problem& p, uint32_t stage, int sequence) {
#pragma unroll
  for (int base = 0; base < Tiling::kHeads; base += kProducers / 8) {
    const int row = base + threadIdx.x % kProducers / 8, head = blockIdx.x * Tiling::kHeads + row;
    copy_row<Tiling, Tiling::kHeads, false>(stage, row, p.q, head < p.heads ? sequence * p.heads + head : -1);
  }
}

// Whether the lanes' slots are `first` and those after it.
__device__ inline bool lie_together(int first, int own_slot) {
  return __all_sync(kAllLanes, first >= 0 && own_slot == first + lane_index());
}

// An fp8 row is no whole number of cache lines, so a warp takes 512 bytes of the tile wherever they fall among its
// rows.
template <class Tiling>
__device__ inline void copy_fp8_tile(const Problem& p, uint32_t stage, int own_slot) {
  constexpr int kRowChunks = Tiling::kRowBytes / 16, kChunks = Tiling::kRows * kRowChunks;
  // The shuffle hides that part of this address is the same in all lanes. ptxas 13.0 would keep that part in a uniform
  // register, and with a cache hint it then emits an illegal instruction.
  const uint32_t first = __shfl_sync(kAllLanes, stage + threadIdx.x % kProducers * 16, lane_index());
  // Rows of one page, the usual case, need no address each.
  const int slot = __shfl_sync(kAllLanes, own_slot, 0);
  if (lie_together(slot, own_slot)) {
    const char* source = p.pages + uint64_t{unsigned(slot)} * Tiling::kRowBytes + threadIdx.x % kProducers * 16;
#pragma unroll
    for (int base = 0; base < kChunks; base += kProducers) {
      if (base + threadIdx.x % kProducers >= kChunks) break;
      copy_async_or_zero<Tiling::kReadOnce>(first + 16 * base, source + 16 * base, false);
    }
    return;
  }
#pragma unroll 1  // Or each turn's row and column would be kept in registers.
  for (int base = 0; base < kChunks; base += kProducers) {
    const unsigned chunk = base + threadIdx.x % kProducers;
    const int slot = __shfl_sync(kAllLanes, own_slot, chunk / kRowChunks);
    const char* source = p.pages + chunk % kRowChunks * 16 + uint64_t{unsigned(max(slot, 0))} * Tiling::kRowBytes;
    if (chunk < kChunks) copy_async_or_zero<Tiling::kReadOnce>(first + 16 * base, source, slot < 0);
  }
}

// On Hopper, rows of fp8 that lie together are one bulk copy, which counts on `full`. False for any other tile.
template <class Tiling>
__device__ inline bool copy_in_bulk(const Problem& p, uint32_t stage, int own_slot, Barrier& full) {
#ifdef DSV2_SM90
  if constexpr (kTradesRegisters) {
    const int slot = __shfl_sync(kAllLanes, own_slot, 0);
    if (!lie_together(slot, own_slot)) return false;
    if (threadIdx.x % kProducers == 0) {
      fence_async_proxy();
      expect_bytes(full, Tiling::kStageBytes);
      load_bytes(stage, p.pages + uint64_t{unsigned(slot)} * Tiling::kRowBytes, Tiling::kStageBytes, full, kEvictFirst);
    }
    return true;
  }
#endif
  return false;
}

// Lane i of every warp holds the slots of rows i and 32 + i.
template <class Tiling>
__device__ inline void copy_tile(const Problem& p, uint32_t stage, const int* slots) {
  if constexpr (kFp8Cache) return copy_fp8_tile<Tiling>(p, stage, slots[0]);
#pragma unroll
  for (int base = 0; base < Tiling::kRows; base += kProducers / 8) {
    const int row = base + threadIdx.x % kProducers / 8;
    const int slot = __shfl_sync(kAllLanes, slots[base / 32], row);
    copy_row<Tiling, Tiling::kRows, Tiling::kReadOnce>(stage, row, p.pages, slot);
  }
}

// Whether the first two stages already hold a worker's first queries and tile, and if so which those are.
struct Guess {
  bool right = false;
  Segment segment{};
  int entry = -1;
};

// Waits for the inputs and returns this worker's share. A small batch is mostly latency, so its first tile is worked
// out while the previous kernel still runs, and copied the moment that kernel ends. If that kernel was writing the
// lengths or the table, the guess is wrong, and the stages are filled again.
template <class Tiling>
__device__ inline Share start(const Problem& p, uint32_t buffers, Guess& guess) {
  if (Tiling::kGuess && p.batch <= 32) {
    const Schedule<Tiling, HeldLengths> early{p, HeldLengths::read(p)};
    const Share share = early.share_of(blockIdx.y);
    const bool busy = early.reaches(share);
    const int* entry = nullptr;
    int slots[2] = {-1, -1};
    if (busy) {
      const Segment segment = guess.segment = early.first_segment(share, blockIdx.y);
      const int position = segment.first_tile * Tiling::kRows + lane_index();
      if (position < segment.length) guess.entry = __ldcg(entry = early.entry_address(segment, position));
      slots[0] = early.slot(guess.entry, position);
      constexpr int kLines = ceil_div(Tiling::kRowBytes, 128);
      for (int line = warp_index() % kProducerWarps; slots[0] >= 0 && line < kLines; line += kProducerWarps) {
        prefetch_line(p.pages + int64_t{slots[0]} * Tiling::kRowBytes + 128 * line);
      }
    }
    wait_for_inputs();
    // Loads return in order, so these two go ahead of the copies.
    const int true_length = HeldLengths::holds_one(p) ? p.lengths[lane_index()] : 0, true_entry = entry ? *entry : -1;
    if (busy) {
      copy_queries<Tiling>(p, buffers, share.sequence);
      copy_tile<Tiling>(p, buffers + Tiling::kStageBytes, slots);
    }
    guess.right = __all_sync(kAllLanes, true_length == early.lengths.own && true_entry == guess.entry);
    if (guess.right) return share;
    wait_for_copies();  // Or the wrong rows might land on top of the right ones.
    __syncwarp();
  }
  wait_for_inputs();
  return Schedule<Tiling>{p, {p}}.share_of(blockIdx.y);
}

// Asks L2 for a few heads of a sequence's queries, one for each warp. Workers that move in step would otherwise all
// wait for theirs at once.
template <class Tiling>
__device__ inline void prefetch_queries(const Problem& p, int sequence, int group) {
  const int row = kProducerWarps * group + warp_index() % kProducerWarps, head = blockIdx.x * Tiling::kHeads + row;
  if (row < Tiling::kHeads && head < p.heads && lane_index() < Tiling::kWidth / 64) {
    prefetch_line(p.q + int64_t{sequence * p.heads + head} * Tiling::kWidth + 64 * lane_index());
  }
}

// The block's worker is blockIdx.y, and its heads start at blockIdx.x * kHeads.
template <class Tiling>
__device__ inline void feed(const Problem& p, Ring& ring, uint32_t buffers, int stages) {
  constexpr int kRows = Tiling::kRows, kWords = kRows / 32;
  static_assert(!Tiling::kGuess || kWords == 1);
  Guess guess;
  Share share = start<Tiling>(p, buffers, guess);
  const Schedule<Tiling> schedule{p, {p}};
  const bool leader = threadIdx.x % kProducers == 0;
  Cursor cursor;
  Destination finished{-1, kWhole};
  bool first = true;  // Each warp has made its own guess at the first tile, so only that warp can mend its part.

  const auto send = [&](Message message, bool guessed, auto copy) {
    ring.empty[cursor.stage].wait(cursor.parity ^ 1);
    if (leader) ring.message[cursor.stage] = message;
    ring.full[cursor.stage].arrive_if(leader);
    if (!guessed) copy(buffers + cursor.stage * Tiling::kStageBytes);
    ring.full[cursor.stage].arrive_when_copies_land();
    cursor.advance(stages);
  };
  const auto boundary = [&](Message::Kind kind) {
    Message message{kind};
    message.finished = finished;
    return message;
  };

  while (schedule.reaches(share)) {
    const Segment segment = guess.right ? guess.segment : schedule.first_segment(share, blockIdx.y);
    share = schedule.after(share, segment);
    int entries[kWords];  // Read a tile ahead, so that a free stage never waits for the table.
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const int position = segment.first_tile * kRows + 32 * word + lane_index();
      entries[word] = guess.right ? guess.entry : schedule.entry(segment, position);
    }

    send(boundary(Message::kQueries), guess.right,
         [&](uint32_t stage) { copy_queries<Tiling>(p, stage, segment.sequence); });
    finished = {segment.sequence, segment.part};

#pragma unroll 1
    for (int tile = segment.first_tile; tile < segment.end_tile; ++tile) {
      int slots[kWords];
      uint32_t seen[2] = {0, 0};
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const int position = tile * kRows + 32 * word + lane_index();
        slots[word] = schedule.slot(entries[word], position);
        entries[word] = schedule.entry(segment, position + kRows);
        seen[word] = __ballot_sync(kAllLanes, slots[word] >= 0);
      }
      if (seen[0] | seen[1]) {
        send({Message::kRows, {{seen[0], seen[1]}}}, guess.right, [&](uint32_t stage) {
          if (!first && copy_in_bulk<Tiling>(p, stage, slots[0], ring.full[cursor.stage])) return;
          copy_tile<Tiling>(p, stage, slots);
        });
        first = false;
      } else if (guess.right) {
        wait_for_copies();  // The guessed tile is empty, and something else will go in its stage.
        __syncwarp();       // An fp8 row's chunks and a query's are dealt to different lanes.
      }
      guess.right = false;
      if (schedule.reaches(share)) prefetch_queries<Tiling>(p, share.sequence, segment.end_tile - 1 - tile);
    }
  }
  send(boundary(Message::kEnd), false, [](uint32_t) {});
  if (p.split && blockIdx.x == 0 && warp_index() % kProducerWarps < 2)
    schedule.describe_part(blockIdx.y, warp_index() % 2);
  wait_for_copies();
}

}  // namespace dsv2::mla

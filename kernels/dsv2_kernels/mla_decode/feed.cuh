// The producer: 128 threads that walk a worker's schedule and copy its queries and cache rows into a ring of stages.
// Each stage comes with a message, so the consumers know nothing of pages, lengths or the schedule.
//
// Rows are copied one by one with cp.async. That serves scattered slots as well as pages, and it writes zeros in place
// of the rows that a query must not see, whose memory may hold NaN. A tile with no row to see is never sent.
#pragma once

#include "ptx.cuh"
#include "schedule.cuh"

namespace dsv2::mla {

constexpr int kMaxStages = 4, kProducers = 128;

// Where the result of a segment goes. Before the first segment, `sequence` is -1.
struct Destination {
  int sequence, part;
};

struct alignas(16) Message {
  enum Kind { kRows, kQueries, kEnd } kind;
  union {
    uint2 seen; // kRows: a bit for each row.
    Destination finished;  // Otherwise: the segment before this stage is complete.
  };
};

struct Ring {
  Message message[kMaxStages];
  Barrier full[kMaxStages], empty[kMaxStages];

  __device__ void init(int stage, int consumer_warps) {
    full[stage].init(kProducers + 1);  // Every thread's copies, and the message.
    empty[stage].init(consumer_warps);
  }
};

struct Cursor {
  int stage = 0, parity = 0;
  int n = 0;  // TRACE

  __device__ void advance(int stages) {
    ++n;  // TRACE
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

// A stage is a run of blocks of [kRows, 64] values. The 16-byte chunks of a block's row are permuted by the row's
// index, which is wgmma's 128-byte swizzle and also keeps ldmatrix free of bank conflicts.
template <int kRows>
__device__ inline uint32_t chunk_offset(int row, int chunk) {
  return chunk / 8 * (kRows * 128) + row * 128 + ((chunk ^ row) & 7) * 16;
}

// Eight neighbouring threads copy one row, 128 bytes at a time; `index` is -1 for a row of zeros.
template <class Tiling, bool kOnce>
__device__ inline void copy_row(uint32_t stage, int row, const bf16* array, int index) {
  const int chunk = threadIdx.x % 8;
  const bf16* source = array + uint64_t{unsigned(max(index, 0))} * Tiling::kWidth + 8 * chunk;
  const uint32_t destination = stage + chunk_offset<Tiling::kRows>(row, chunk);
#pragma unroll
  for (int block = 0; block < Tiling::kWidth / 64; ++block) {
    copy_or_zero<kOnce>(destination + block * Tiling::kRows * 128, source + 64 * block, index < 0);
  }
}

template <class Tiling>
__device__ inline void copy_queries(const Problem& p, uint32_t stage, int sequence) {
#pragma unroll
  for (int base = 0; base < Tiling::kHeads; base += 16) {
    const int row = base + threadIdx.x % kProducers / 8, head = blockIdx.x * Tiling::kHeads + row;
    copy_row<Tiling, false>(stage, row, p.q, head < p.heads ? sequence * p.heads + head : -1);
  }
}

// Lane i of every warp holds the slots of rows i and 32 + i.
template <class Tiling>
__device__ inline void copy_tile(const Problem& p, uint32_t stage, const int* slots) {
#pragma unroll
  for (int base = 0; base < Tiling::kRows; base += 16) {
    const int row = base + threadIdx.x % kProducers / 8;
    copy_row<Tiling, Tiling::kReadOnce>(stage, row, p.pages, __shfl_sync(kAllLanes, slots[base / 32], row));
  }
}

// What the first two stages were filled with before the schedule was known.
struct Guess {
  int sequence = -1, slot = -1;
};

// Works out the first tile while the previous kernel still runs, so that its copies start the moment that kernel ends.
// If that kernel was writing the lengths or the table, the guess is wrong, and `feed` fills the stages again.
template <class Tiling>
__device__ inline Guess start_on_a_guess(const Problem& p, uint32_t buffers) {
  static_assert(Tiling::kRows == 32);
  const Schedule<Tiling, true> schedule{p};
  const Share share = schedule.share_of(blockIdx.y);
  if (!schedule.reaches(share)) return {};
  const Segment segment = schedule.first_segment(share, blockIdx.y);
  const int position = segment.first_tile * Tiling::kRows + lane_index();
  const int slot = schedule.slot(schedule.entry(segment, position), position);
  for (int line = warp_index() % 4; slot >= 0 && line < Tiling::kWidth / 64; line += 4) {
    prefetch_line(p.pages + int64_t{slot} * Tiling::kWidth + 64 * line);
  }
  T(0, 5);
  wait_for_inputs();
  T(0, 3);
#ifndef NOL1
  if (position < segment.length) prefetch_to_l1(schedule.entry_address(segment, position));
#endif
  copy_queries<Tiling>(p, buffers, segment.sequence);
  copy_tile<Tiling>(p, buffers + Tiling::kStageBytes, &slot);
  T(0, 6);
  return {segment.sequence, slot};
}

// The block's worker is blockIdx.y, and its heads start at blockIdx.x * kHeads.
template <class Tiling>
__device__ inline void feed(const Problem& p, Ring& ring, uint32_t buffers, int stages) {
  constexpr int kRows = Tiling::kRows, kWords = kRows / 32;
  Guess guess;
  if constexpr (Tiling::kGuess) guess = start_on_a_guess<Tiling>(p, buffers);
  wait_for_inputs();

  const Schedule<Tiling> schedule{p};
  const bool leader = threadIdx.x % kProducers == 0;
  Cursor cursor;
  int sent = 0;
  Destination finished{-1, kWhole};

  const auto send = [&](Message message, bool guessed, auto copy) {
    if (kRows == 32) { T(4, cursor.stage); }
    ring.empty[cursor.stage].wait(cursor.parity ^ 1);
    if (kRows == 64) { T(cursor.n - 20, 8); }
    if (leader) ring.message[cursor.stage] = message;
    ring.full[cursor.stage].arrive_if(leader);
    if (!Tiling::kGuess || !guessed) {
      if (Tiling::kGuess && sent < 2) wait_for_copies();  // A wrong guess must not land on top of the right rows.
      copy(buffers + cursor.stage * Tiling::kStageBytes);
    }
    ring.full[cursor.stage].arrive_when_copies_land();
    if (kRows == 32) { T(5, cursor.stage); } else { T(cursor.n - 20, 9); }
    cursor.advance(stages);
    ++sent;
  };
  const auto boundary = [&](Message::Kind kind) {
    Message message{kind};
    message.finished = finished;
    return message;
  };

  for (Share share = schedule.share_of(blockIdx.y); schedule.reaches(share);) {
    const Segment segment = schedule.first_segment(share, blockIdx.y);
    share = schedule.after(share, segment);
    int entries[kWords];  // Read a tile ahead, so that a free stage never waits for the table.
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      entries[word] = schedule.entry(segment, segment.first_tile * kRows + 32 * word + lane_index());
    }

    send(boundary(Message::kQueries), sent == 0 && segment.sequence == guess.sequence,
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
      if (!(seen[0] | seen[1])) continue;
      send({Message::kRows, {{seen[0], seen[1]}}}, Tiling::kGuess && sent == 1 && __all_sync(kAllLanes, slots[0] == guess.slot),
           [&](uint32_t stage) { copy_tile<Tiling>(p, stage, slots); });
    }
  }
  send(boundary(Message::kEnd), true, [](uint32_t) {});
  wait_for_copies();
}

}  // namespace dsv2::mla

// Who attends to which rows. The sequences' tiles are laid end to end and cut into equal shares, one for each worker,
// so one long sequence fills the card and uneven batches stay balanced. Every warp that needs the schedule derives it
// from the lengths; nothing is planned on the host.
//
// Sparse attention is the same problem with pages of one row: a query's slots are its page table.
#pragma once

#include "../cuda/fp8_cache.cuh"
#include "../cuda/sm90.cuh"

namespace dsv2::mla {

// The sequence that a part belongs to, and the run of workers that share it. An unused part has no workers.
struct alignas(16) Sharing {
  int sequence, first_worker, workers;
  int spread;  // With too few tiles to go round, this many of the merge's workers stand for each of these.
};

static_assert(sizeof(Sharing) == 4 * PYTHON_SHARING_WORDS);

struct Problem {
  const Elem* q;       // [batch, heads, width]
  const char* pages;   // [page_count << page_shift, a row's bytes]
  const int* table;    // [batch, table_width]
  const int* lengths;  // [batch], or null if every sequence fills its row of the table
  Elem* out;           // [batch, heads, latent]
  float* part_out;     // [2 * workers, heads, latent]: results over a part of a sequence
  float* part_lse;     // [2 * workers, heads], in base 2
  Sharing* sharing;    // [2 * workers]
  int batch, heads, latent, table_width, page_count, page_shift;
  int capacity;  // The rows that a row of the table covers.
  int workers, stages;
  bool split;   // If not, workers take whole sequences in turn.
  float scale;  // Times log2(e).
  Readers readers;
};

// A worker has at most two sequences that it shares: the one it joins, and the one it opens and leaves unfinished.
__device__ inline int part_index(int worker, bool opens) { return 2 * worker + opens; }
constexpr int kWhole = -1;

struct Segment {
  int sequence, length, first_tile, end_tile;
  int part;  // Or kWhole.
};

// What is left of a worker's share, in tiles from the start of `sequence`.
struct Share {
  int sequence, from, to;
};

// A sequence's tiles on the common axis are [first, first + tiles).
struct Place {
  int sequence, first;
};

// The lengths, read when they are needed.
struct StoredLengths {
  const Problem& p;

  __device__ int operator()(int sequence) const { return p.lengths[sequence]; }
};

// The lengths of up to 32 sequences as they were at one moment, one in each lane.
struct HeldLengths {
  int own;

  __device__ static bool holds_one(const Problem& p) { return p.lengths && lane_index() < p.batch; }

  // Reads past L1, which must not keep a value that an earlier kernel is about to overwrite.
  __device__ static HeldLengths read(const Problem& p) { return {holds_one(p) ? __ldcg(p.lengths + lane_index()) : 0}; }

  __device__ int operator()(int sequence) const { return __shfl_sync(kAllLanes, own, sequence); }
};

// `Tiling` gives kRows, a tile's rows, and two costs in tiles: kOverhead, of starting and finishing a sequence, and
// kSplitCost, of storing and merging parts.
// All lanes of a warp call every method together.
template <class Tiling, class Lengths = StoredLengths>
struct Schedule {
  const Problem& p;
  Lengths lengths;

  __device__ int length(int sequence) const {
    return p.lengths ? min(max(lengths(sequence), 0), p.capacity) : p.capacity;
  }

  __device__ static int tiles(int length) { return max(length - 1, 0) / Tiling::kRows + 1; }

  __device__ int cost(int sequence) const {
    const int rows = length(min(sequence, p.batch - 1));
    return sequence < p.batch ? Tiling::kOverhead + tiles(rows) : 0;
  }

  __device__ unsigned total_cost() const {
    unsigned total = 0;
#pragma unroll 1
    for (int base = 0; base < p.batch; base += 64) {
      total += cost(base + lane_index()) + cost(base + 32 + lane_index());
    }
    return __reduce_add_sync(kAllLanes, total);
  }

  __device__ int share_size(unsigned total) const {
    const unsigned even = (total - 1) / p.workers + 1;
    if (2 * p.batch <= p.workers) return even;
    // If the sequences are alike, as sparse queries are, slightly larger shares may cut none of them.
    const unsigned each = cost(0), uncut = (even + each - 1) / each * each;
    return total == each * p.batch && uncut - even <= Tiling::kSplitCost ? uncut : even;
  }

  // The sequence whose overhead or tiles cover `unit`; past the last one, `batch`.
  __device__ Place locate(int unit) const {
    const int lane = lane_index();
    int start = 0;
#pragma unroll 1
    for (int base = 0; base < p.batch; base += 32) {
      const int own = cost(base + lane);
      int end = own;
      for (int step = 1; step < 32; step *= 2) {
        const int below = __shfl_up_sync(kAllLanes, end, step);
        if (lane >= step) end += below;
      }
      const int before = __popc(__ballot_sync(kAllLanes, start + end <= unit));
      if (before < 32) return {base + before, start + __shfl_sync(kAllLanes, end - own, before) + Tiling::kOverhead};
      start += __shfl_sync(kAllLanes, end, 31);
    }
    return {p.batch, 0};
  }

  __device__ const int* entry_address(const Segment& segment, int position) const {
    return p.table + int64_t{segment.sequence} * p.table_width + (position >> p.page_shift);
  }

  // The table's entry for a position, or -1.
  __device__ int entry(const Segment& segment, int position) const {
    return unsigned(position) < unsigned(segment.length) ? *entry_address(segment, position) : -1;
  }

  // The cache row of a position, or -1. An entry that names no page is never followed.
  __device__ int slot(int entry, int position) const {
    if (unsigned(entry) >= unsigned(p.page_count)) return -1;
    return (entry << p.page_shift) + (position & ((1 << p.page_shift) - 1));
  }

  // Tells one of the merge's workers about one of the two parts that it stands for.
  __device__ void describe_part(int merger, bool opens) const {
    const unsigned total = total_cost();
    const int units = share_size(total), spread = max(p.workers / total, 1u), worker = merger / spread;
    const Place place = locate(opens ? (worker + 1) * units - 1 : worker * units);
    Sharing sharing{place.sequence, place.first / units, 0, spread};
    if (place.sequence < p.batch && (opens ? sharing.first_worker == worker : sharing.first_worker < worker)) {
      const int last_worker = (place.first + tiles(length(place.sequence)) - 1) / units;
      if (last_worker > sharing.first_worker) sharing.workers = last_worker - sharing.first_worker + 1;
    }
    if (lane_index() == 0) p.sharing[part_index(merger, opens)] = sharing;
  }

  __device__ Share share_of(int worker) const {
    if (!p.split) return {worker, 0, INT32_MAX};
    const int units = share_size(total_cost());
    const Place place = locate(worker * units);
    return {place.sequence, worker * units - place.first, (worker + 1) * units - place.first};
  }

  __device__ bool reaches(Share share) const { return share.sequence < p.batch && share.to > 0; }

  __device__ Segment first_segment(Share share, int worker) const {
    const int rows = length(share.sequence), count = tiles(rows);
    const bool opens = share.from <= 0;
    const int part = opens && share.to >= count ? kWhole : part_index(worker, opens);
    return {share.sequence, rows, max(share.from, 0), min(share.to, count), part};
  }

  __device__ Share after(Share share, const Segment& segment) const {
    if (!p.split) return {share.sequence + p.workers, 0, INT32_MAX};
    return {share.sequence + 1, 0, share.to - tiles(segment.length) - Tiling::kOverhead};
  }
};

}  // namespace dsv2::mla

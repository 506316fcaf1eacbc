// Hopper's grouped matmul: persistent blocks that draw pieces of work from a queue.
//
// A piece is 256 rows of one expert's weights times one tile of its tokens. The weights take wgmma's fixed side and the
// tokens its free one, so a tile is as tall as its group needs, from 16 to 208 rows: with few tokens the kernel only
// streams weights, and with many it wastes under 16 rows a group. One warpgroup fills a ring of stages, 64 columns at
// a time: weights by TMA, and tokens by cp.async, which gathers them on the way. Two warpgroups multiply, each 64 rows
// from either half of the piece. On the way up the halves are gate and up, so the activation happens in registers.
// wgmma reads plain weights from the stage. Quantised ones are unpacked into registers (codes.cuh), each half while
// the other is multiplied.
//
// A piece is long, so the blocks of the way up end far apart. Those of the way down take their places and begin at once
// on the early tiles, which are all but the last two pieces a block. Only the late tiles wait for the whole way up.
#pragma once

#include "codes.cuh"

namespace dsv2::experts {

constexpr int kRowBytes = 2 * kDepth, kUnitBytes = kUnit * kRowBytes;  // Of tokens, in a step.
constexpr int kMaxStages = 6;
constexpr int kMatmulThreads = 3 * 128, kMultiplyingWarps = 8;

// A stage holds `kSteps` steps of each half's weights, then each step's tokens.
template <int kMostUnits, int kStageSteps>
struct Tiling {
  static constexpr int kUnits = kMostUnits, kSteps = kStageSteps, kColumns = kSteps * kDepth;
  static constexpr int kWeightRowBytes = bytes_of(kColumns), kHalfBytes = kHalf * kWeightRowBytes;
  static constexpr int kTokensAt = 2 * kHalfBytes;
  static constexpr bool kStreams = kSteps > 1;  // Whether it waits for memory, and not for the tensor cores.

  __host__ __device__ static int stage_bytes(int tile_units) { return kTokensAt + kSteps * tile_units * kUnitBytes; }
};

// A unit takes 16 of a thread's registers for sums. Short tiles only stream codes, which is quicker in longer runs.
using Tall = Tiling<kQuantised ? 10 : 13, 1>;
using Short = std::conditional_t<kQuantised, Tiling<4, 2>, Tall>;
constexpr int kLoadingRegisters = kQuantised ? 56 : 24, kMultiplyingRegisters = kQuantised ? 224 : 240;

struct Matmul {
  CUtensorMap routed[2], shared[2];  // The weights of each half.
  CUtensorMap out;
  const char* in;
  Sorted sorted;
  int depth, pieces;  // The inputs of a row, and the pieces of work in a tile.
  int tile_units, stages;
  Matrix routed_matrices[2], shared_matrices[2];
  int outputs;  // Of a routed expert.
  int late_tiles;
  int evicting_units;  // Weights that no other tile wants leave L2 first, up to this height. It slows taller tiles.
  int spread_slices, slice_tiles;  // Of the shared MLP.
  Readers readers;
};

// The piece that a ticket stands for. The shared MLP is bound by the tensor cores, and can hide behind experts that are
// bound by memory. Its pieces are then spread evenly among the early ones, with those of the same weights together.
__device__ inline int piece_for(const Matmul& m, int ticket, int early) {
  const int in_slice = m.slice_tiles * m.pieces, spread = m.spread_slices * in_slice;
  if (kQuantised || !spread || spread > early || ticket >= early || early >> 16) return ticket;
  const unsigned before = unsigned(ticket) * spread / early;
  if ((ticket + 1u) * spread < (before + 1) * early) return spread + ticket - before;
  return before / in_slice * in_slice + before % m.slice_tiles * m.pieces + before % in_slice / m.slice_tiles;
}

// The part of its matrices that a piece multiplies. Codes past an edge do not unpack to zero, so they are left out.
template <Direction kDirection>
struct Span {
  const Matrix* matrices;
  int first_row, first_column = 0, depth;

  __device__ Span(const Matmul& m, int group, int output)
      : matrices(group < 0 ? m.shared_matrices : m.routed_matrices), first_row(max(group, 0) * m.outputs + output),
        depth(m.depth) {
    if (group >= 0) return;
    if (kDirection == kUp) first_row += ~group * m.outputs;
    if (kDirection == kDown) first_column = ~group * depth;
    if (kQuantised) depth = min(depth, matrices->width - first_column);
  }

  __device__ int panel_columns() const { return Panel::kGroups * matrices->group; }
  __device__ uint32_t group_of(int column) const { return matrices->scales.group_of(first_column + column); }
  __device__ int row(int half, int place) const {
    return first_row + (kDirection == kDown ? half * kHalf : 0) + row_at<kDirection>(place);
  }
};

// What a stage that begins a piece tells the multiplying warpgroups. No units: the queue is empty.
struct __align__(16) Piece {
  int first_row, units, column, group;
  bool late;
};

// Shared memory holds this, then each multiplying warpgroup's results, then two panels, then the stages.
struct __align__(1024) Control {
  Barrier full[kMaxStages], empty[kMaxStages], panel_empty[2];
  Piece pieces[kMaxStages];
  int tickets[2];
};

__host__ __device__ constexpr int panels_offset(int tile_units) {
  return sizeof(Control) + 2 * tile_units * kUnitBytes;
}
__host__ __device__ constexpr int stages_offset(int tile_units) {
  return panels_offset(tile_units) + 2 * Panel::kBytes;
}

extern __shared__ Control control[];

// A place in the ring of stages, and in that of panels. A panel lands with the first stage that needs it.
struct Ring {
  int stage = 0;
  uint32_t lap = 0, panels = 0;

  __device__ Barrier& panel_empty() const { return control->panel_empty[panels % 2]; }
  __device__ uint32_t panel(const Matmul& m) const {
    return shared_address(control) + panels_offset(m.tile_units) + panels % 2 * Panel::kBytes;
  }

  __device__ Barrier& full() const { return control->full[stage]; }
  __device__ Barrier& empty() const { return control->empty[stage]; }
  template <class T>
  __device__ uint32_t data(const Matmul& m) const {
    return shared_address(control) + stages_offset(m.tile_units) + stage * T::stage_bytes(m.tile_units);
  }
  __device__ void advance(const Matmul& m) {
    if (++stage == m.stages) stage = 0, lap ^= 1;
  }
};

// Where half a piece's weights begin. A slice of the shared MLP is some rows of its gate and up, and some columns of
// its down. TMA reads zeros past an edge and writes nothing there, so pieces and slices need not divide the widths.
template <Direction kDirection>
__device__ int3 weights_corner(const Matmul& m, int group, int column, int half, int width) {
  const int row = kDirection == kUp ? column : column + half * kHalf;
  if (group >= 0) return {0, row, group};
  return kDirection == kUp ? int3{0, ~group * width + row, 0} : int3{bytes_of(~group * width), row, 0};
}

// For the piece's columns from `begin` up to `end`.
template <Direction kDirection>
__device__ void load_panel(const Matmul& m, Ring& ring, const Span<kDirection>& span, int begin, int end) {
  ring.panel_empty().wait(~ring.panels / 2 % 2);
  const uint32_t first = span.group_of(begin), last = span.group_of(end - 1);
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    const Matrix matrix = span.matrices[half];
#pragma unroll
    for (int pass = 0; pass < kHalf / 32; ++pass) {
      const int place = 32 * pass + threadIdx.x % 128 / 4;
      const uint32_t to = ring.panel(m) + (half * kHalf + place) * Panel::kRowBytes;
      Panel::copy(to, matrix.scales_of(span.row(half, place)), first, last);
    }
  }
  ++ring.panels;
}

template <Direction kDirection, class T>
__device__ void load(const Matmul& m, int width) {
  const int thread = threadIdx.x % 128, row = thread / 8, chunk = thread % 8;
  const int tickets = __ldcg(&m.sorted.work->tiles) * m.pieces;
  Ring ring;
  int ticket = blockIdx.x;
  for (int round = 0; ticket < tickets; ++round) {
    const int early = tickets - m.late_tiles * m.pieces, piece = piece_for(m, ticket, early);
    const int4 fields = __ldcg(reinterpret_cast<const int4*>(m.sorted.tiles + piece / m.pieces));
    const Tile tile = {fields.x, fields.y, fields.z, fields.w};
    const int column = piece % m.pieces * (kDirection == kUp ? kHalf : 2 * kHalf);
    const CUtensorMap* maps = tile.group < 0 ? m.shared : m.routed;
    const int3 corner = weights_corner<kDirection>(m, tile.group, column, 0, width);
    const int second_row = weights_corner<kDirection>(m, tile.group, column, 1, width).y;
    const uint64_t policy = tile.alone && tile.units <= m.evicting_units ? kEvictFirst : kEvictNormal;

    const bool late = ticket >= early;
    if (kDirection == kDown && round == 0) {
      // Memory would idle, if this block has to wait.
      if (thread < 2 * kMaxStages && thread / 2 * T::kColumns < m.depth) {
        const int x = corner.x + thread / 2 * T::kWeightRowBytes;
        prefetch_box(maps + thread % 2, {x, thread % 2 ? second_row : corner.y, corner.z});
      }
      if (!late) wait_for_count(&m.sorted.work->past_early, kMultiplyingWarps * gridDim.x);
    }
    if (kDirection == kDown && late) wait_for_inputs(), let_next_start(m.readers);

    // Eight threads copy the same row of every unit. Short of registers, they share out the keeping of its offsets.
    uint32_t offsets[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int source = tile.first_row + (8 * i + chunk) * kUnit + row;
      if (kDirection == kUp && 8 * i + chunk < tile.units) source = __ldcg(m.sorted.token_of_row + source);
      offsets[i] = uint32_t(source) * m.depth * 2;
    }

    const Span<kDirection> span(m, tile.group, column);
    // Drawing the next ticket now hides its latency, but shares out long pieces less evenly.
    const auto draw = [&] { return thread == 0 ? atomicAdd(&m.sorted.work->tickets[kDirection], 1) : 0; };
    const int drawn = T::kStreams ? draw() : 0;
    for (int k = 0, next_panel = 0; k < span.depth; k += T::kColumns, ring.advance(m)) {
      ring.empty().wait(ring.lap ^ 1);
      const uint32_t data = ring.data<T>(m);
      if (thread == 0) {
        if (k == 0) control->pieces[ring.stage] = {tile.first_row, tile.units, column, tile.group, late};
        arrive_expecting(ring.full(), 2 * T::kHalfBytes);
        load_box(data, maps, {corner.x + bytes_of(k), corner.y, corner.z}, ring.full(), policy);
        load_box(data + T::kHalfBytes, maps + 1, {corner.x + bytes_of(k), second_row, corner.z}, ring.full(), policy);
      }
      if (kQuantised && k == next_panel) {
        next_panel = min(k + span.panel_columns(), span.depth);
        load_panel(m, ring, span, k, next_panel);
      }
      const uint32_t to = data + T::kTokensAt + row * kRowBytes + (chunk ^ row % 8) * 16;
#pragma unroll
      for (int unit = 0; unit < T::kUnits; ++unit) {
        if (T::kStreams && unit == tile.units) break;
        const uint32_t offset = __shfl_sync(kAllLanes, offsets[unit / 8], unit % 8, 8) + 2 * k + chunk * 16;
#pragma unroll
        for (int step = 0; step < T::kSteps; ++step) {
          if (unit >= tile.units || (step && k + step * kDepth >= span.depth)) continue;
          copy_async(to + (step * m.tile_units + unit) * kUnitBytes, m.in + offset + step * kRowBytes);
        }
      }
      ring.full().arrive_when_copies_land();
    }

    if (thread == 0) control->tickets[round % 2] = gridDim.x + (T::kStreams ? drawn : draw());
    sync_warpgroup(3);
    ticket = control->tickets[round % 2];
  }

  ring.empty().wait(ring.lap ^ 1);
  if (thread == 0) control->pieces[ring.stage] = {}, ring.full().arrive();
  ring.full().arrive();
  wait_for_copies();
  wait_for_inputs();
}

// Writes a warpgroup's 64 outputs of every token, through shared memory, where they are transposed.
template <int kUnits>
__device__ void store(const Matmul& m, int warpgroup, const float (&values)[8 * kUnits], int first_row, int column) {
  const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  const uint32_t results = shared_address(control) + sizeof(Control) + warpgroup * m.tile_units * kUnitBytes;
  const uint32_t to = results + (lane / 16 * 8 + lane % 8) * kRowBytes + ((2 * warp + lane / 8 % 2) ^ lane % 8) * 16;
  wait_for_stores_to_read();
  sync_warpgroup(1 + warpgroup);
#pragma unroll
  for (int unit = 0; unit < kUnits; ++unit) {
    const float* v = values + 8 * unit;
    store_matrices_transposed(to + unit * kUnitBytes,
                              {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])});
  }
  fence_async_proxy();
  sync_warpgroup(1 + warpgroup);
  if (lane == 0) {
#pragma unroll 1
    for (int unit = warp; unit < kUnits; unit += 4) {
      store_box(&m.out, {2 * (column + 64 * warpgroup), first_row + unit * kUnit, 0}, results + unit * kUnitBytes);
    }
    commit_stores();
  }
  __syncwarp();
}

template <class T, int kSums>
__device__ void add_plain(const Matmul& m, int warpgroup, Ring& ring, float (&first)[kSums], float (&second)[kSums]) {
#pragma unroll 1
  for (int k = 0; k < m.depth; k += kDepth, ring.advance(m)) {
    const Operand data = Operand::swizzled(ring.data<T>(m));
    const Operand weights = data + warpgroup * (T::kHalfBytes / 2), tokens = data + T::kTokensAt;
    ring.full().wait(ring.lap);
    fence_async_proxy();
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < kDepth / 16; ++step) {
      wgmma<2 * kSums>(first, weights.columns(step), tokens.columns(step));
      wgmma<2 * kSums>(second, (weights + T::kHalfBytes).columns(step), tokens.columns(step));
    }
    wgmma_finish();
    if (threadIdx.x % 32 == 0) ring.empty().arrive();
  }
}

template <Direction kDirection, class T, int kSums>
__device__ void add_quantised(const Matmul& m, int warpgroup, Ring& ring, const Piece& piece, float (&first)[kSums],
                              float (&second)[kSums]) {
  const Span<kDirection> span(m, piece.group, piece.column);
  const int place = 64 * warpgroup + warp_index() % 4 * 16 + lane_index() / 4;  // And the one eight after it.
  Panel::Row scales[2][2];
  Run runs[T::kSteps][2][2];
  uint32_t a[2][4][4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int half = i / 2, own = place + i % 2 * 8;
    const RowScales row = span.matrices[half].scales_of(span.row(half, own));
    scales[half][i % 2] = Panel::Row::of(half * kHalf + own, row, span.group_of(0));
  }
  int in_panel = 0;  // The columns before this stage.

  const auto begin_stage = [&] {
    ring.full().wait(ring.lap);
#pragma unroll
    for (int i = 0; i < 4 * T::kSteps; ++i) {
      const int step = i / 4, half = i / 2 % 2;
      const uint32_t group = span.group_of(in_panel + step * kDepth + lane_index() % 4 * 16);
      Run& run = runs[step][half][i % 2];
      run.read<T::kWeightRowBytes>(ring.data<T>(m) + half * T::kHalfBytes, row_at<kDirection>(place + i % 2 * 8), step);
      run.scale = scales[half][i % 2].at(ring.panel(m), group);
    }
    fence_async_proxy();
    unpack_fragments(a[0], runs[0][0]);
  };

  // ptxas would run the products one by one if any were in flight at the end of the loop's body. So, to overlap with
  // them, the next stage is begun inside it. That frees this stage later, which would slow a stream.
  constexpr bool kAhead = !T::kStreams;
  if (kAhead) begin_stage();
#pragma unroll 1
  for (int k = 0; k < span.depth; k += T::kColumns) {
    if (!kAhead) begin_stage();
    const Operand tokens = Operand::swizzled(ring.data<T>(m)) + T::kTokensAt;
#pragma unroll
    for (int i = 0; i < 2 * T::kSteps; ++i) {
      const int step = i / 2, half = i % 2;
      if (step && k + step * kDepth >= span.depth) break;
      if (i > 0) unpack_fragments(a[half], runs[step][half]);
      wgmma_begin(a[half][0], a[half][1], a[half][2], a[half][3]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        wgmma<2 * kSums>(half ? second : first, a[half][j], (tokens + step * m.tile_units * kUnitBytes).columns(j));
      }
      wgmma_commit();
      if (i > 0) wgmma_wait<1>();
    }
    in_panel += T::kColumns;
    const bool last = k + T::kColumns >= span.depth, panel_done = last || in_panel == span.panel_columns();
    ring.panel_empty().arrive_if(panel_done && lane_index() == 0);
    if (panel_done) in_panel = 0, ++ring.panels;
    Barrier& empty = ring.empty();
    ring.advance(m);
    if (kAhead && !last) begin_stage();
    wgmma_wait<0>();
    empty.arrive_if(lane_index() == 0);
  }
}

template <Direction kDirection, class T, int kUnits>
__device__ void multiply_piece(const Matmul& m, int warpgroup, Ring& ring, const Piece& piece) {
  if constexpr (kUnits > 1) {
    if (piece.units < kUnits) return multiply_piece<kDirection, T, kUnits - 1>(m, warpgroup, ring, piece);
  }
  float first[8 * kUnits] = {}, second[8 * kUnits] = {};
  pin(first), pin(second);
  if constexpr (kQuantised) {
    add_quantised<kDirection, T>(m, warpgroup, ring, piece, first, second);
  } else {
    add_plain<T>(m, warpgroup, ring, first, second);
  }
  pin(first), pin(second);
  if (kDirection == kUp) {
#pragma unroll
    for (int i = 0; i < 8 * kUnits; ++i) first[i] = quick_silu(first[i]) * second[i];
  }
  store<kUnits>(m, warpgroup, first, piece.first_row, piece.column);
  if (kDirection == kDown) store<kUnits>(m, warpgroup, second, piece.first_row, piece.column + kHalf);
}

template <Direction kDirection, class T>
__global__ void __launch_bounds__(kMatmulThreads, 1) grouped_matmul(const __grid_constant__ Matmul m, int width) {
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / 128, 0);
  if (threadIdx.x < kMaxStages) {
    control->full[threadIdx.x].init(128 + 1);  // Every loading thread, and TMA.
    control->empty[threadIdx.x].init(kMultiplyingWarps);
    if (kQuantised && threadIdx.x < 2) control->panel_empty[threadIdx.x].init(kMultiplyingWarps);
    fence_async_proxy();
  }
  __syncthreads();
  // The way down starts only after this wait of the way up, so it may read the sorted tiles before its own.
  if (kDirection == kUp) wait_for_inputs(), let_next_start(m.readers);

  if (warpgroup == 2) {
    shrink_registers<kLoadingRegisters>();
    load<kDirection, T>(m, width);
  } else {
    grow_registers<kMultiplyingRegisters>();
    bool early = kDirection == kUp;
    for (Ring ring;;) {
      ring.full().wait(ring.lap);
      // Only the lane that will free the stage reads this, and only that one stores: racecheck follows no other.
      Piece piece = {};
      if (lane_index() == 0) piece = control->pieces[ring.stage];
      const int units = __shfl_sync(kAllLanes, piece.units, 0);
      if (early && (__any_sync(kAllLanes, piece.late) || units == 0)) {
        if (lane_index() == 0) wait_for_stores(), count_when_written(&m.sorted.work->past_early);
        __syncwarp();
        early = false;
      }
      if (units == 0) break;
      const int column = __shfl_sync(kAllLanes, piece.column, 0);
      const int group = __shfl_sync(kAllLanes, piece.group, 0);
      multiply_piece<kDirection, T, T::kUnits>(m, warpgroup, ring, {piece.first_row, units, column, group});
    }
    wait_for_stores();
  }
}

}  // namespace dsv2::experts

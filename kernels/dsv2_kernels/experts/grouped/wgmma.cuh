// Hopper's grouped matmul: persistent blocks that draw pieces of work from a queue.
//
// A piece is 256 rows of one expert's weights times one tile of its tokens. The weights take wgmma's fixed side and the
// tokens its free one, so a tile is as tall as its group needs, from 16 to 208 rows: with few tokens the kernel only
// streams weights, and with many it wastes under 16 rows a group. One warpgroup fills a ring of stages, 64 columns at
// a time: weights by TMA, and tokens by cp.async, which gathers them on the way. Two warpgroups multiply, each 64 rows
// from either half of the piece. On the way up the halves are gate and up, so the activation happens in registers.
#pragma once

#include "../../cuda/wgmma.cuh"
#include "call.cuh"

namespace dsv2::experts {

constexpr int kDepth = 64, kRowBytes = 2 * kDepth;
constexpr int kHalf = 128, kHalfBytes = kHalf * kRowBytes;
constexpr int kUnitBytes = kUnit * kRowBytes;
constexpr int kMaxUnits = 13;  // 208 accumulators a thread, of 240 registers.
constexpr int kMaxStages = 6;
constexpr int kMatmulThreads = 3 * 128;

struct Matmul {
  CUtensorMap routed[2], shared[2];  // The weights of each half.
  CUtensorMap out;
  const char* in;
  Sorted sorted;
  int depth, pieces;  // The inputs of a row, and the pieces of work in a tile.
  int tile_units, stages;
};

// What a stage that begins a piece tells the multiplying warpgroups. No units: the queue is empty.
struct __align__(16) Piece {
  int first_row, units, column;
};

// Shared memory holds this, then each multiplying warpgroup's results, then the stages.
struct __align__(1024) Control {
  Barrier full[kMaxStages], empty[kMaxStages];
  Piece pieces[kMaxStages];
  int tickets[2];
};

__host__ __device__ constexpr int stage_bytes(int tile_units) { return 2 * kHalfBytes + tile_units * kUnitBytes; }
__host__ __device__ constexpr int stages_offset(int tile_units) {
  return sizeof(Control) + 2 * tile_units * kUnitBytes;
}

extern __shared__ Control control[];

// A place in the ring of stages.
struct Ring {
  int stage = 0;
  uint32_t lap = 0;

  __device__ Barrier& full() const { return control->full[stage]; }
  __device__ Barrier& empty() const { return control->empty[stage]; }
  __device__ uint32_t data(const Matmul& m) const {
    return shared_address(control) + stages_offset(m.tile_units) + stage * stage_bytes(m.tile_units);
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
  return kDirection == kUp ? int3{0, ~group * width + row, 0} : int3{~group * width, row, 0};
}

template <Direction kDirection>
__device__ void load(const Matmul& m, int width) {
  const int thread = threadIdx.x % 128, row = thread / 8, chunk = thread % 8;
  const int tickets = __ldcg(&m.sorted.work->tiles) * m.pieces;
  Ring ring;
  int ticket = blockIdx.x;
  for (int round = 0; ticket < tickets; ++round) {
    const int4 fields = __ldcg(reinterpret_cast<const int4*>(m.sorted.tiles + ticket / m.pieces));
    const Tile tile = {fields.x, fields.y, fields.z};
    const int column = ticket % m.pieces * (kDirection == kUp ? kHalf : 2 * kHalf);
    const CUtensorMap* maps = tile.group < 0 ? m.shared : m.routed;
    const int3 corner = weights_corner<kDirection>(m, tile.group, column, 0, width);
    const int second_row = weights_corner<kDirection>(m, tile.group, column, 1, width).y;
    // A short tile is its expert's only one, so its weights will not be wanted again.
    const uint64_t policy = 2 * tile.units < m.tile_units ? kEvictFirst : kEvictNormal;

    if (kDirection == kDown && round == 0) {
      // Memory would idle while the last blocks of the way up finish.
      if (thread < 2 * kMaxStages && thread / 2 * kDepth < m.depth) {
        prefetch_box(maps + thread % 2, {corner.x + thread / 2 * kDepth, thread % 2 ? second_row : corner.y, corner.z});
      }
      wait_for_inputs();
      let_next_start(kLaterKernelsOfThisCall);
    }

    // Eight threads copy the same row of every unit. Short of registers, they share out the keeping of its offsets.
    uint32_t offsets[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int source = tile.first_row + (8 * i + chunk) * kUnit + row;
      if (kDirection == kUp && 8 * i + chunk < tile.units) source = __ldcg(m.sorted.token_of_row + source);
      offsets[i] = uint32_t(source) * m.depth * 2;
    }

    for (int k = 0; k < m.depth; k += kDepth, ring.advance(m)) {
      ring.empty().wait(ring.lap ^ 1);
      const uint32_t data = ring.data(m);
      if (thread == 0) {
        if (k == 0) control->pieces[ring.stage] = {tile.first_row, tile.units, column};
        arrive_expecting(ring.full(), 2 * kHalfBytes);
        load_box(data, maps, {corner.x + k, corner.y, corner.z}, ring.full(), policy);
        load_box(data + kHalfBytes, maps + 1, {corner.x + k, second_row, corner.z}, ring.full(), policy);
      }
      const uint32_t to = data + 2 * kHalfBytes + row * kRowBytes + (chunk ^ row % 8) * 16;
#pragma unroll
      for (int unit = 0; unit < kMaxUnits; ++unit) {
        const uint32_t offset = __shfl_sync(kAllLanes, offsets[unit / 8], unit % 8, 8) + 2 * k + chunk * 16;
        if (unit < tile.units) copy_async(to + unit * kUnitBytes, m.in + offset);
      }
      ring.full().arrive_when_copies_land();
    }

    if (thread == 0) control->tickets[round % 2] = gridDim.x + atomicAdd(&m.sorted.work->tickets[kDirection], 1);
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
      store_box(&m.out, {column + 64 * warpgroup, first_row + unit * kUnit, 0}, results + unit * kUnitBytes);
    }
    commit_stores();
  }
  __syncwarp();
}

template <Direction kDirection, int kUnits>
__device__ void multiply_piece(const Matmul& m, int warpgroup, Ring& ring, const Piece& piece) {
  if constexpr (kUnits > 1) {
    if (piece.units < kUnits) return multiply_piece<kDirection, kUnits - 1>(m, warpgroup, ring, piece);
  }
  float first[8 * kUnits] = {}, second[8 * kUnits] = {};
  pin(first), pin(second);
#pragma unroll 1
  for (int k = 0; k < m.depth; k += kDepth, ring.advance(m)) {
    const Operand data = Operand::swizzled(ring.data(m));
    const Operand weights = data + warpgroup * (kHalfBytes / 2), tokens = data + 2 * kHalfBytes;
    ring.full().wait(ring.lap);
    fence_async_proxy();
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < kDepth / 16; ++step) {
      wgmma<kUnits * kUnit>(first, weights.columns(step), tokens.columns(step));
      wgmma<kUnits * kUnit>(second, (weights + kHalfBytes).columns(step), tokens.columns(step));
    }
    wgmma_finish();
    if (threadIdx.x % 32 == 0) ring.empty().arrive();
  }
  pin(first), pin(second);
  if (kDirection == kUp) {
#pragma unroll
    for (int i = 0; i < 8 * kUnits; ++i) first[i] = quick_silu(first[i]) * second[i];
  }
  store<kUnits>(m, warpgroup, first, piece.first_row, piece.column);
  if (kDirection == kDown) store<kUnits>(m, warpgroup, second, piece.first_row, piece.column + kHalf);
}

template <Direction kDirection>
__global__ void __launch_bounds__(kMatmulThreads, 1) grouped_matmul(const __grid_constant__ Matmul m, int width) {
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / 128, 0);
  if (threadIdx.x < kMaxStages) {
    control->full[threadIdx.x].init(128 + 1);  // Every loading thread, and TMA.
    control->empty[threadIdx.x].init(8);       // Every multiplying warp.
    fence_async_proxy();
  }
  __syncthreads();
  // The way down starts only after this wait of the way up, so it may read the sorted tiles before its own.
  if (kDirection == kUp) wait_for_inputs(), let_next_start(kLaterKernelsOfThisCall);

  if (warpgroup == 2) {
    shrink_registers<24>();
    load<kDirection>(m, width);
  } else {
    grow_registers<240>();
    for (Ring ring;;) {
      ring.full().wait(ring.lap);
      const Piece piece = control->pieces[ring.stage];
      const int units = __shfl_sync(kAllLanes, piece.units, 0);
      if (units == 0) break;
      multiply_piece<kDirection, kMaxUnits>(m, warpgroup, ring, {piece.first_row, units, piece.column});
    }
    wait_for_stores();
  }
}

}  // namespace dsv2::experts

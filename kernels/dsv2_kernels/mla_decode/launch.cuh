// The host's side: from XLA's buffers to launches. Attention and the merge are separate custom calls, because XLA lets
// only the first kernel of a call start while the one before it still runs.
#pragma once

#include <algorithm>

#include "merge.cuh"

namespace dsv2::mla {

using Input = ffi::AnyBuffer;
using Output = ffi::Result<ffi::AnyBuffer>;

template <class Tiling>
ffi::Error launch_attention(Queue& queue, void (*kernel)(Problem), unsigned threads, unsigned shared_bytes,
                            const Problem& p) {
  static_assert(Tiling::kHeads == PYTHON_BLOCK_HEADS && Tiling::kRows == PYTHON_TILE_ROWS);
  // The blocks that read the same rows for different heads are neighbours, so the second read finds them in L2.
  return queue.launch(kernel, {dim3(ceil_div(p.heads, Tiling::kHeads), p.workers), threads, shared_bytes}, p);
}

inline Problem with_results(Readers readers, Input out, Input part_out, Input part_lse, Input sharing) {
  Problem p{};
  p.readers = readers;
  p.out = data<Elem>(out);
  p.part_out = data<float>(part_out);
  p.part_lse = data<float>(part_lse);
  p.sharing = data<Sharing>(sharing);
  p.batch = size(out, 0);
  p.heads = size(out, 1);
  p.latent = size(out, 2);
  p.workers = size(sharing, 0) / 2;
  return p;
}

// `lengths` is one array for paged attention and none for sparse attention.
template <ffi::Error launch(Queue&, const Problem&)>
ffi::Error attend(Queue queue, Input q, Input pages, Input table, ffi::RemainingArgs lengths, Output out,
                  Output part_out, Output part_lse, Output sharing, float scale, int32_t stages, bool split) {
  const bool paged = !lengths.empty();
  Problem p = with_results(queue.readers, *out, *part_out, *part_lse, *sharing);
  p.q = data<Elem>(q);
  p.pages = data<char>(pages);
  p.table = data<int>(table);
  p.lengths = Optionals(lengths).next<int>(paged);
  p.table_width = size(table, 1);
  p.page_count = size(pages, 0) * (paged ? 1 : size(pages, 1));
  p.page_shift = paged ? __builtin_ctz(size(pages, 1)) : 0;
  p.capacity = std::min(int64_t{p.table_width} << p.page_shift, int64_t{1} << 30);
  p.stages = stages;
  p.split = split;
  p.scale = scale * M_LOG2E;
  return launch(queue, p);
}

// `out` is the attention kernel's own output, of which this fills in the shared sequences.
inline ffi::Error merge(Queue queue, Input, Input part_out, Input part_lse, Input sharing, Output out, int32_t blocks) {
  const Problem p = with_results(queue.readers, *out, part_out, part_lse, sharing);
  return queue.launch(p.latent == 512 ? merge_parts<512> : merge_parts<192>, {dim3(blocks, p.workers), kMergeThreads},
                      p);
}

}  // namespace dsv2::mla

// clang-format off
#define DSV2_ATTENTION_HANDLER(symbol, launch)                                        \
  DSV2_HANDLER(symbol, attend<launch>,                                                \
               .Arg<Input>().Arg<Input>().Arg<Input>().RemainingArgs()                \
               .Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>()                           \
               .Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>()                           \
               .Attr<float>("scale").Attr<int32_t>("stages").Attr<bool>("split"))

#define DSV2_MERGE_HANDLER(symbol)                                                    \
  DSV2_HANDLER(symbol, merge,                                                         \
               .Arg<Input>().Arg<Input>().Arg<Input>().Arg<Input>().Ret<ffi::AnyBuffer>().Attr<int32_t>("blocks"))
// clang-format on

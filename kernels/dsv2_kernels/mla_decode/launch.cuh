// The host's side: from XLA's buffers to a launch of an attention kernel and of the merge that follows it.
#pragma once

#include <algorithm>

#include "merge.cuh"

namespace dsv2::mla {

template <class Tiling>
ffi::Error launch_attention(Queue& queue, void (*kernel)(Problem), unsigned threads, unsigned shared_bytes,
                            const Problem& p) {
  // The blocks that read the same rows for different heads are neighbours, so the second read finds them in L2.
  DSV2_TRY(queue.launch(kernel, {dim3(ceil_div(p.heads, Tiling::kHeads), p.workers), threads, shared_bytes}, p));
  if (!p.split) return ffi::Error::Success();
  // After a short kernel the merge keeps to one block a multiprocessor, which leaves room for later kernels to start.
  const int blocks = p.batch * p.heads <= 128 && Tiling::kHeads == 16 ? 1 : 4 * ceil_div(p.heads, Tiling::kHeads);
  return queue.launch(merge_parts<Tiling::kLatent>, {dim3(blocks, p.workers), kMergeThreads}, p);
}

using Input = ffi::AnyBuffer;
using Output = ffi::Result<ffi::AnyBuffer>;
using Run = ffi::Error(Queue&, const Problem&);

// `lengths` is one array for paged attention and none for sparse attention.
template <Run run>
ffi::Error attend(Queue queue, Input q, Input pages, Input table, ffi::RemainingArgs lengths, Output out,
                  Output part_out, Output part_lse, Output sharing, float scale, int32_t stages) {
  const bool paged = !lengths.empty();
  Problem p{};
  p.q = data<bf16>(q);
  p.pages = data<bf16>(pages);
  p.table = data<int>(table);
  p.lengths = Optionals(lengths).next<int>(paged);
  p.out = data<bf16>(out);
  p.part_out = data<float>(part_out);
  p.part_lse = data<float>(part_lse);
  p.sharing = data<Sharing>(sharing);
  p.batch = size(q, 0);
  p.heads = size(q, 1);
  p.latent = size(*out, 2);
  p.table_width = size(table, 1);
  p.page_count = size(pages, 0) * (paged ? 1 : size(pages, 1));
  p.page_shift = paged ? __builtin_ctz(size(pages, 1)) : 0;
  p.capacity = std::min(int64_t{p.table_width} << p.page_shift, int64_t{1} << 30);
  p.workers = size(*sharing, 0) / 2;
  p.stages = stages;
  // Dealing many sparse queries in turn evens out a prompt whose first tokens have few slots, and needs no merge.
  p.split = paged || p.batch < 8 * p.workers;
  p.scale = scale * M_LOG2E;
  return run(queue, p);
}

}  // namespace dsv2::mla

#define DSV2_ATTENTION_HANDLER(symbol, run)      \
  DSV2_HANDLER(symbol, attend<run>,              \
               .Arg<ffi::AnyBuffer>()            \
                   .Arg<ffi::AnyBuffer>()        \
                   .Arg<ffi::AnyBuffer>()        \
                   .RemainingArgs()              \
                   .Ret<ffi::AnyBuffer>()        \
                   .Ret<ffi::AnyBuffer>()        \
                   .Ret<ffi::AnyBuffer>()        \
                   .Ret<ffi::AnyBuffer>()        \
                   .Attr<float>("scale")         \
                   .Attr<int32_t>("stages"))

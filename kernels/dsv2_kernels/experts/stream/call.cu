// The host's side: plan, gate and up, down, combine. Each is a call of its own, so that each starts early.
#include "../../cuda/settled.cuh"
#include "combine.cuh"
#include "matmul.cuh"

namespace dsv2::experts {

using In = ffi::AnyBuffer;
using Out = ffi::Result<ffi::AnyBuffer>;

Choices choices_of(In ids, int experts) { return {data<int>(ids), size(ids, 0), size(ids, 1), experts}; }

ffi::Error plan(Queue queue, In ids, Out plan, int32_t experts) {
  return queue.launch(make_plan, {dim3(1), kMostGroups}, choices_of(ids, experts), data<Plan>(plan), queue.readers);
}

// The plan is an operand and also a result, in one buffer. The weights are the routed ones, then the shared ones.
template <Direction kDirection>
ffi::Error matmul(Queue queue, In, In in, ffi::RemainingArgs weights, Out plan, Out out, int blocks, int settled) {
  constexpr int kMatrices = kDirection == kUp ? 2 : 1;
  Optionals rest(weights);
  Matmul m = {{}, {}, data<Plan>(plan), size(*out, 1), data<Elem>(in), data<Elem>(out), queue.readers};
  m.settled = kDirection == kDown && all_settled(settled, 2, weights.size());
  for (int i = 0; i < kMatrices; ++i) m.routed[i] = Matrix::next(rest);
  for (int i = 0; i < kMatrices; ++i) m.shared[i] = Matrix::next(rest, kSlices);
  const Shape shape = {dim3(blocks), Layout<kDirection>::kThreads, sizeof(Shared<kDirection>)};
  return queue.launch(stream_matmul<kDirection>, shape, m);
}

ffi::Error combine(Queue queue, In rows, In ids, In weights, ffi::RemainingArgs operands, Out out, int32_t experts) {
  const Choices choices = choices_of(ids, experts);
  const uint2* residual = Optionals(operands).next<uint2>(!operands.empty());
  const Combine c = {choices, data<float>(weights), data<uint2>(rows), residual, data<uint2>(out), queue.readers};
  return queue.launch(combine_terms, {dim3(choices.tokens, ceil_div(kChunks, kCombineThreads)), kCombineThreads}, c);
}

#define DSV2_MATMUL_OPERANDS \
  .Arg<In>().Arg<In>().RemainingArgs().Ret<In>().Ret<In>().Attr<int>("blocks").Attr<int>("settled")
DSV2_HANDLER(StreamExpertsPlan, plan, .Arg<In>().Ret<In>().Attr<int32_t>("experts"));
DSV2_HANDLER(StreamExpertsUp, matmul<kUp>, DSV2_MATMUL_OPERANDS);
DSV2_HANDLER(StreamExpertsDown, matmul<kDown>, DSV2_MATMUL_OPERANDS);
DSV2_HANDLER(StreamExpertsCombine, combine,
             .Arg<In>().Arg<In>().Arg<In>().RemainingArgs().Ret<In>().Attr<int32_t>("experts"));

}  // namespace dsv2::experts

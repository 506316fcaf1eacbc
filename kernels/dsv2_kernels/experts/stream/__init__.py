"""`experts` for a batch of decoding sequences on Hopper, as a plan, two streams of weights and a weighted sum.

`plan.cuh` shares out the work, and `matmul.cuh` has the tiling.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from dsv2_kernels.cuda import custom_call, handler, refusal, sms, weight_flags
from dsv2_kernels.cuda.weights import STEP, WIDEST
from dsv2_kernels.experts import loader, xla
from dsv2_kernels.experts.reference import Mlp, Signature
from dsv2_kernels.experts.reference import examples as shared_examples
from dsv2_kernels.quantised import Weight
from dsv2_kernels.tokens import MANY
from dsv2_platforms import Candidate, Requires, Sm, Target

MOST_CHOICES = 2048  # Of all tokens.
MOST_GROUPS = 512  # Experts, and slices of the shared MLP.
MOST_SLICES = 4
MOST_EXPERTS = MOST_GROUPS - MOST_SLICES
PLAN_BYTES = 11 << 10
SHARED_MEMORY = 227 * 1024
# What a block's multiplying warps can share out: twelve take 128 columns each, or eight take 256.
WIDTHS = (*range(128, 12 * 128 + 1, 128), 7 * 256, 8 * 256)


def most_tokens(quantised: bool) -> int:
    """Beyond these, wgmma is quicker: its tiles are taller, so it reads fewer weights twice."""
    return MANY if quantised else MANY // 2


def _slices(signature: Signature) -> int:
    """How many experts the shared MLP is served as: none, if it is left to XLA."""
    return 0 if len(loader.formats_read(signature)) == 3 else signature.shared_width // signature.width


def _group(signature: Signature) -> int:
    return max((format.group for format in loader.formats_read(signature) if format), default=WIDEST)


def accepts(signature: Signature) -> str | None:
    tokens = most_tokens(bool(signature.formats and signature.formats[0]))
    if reason := refusal(signature.dtype, signature.max_tokens, tokens) or loader.refusal(signature):
        return reason
    hidden, width, shared_width = signature.hidden, signature.width, signature.shared_width
    if hidden not in WIDTHS or width not in WIDTHS:
        return f"needs widths that are multiples of 128 up to 1,536 or of 256 up to 2,048, not {hidden} and {width}"
    if shared_width % width or shared_width > MOST_SLICES * width:
        return f"needs a shared MLP as wide as up to {MOST_SLICES} whole experts, not {shared_width} beside {width}"
    if signature.top_k * tokens > MOST_CHOICES:
        return f"serves at most {MOST_CHOICES // tokens} experts a token"
    inputs = hidden, hidden, width, hidden, hidden, shared_width
    for format, columns in zip(loader.formats_read(signature), inputs, strict=False):
        if format and (format.rows, format.group) != (1, min(_group(signature), columns)):
            return "needs scales for each row, and for groups of one size"
        if format and format.zeros and format.codes == "int8" and columns // format.group % 2:
            return "needs an even number of zero points in a row of int8"  # Eight rows' are copied in units of 16.
    return None


def flags(signature: Signature) -> tuple[str, ...]:
    widths = f"-DDSV2_HIDDEN={signature.hidden}", f"-DDSV2_EXPERT_WIDTH={signature.width}"
    return *weight_flags(signature), *widths, f"-DDSV2_SLICES={_slices(signature)}", f"-DDSV2_GROUP={_group(signature)}"


def run(
    target: Target,
    signature: Signature,
    x: Array,
    ids: Array,
    weights: Array,
    gate: Weight,
    up: Weight,
    down: Weight,
    shared: Mlp | None,
    residual: Array | None,
) -> Float[Array, "tokens hidden"]:
    slices, experts = _slices(signature), np.int32(len(gate))
    if experts > MOST_EXPERTS:  # The entry point steers batches away, but the count is not in the signature.
        return xla.run(target, signature, x, ids, weights, gate, up, down, shared, residual)
    signature, shared, residual = loader.without_unlike_shared(signature, x, shared, residual)

    plan = handler(target, "StreamExpertsPlan", jax.ShapeDtypeStruct((PLAN_BYTES,), np.uint8))(ids, experts=experts)
    rows = x
    for symbol, width, matrices in (
        ("StreamExpertsUp", signature.width, (gate, up, shared and shared[:2])),
        ("StreamExpertsDown", signature.hidden, (down, shared and shared[2])),
    ):
        results = [plan, jax.ShapeDtypeStruct((len(x), signature.top_k + slices, width), x.dtype)]
        matmul = handler(target, symbol, results, input_output_aliases={0: 0})  # It draws tickets from the plan.
        plan, rows = matmul(*jax.tree.leaves((plan, rows, matrices)), blocks=np.int32(sms(target)), settled=np.int32(0))
    combine = handler(target, "StreamExpertsCombine", jax.ShapeDtypeStruct(x.shape, x.dtype))
    return combine(*jax.tree.leaves((rows, ids, weights, residual)), experts=experts)


def examples(signature: Signature) -> list[tuple[Any, ...]]:
    """Lopsided choices, and tiles of one to four runs of tokens, since each has its own instructions."""
    lopsided = shared_examples(replace(signature, max_tokens=83))[1]
    x, ids, *rest = lopsided
    heights = np.repeat(np.arange(4, dtype=np.int32), [3, 12, 21, 30])
    spread = np.random.default_rng(0).permutation(np.pad(heights, (0, ids.size - len(heights)), constant_values=-1))
    return [(x, spread.reshape(ids.shape), *rest), lopsided]


CANDIDATE = Candidate(
    "cuda_stream",
    run,
    Requires(platforms=("cuda",), exact_sm=Sm(9, 0)),
    accepts,
    shared_memory=lambda signature: SHARED_MEMORY,
    custom_call=custom_call(
        Path(__file__).with_name("call.cu"),
        "StreamExpertsPlan",
        "StreamExpertsUp",
        "StreamExpertsDown",
        "StreamExpertsCombine",
        MOST_TOKENS=MANY,
        MOST_CHOICES=MOST_CHOICES,
        MOST_GROUPS=MOST_GROUPS,
        SHARED_MEMORY=SHARED_MEMORY,
        PLAN_BYTES=PLAN_BYTES,
        STEP=STEP,
    ),
    examples=examples,
    flags=flags,
)

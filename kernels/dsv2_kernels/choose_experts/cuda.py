"""`choose_experts` as one CUDA launch; cuda.cu has the tiling."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dsv2_kernels.choose_experts.reference import Choice, Signature
from dsv2_kernels.cuda import AMPERE_OR_LATER, refusal
from dsv2_kernels.tokens import MANY
from dsv2_platforms import Candidate, CustomCall, Target

MOST_EXPERTS = 384
LANES = 32  # A warp holds one choice, or one group, in each lane.


def accepts(signature: Signature) -> str | None:
    if reason := refusal(signature.dtype, signature.max_tokens, MANY, width=signature.width):
        return reason
    if signature.weight_dtype != "bfloat16":
        return f"needs a bfloat16 router, not {signature.weight_dtype}"
    if signature.experts > MOST_EXPERTS or max(signature.rule.top_k, signature.rule.groups) > LANES:
        return f"serves at most {MOST_EXPERTS} experts, {LANES} groups and {LANES} choices"
    return None


def shared_memory(signature: Signature) -> int:
    """Eight padded tokens and the norm's weight, then chunks of the router, logits and partial sums."""
    return 9 * (signature.width + 32) * 2 + 50 * 1024


def run(
    target: Target,
    signature: Signature,
    x: Array,
    weight: Array,
    bias: Array | None,
    norm: Array | None,
    live: Array | None,
) -> Choice:
    rule = signature.rule
    results = [
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        jax.ShapeDtypeStruct((len(x), rule.top_k), jnp.int32),
        jax.ShapeDtypeStruct((len(x), rule.top_k), jnp.float32),
    ]
    normed, ids, weights = jax.ffi.ffi_call(target.ffi("ChooseExperts"), results)(
        *jax.tree.leaves((x, weight, norm, bias, live)),
        norm=norm is not None,
        bias=signature.bias,
        live=signature.live,
        eps=np.float32(signature.eps or 0),
        groups=np.int32(rule.groups),
        top_groups=np.int32(rule.top_groups),
        sigmoid=rule.scoring == "sigmoid",
        renormalise=rule.renormalise,
        scale=np.float32(rule.scale),
    )
    return normed, ids, weights


CANDIDATE = Candidate(
    "cuda",
    run,
    AMPERE_OR_LATER,
    accepts,
    shared_memory,
    CustomCall(Path(__file__).with_suffix(".cu"), ("ChooseExperts",)),
)

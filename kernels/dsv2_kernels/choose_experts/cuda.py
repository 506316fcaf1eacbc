"""`choose_experts` in CUDA; cuda.cu and prompt.cuh have the tilings."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dsv2_kernels.choose_experts.reference import Choice, Signature, router_input
from dsv2_kernels.choose_experts.reference import examples as shared_examples
from dsv2_kernels.cuda import (
    AMPERE_OR_LATER,
    SKINNY_SIZES,
    custom_call,
    dtype_flags,
    handler,
    needs_16_bits,
    needs_whole_steps,
)
from dsv2_kernels.formulas import matmul
from dsv2_kernels.tokens import FEW
from dsv2_platforms import Candidate, Target

MOST_EXPERTS = 384
LANES = 32  # A warp holds one choice, or one group, in each lane.
PADDING = 32  # Values between rows in shared memory.
OTHER_BYTES = 50 * 1024  # Of shared memory: chunks of the router, logits and partial sums.
SMALL_EXPERTS, SMALL_WIDTH = 64, 2048  # The largest router that prompt.cuh serves.
PROMPT_TOKENS, PROMPT_BYTES = 16, 73 * 1024  # Of one of its blocks.


def accepts(signature: Signature) -> str | None:
    if reason := needs_16_bits(signature.dtype) or needs_whole_steps(width=signature.width):
        return reason
    if signature.weight_dtype != signature.dtype:
        return f"needs a {signature.dtype} router, not {signature.weight_dtype}"
    if signature.experts > MOST_EXPERTS or max(signature.rule.top_k, signature.rule.groups) > LANES:
        return f"serves at most {MOST_EXPERTS} experts, {LANES} groups and {LANES} choices"
    return None


def _fuses_a_prompt(signature: Signature) -> bool:
    small = signature.experts <= SMALL_EXPERTS and signature.width <= SMALL_WIDTH and not signature.rule.limits_groups
    return signature.max_tokens is None and small


def shared_memory(signature: Signature, block_tokens: int = 1) -> int:
    """A block's padded tokens and the norm's weight come on top of a fixed part."""
    if _fuses_a_prompt(signature):
        return PROMPT_BYTES
    return (block_tokens + 1) * (signature.width + PADDING) * 2 + OTHER_BYTES


def examples(signature: Signature) -> list[tuple[Any, ...]]:
    """A block with one, two or up to four tokens shares its warps among them, in a different way for each."""
    shared = shared_examples(signature)
    if signature.max_tokens is None:
        return shared
    x, weight, bias, norm, live = shared[0]
    counts = [count + (0 if signature.max_tokens == FEW else FEW) for count in (1, 2, 4)]
    return shared + [(x[:count], weight, bias, norm, None if live is None else live[:count]) for count in counts]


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
    choices = [jax.ShapeDtypeStruct((len(x), rule.top_k), dtype) for dtype in (jnp.int32, jnp.float32)]
    picking = {
        "bias": signature.bias,
        "live": signature.live,
        "groups": np.int32(rule.groups),
        "top_groups": np.int32(rule.top_groups),
        "sigmoid": rule.scoring == "sigmoid",
        "renormalise": rule.renormalise,
        "scale": np.float32(rule.scale),
    }
    if signature.max_tokens is None and not (_fuses_a_prompt(signature) and len(x)):  # Here cuBLAS multiplies best.
        normed = router_input(signature, x, norm)
        if not len(x):
            return normed, jnp.zeros_like(choices[0]), jnp.zeros_like(choices[1])
        operands = jax.tree.leaves((matmul(normed, weight, jnp.float32), bias, live))
        ids, weights = handler(target, "PickExperts", choices)(*operands, **picking)
        return normed, ids, weights

    logits = jax.ShapeDtypeStruct((len(x), signature.experts), jnp.float32)  # For a card with no clusters.
    room = target.device.shared_memory or 0
    block_tokens = next((count for count in (FEW, 4, 2) if shared_memory(signature, count) <= room), 1)
    if _fuses_a_prompt(signature):
        block_tokens, logits = PROMPT_TOKENS, logits.update(shape=(1,))
    normed, ids, weights, _ = handler(
        target, "ChooseExperts", [jax.ShapeDtypeStruct(x.shape, x.dtype), *choices, logits]
    )(
        *jax.tree.leaves((x, weight, norm, bias, live)),
        norm=norm is not None,
        eps=np.float32(signature.eps or 0),
        block_tokens=np.int32(block_tokens),
        **picking,
    )
    return normed, ids, weights


CANDIDATE = Candidate(
    "cuda",
    run,
    AMPERE_OR_LATER,
    accepts,
    shared_memory,
    custom_call(
        Path(__file__).with_suffix(".cu"),
        "ChooseExperts",
        "PickExperts",
        MOST_EXPERTS=MOST_EXPERTS,
        PADDING=PADDING,
        OTHER_BYTES=OTHER_BYTES,
        SMALL_EXPERTS=SMALL_EXPERTS,
        SMALL_WIDTH=SMALL_WIDTH,
        PROMPT_TOKENS=PROMPT_TOKENS,
        PROMPT_BYTES=PROMPT_BYTES,
        **SKINNY_SIZES,
    ),
    examples,
    flags=dtype_flags,
)

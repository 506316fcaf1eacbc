"""What `choose_experts` computes, and the small inputs on which its candidates are tried."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from dsv2_kernels.choose_experts.rule import RouterRule
from dsv2_kernels.formulas import matmul, rms_norm
from dsv2_kernels.tokens import example_tokens

type Choice = tuple[Float[Array, "tokens width"], Int[Array, "tokens top_k"], Float[Array, "tokens top_k"]]


@dataclass(frozen=True)
class Signature:
    dtype: str
    weight_dtype: str
    width: int
    experts: int
    rule: RouterRule
    bias: bool
    eps: float | None  # None: no norm.
    live: bool
    max_tokens: int | None


def router_input(signature: Signature, x: Float[Array, "tokens width"], norm: Array | None) -> Array:
    """The normed tokens, really rounded: XLA may otherwise skip the rounding, and decide near ties differently."""
    if norm is None or signature.eps is None:
        return x
    info = jnp.finfo(x.dtype)
    normed = rms_norm(x.astype(jnp.float32), norm, signature.eps)
    return jax.lax.reduce_precision(normed, info.nexp, info.nmant).astype(x.dtype)


def reference(
    signature: Signature,
    x: Float[Array, "tokens width"],
    weight: Float[Array, "experts width"],
    bias: Float[Array, " experts"] | None,
    norm: Float[Array, " width"] | None,
    live: Bool[Array, " tokens"] | None,
) -> Choice:
    rule = signature.rule
    x = router_input(signature, x, norm)
    logits = matmul(x.astype(jnp.float32), weight.astype(jnp.float32))
    scores = jax.nn.softmax(logits) if rule.scoring == "softmax" else jax.nn.sigmoid(logits)
    merit = scores if bias is None else scores + bias
    if rule.limits_groups:
        grouped = merit.reshape(len(x), rule.groups, -1)
        group_merit = jax.lax.top_k(grouped, 1 if rule.scoring == "softmax" else 2)[0].sum(-1)
        kept = jax.nn.one_hot(jax.lax.top_k(group_merit, rule.top_groups)[1], rule.groups, dtype=bool).any(1)
        merit = jnp.where(kept[:, :, None], grouped, -jnp.inf).reshape(merit.shape)
    ids = jax.lax.top_k(merit, rule.top_k)[1]
    weights = jnp.take_along_axis(scores, ids, axis=1)
    if rule.renormalise:
        weights /= weights.sum(-1, keepdims=True) + 1e-20
    return x, ids if live is None else jnp.where(live[:, None], ids, -1), weights * rule.scale


def examples(signature: Signature) -> list[tuple[Any, ...]]:
    """A random router, and one of zeros: where all experts tie, the first win."""
    rng = np.random.default_rng(0)
    tokens, width, experts = example_tokens(signature.max_tokens), signature.width, signature.experts
    x = rng.normal(0, 3, (tokens, width)).astype(signature.dtype)
    weight = rng.normal(0, (width if signature.eps is not None else 9 * width) ** -0.5, (experts, width))
    bias = rng.normal(0, 0.1, experts).astype(np.float32) if signature.bias else None
    norm = rng.uniform(0.5, 1.5, width).astype(signature.dtype) if signature.eps is not None else None
    live = np.arange(tokens) % 4 != 2 if signature.live else None
    return [(x, router.astype(signature.weight_dtype), bias, norm, live) for router in (weight, 0 * weight)]

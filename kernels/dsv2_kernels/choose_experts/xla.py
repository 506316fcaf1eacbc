"""The portable router. It ranks by comparing all pairs, which fuses into one pass where k argmaxes do not."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dsv2_kernels.choose_experts.reference import Choice, Signature, router_input
from dsv2_kernels.formulas import matmul
from dsv2_platforms import Candidate, Target


def _ranks(values: Float[Array, "... n"]) -> Int[Array, "... n"]:
    """0 for the largest; of equals, the earlier comes first."""
    index = jnp.arange(values.shape[-1])
    mine, other = values[..., :, None], values[..., None, :]
    return jnp.where(index < index[:, None], other >= mine, other > mine).sum(-1)


def run(
    target: Target,
    signature: Signature,
    x: Float[Array, "tokens width"],
    weight: Float[Array, "experts width"],
    bias: Float[Array, " experts"] | None,
    norm: Float[Array, " width"] | None,
    live: Bool[Array, " tokens"] | None,
) -> Choice:
    rule = signature.rule
    x = router_input(signature, x, norm)
    logits = matmul(x, weight, jnp.float32)
    scores = jax.nn.softmax(logits) if rule.scoring == "softmax" else jax.nn.sigmoid(logits)
    merit = scores if bias is None else scores + bias
    if rule.limits_groups:
        grouped = merit.reshape(len(x), rule.groups, signature.experts // rule.groups)
        group_merit = jnp.where(_ranks(grouped) < (1 if rule.scoring == "softmax" else 2), grouped, 0).sum(-1)
        kept = _ranks(group_merit) < rule.top_groups
        merit = jnp.where(kept[:, :, None], grouped, -jnp.inf).reshape(merit.shape)
    if target.device.platform == "cuda":  # For a prefill's many tokens, its sort takes half the time of the pairs.
        ids = jax.lax.top_k(merit, rule.top_k)[1]
        weights = jnp.take_along_axis(scores, ids, axis=1)
    else:
        chosen = _ranks(merit)[:, None, :] == jnp.arange(rule.top_k)[:, None]
        ids = jnp.where(chosen, jnp.arange(signature.experts, dtype=jnp.int32), 0).max(-1)
        weights = jnp.where(chosen, scores[:, None, :], 0).sum(-1)
    if rule.renormalise:
        weights /= weights.sum(-1, keepdims=True) + 1e-20
    return x, ids if live is None else jnp.where(live[:, None], ids, -1), weights * rule.scale


CANDIDATE = Candidate[Signature]("xla", run)

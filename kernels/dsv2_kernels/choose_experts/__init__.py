"""The router of a mixture of experts, with the norm before it."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from dsv2_kernels.choose_experts import cuda, resident, xla
from dsv2_kernels.choose_experts.reference import Choice, Signature, examples, reference
from dsv2_kernels.choose_experts.rule import RouterRule
from dsv2_kernels.tokens import FEW, MANY, token_class
from dsv2_platforms import Error, Operation


def _published(width: int, experts: int, rule: RouterRule, max_tokens: int | None) -> Signature:
    return Signature("bfloat16", "bfloat16", width, experts, rule, rule.scoring == "sigmoid", 1e-6, True, max_tokens)


OPERATION = Operation[Signature](
    "choose_experts",
    reference=reference,
    examples=examples,
    signatures=(
        _published(2048, 64, RouterRule(6), FEW),  # V2-Lite
        _published(2048, 64, RouterRule(6), None),
        _published(5120, 160, RouterRule(6, "softmax", 8, 3, scale=16.0), MANY),  # V2
        _published(7168, 256, RouterRule(8, "sigmoid", 8, 4, True, 2.5), FEW),  # V3
        _published(576, 3, RouterRule(3, scale=3.0), FEW),  # The default model
        Signature("float16", "float16", 2048, 64, RouterRule(6), False, 1e-6, True, FEW),
        _published(2048, 64, RouterRule(4, "sigmoid", renormalise=True, scale=1.8), MANY),  # GLM-4.7-Flash
        _published(7168, 256, RouterRule(8, "sigmoid", 8, 4, True, 2.5), None),
    ),
    candidates=(resident.CANDIDATE, cuda.CANDIDATE, xla.CANDIDATE),
)


def choose_experts(
    x: Float[Array, "tokens width"],
    weight: Float[Array, "experts width"],
    bias: Float[Array, " experts"] | None,
    rule: RouterRule,
    *,
    norm: Float[Array, " width"] | None = None,
    eps: float = 1e-6,
    live: Bool[Array, " tokens"] | None = None,
) -> Choice:
    """Routes each token to `rule.top_k` experts. The logits are computed in float32.

    Args:
        x: [tokens, width].
        weight: [experts, width], the router, in any floating-point dtype.
        bias: [experts] or None. It is added to the scores for the choice, and not for the weights.
        rule: how logits become experts and weights.
        norm: [width], the gain of an RMS norm with `eps` that comes first. None for no norm.
        live: [tokens], false at padding. None if all are real.

    Returns:
        x after the norm, [tokens, width]; the ids, int32 [tokens, top_k], best first and -1 where not `live`; and
        their weights, float32 [tokens, top_k]. These are the first three arguments of `experts`.
    """
    experts, width = weight.shape
    if x.ndim != 2 or x.shape[1] != width:
        raise Error(f"choose_experts: the router reads tokens of width {width}, but x has shape {x.shape}")
    for name, array, shape in (("bias", bias, (experts,)), ("norm", norm, (width,)), ("live", live, x.shape[:1])):
        if array is not None and array.shape != shape:
            raise Error(f"choose_experts: {name} has shape {array.shape}, not {shape}")
    if rule.limits_groups and experts % rule.groups:
        raise Error(f"choose_experts: {experts} experts do not divide into {rule.groups} groups")
    eligible = experts // rule.groups * rule.top_groups if rule.limits_groups else experts
    if not 0 < rule.top_k <= eligible:
        raise Error(f"choose_experts: cannot choose {rule.top_k} of {eligible} eligible experts")
    signature = Signature(
        dtype=x.dtype.name,
        weight_dtype=weight.dtype.name,
        width=width,
        experts=experts,
        rule=rule,
        bias=bias is not None,
        eps=None if norm is None else eps,
        live=live is not None,
        max_tokens=token_class(len(x)),
    )
    bias = None if bias is None else bias.astype(jnp.float32)
    norm = None if norm is None else norm.astype(x.dtype)
    return OPERATION(signature, x, weight, bias, norm, None if live is None else live.astype(bool))

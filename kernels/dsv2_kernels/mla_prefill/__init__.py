"""Causal attention over keys and values that have been expanded for each head."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from dsv2_kernels.mla_prefill import backward, cudnn, mma, xla
from dsv2_kernels.mla_prefill.mask import check_mask_covers, mask_shape, pack_mask
from dsv2_kernels.mla_prefill.merge import merge_attention, quantise_output
from dsv2_kernels.mla_prefill.mosaic_gpu import MOSAIC_GPU
from dsv2_kernels.mla_prefill.reference import (
    Attended,
    Keys,
    Mask,
    Queries,
    Signature,
    Values,
    compare,
    examples,
    reference,
)
from dsv2_kernels.mla_prefill.spans import Spans
from dsv2_kernels.mla_prefill.tpu import PALLAS_TPU
from dsv2_platforms import Backward, Candidate, Error, Operation, Requires, Sm, current_choice, use_kernels

__all__ = [
    "OPERATION",
    "Signature",
    "Spans",
    "mask_shape",
    "merge_attention",
    "mla_prefill",
    "pack_mask",
    "quantise_output",
]


def _forward(signature: Signature, *arrays: Any) -> tuple[Any, Any]:
    """The results, and the unquantised output and the log-sum-exp, which not every signature has among them."""
    plain = replace(signature, output_scale=None, lone=False)
    if _user_wants_a_kernel_that_cannot_save(signature, plain):
        with use_kernels("mla_prefill=xla"):
            saved = OPERATION(plain, *arrays)
        return OPERATION(signature, *arrays), saved
    saved = OPERATION(plain, *arrays)
    return signature.finish(*saved), saved


def _user_wants_a_kernel_that_cannot_save(signature: Signature, plain: Signature) -> bool:
    """Such as cuDNN, if it is forced or is all that is left, or one of the user's own."""
    chosen = current_choice()
    forced, forbidden = chosen.ruling(OPERATION)
    return any(
        each.name == forced or each not in OPERATION.candidates or OPERATION.portable.name in forbidden
        for each in chosen.candidates(OPERATION)
        if each.name not in forbidden and each.accepts(plain) and not each.accepts(signature)
    )


def _pull(signature: Signature, arrays: tuple[Any, ...], saved: Any, cotangents: Any, _: Any) -> tuple[Any, ...]:
    own = backward.Signature(
        signature.dtype, signature.key_width, signature.value_width, signature.scale, signature.masked
    )
    return *backward.OPERATION(own, *arrays, saved, jax.vjp(signature.finish, *saved)[1](cotangents)), None, None


OPERATION: Operation[Signature] = Operation(
    "mla_prefill",
    reference=reference,
    examples=examples,
    compare=compare,
    signatures=(
        Signature("bfloat16", 192, 128, 0.1147213868),  # V2 and V2-Lite
        Signature("bfloat16", 192, 128, 0.1147213868, lone=True),
        Signature("bfloat16", 192, 128, 0.1352337789, masked=True),  # V3.2
        Signature("bfloat16", 192, 128, 0.1352337789, output_scale=0.01),
        Signature("bfloat16", 256, 256, 256**-0.5),  # GLM
        Signature("bfloat16", 256, 256, 256**-0.5, masked=True),
        Signature("bfloat16", 192, 64, 192**-0.5),  # The default model
        Signature("float16", 192, 128, 0.1147213868),
    ),
    candidates=(
        MOSAIC_GPU,
        Candidate("cudnn", cudnn.run, Requires(platforms=("cuda",), min_sm=Sm(9, 0), tools=("cudnn",)), cudnn.accepts),
        mma.CANDIDATE,
        PALLAS_TPU,
        Candidate("xla", xla.run),
    ),
    backward=Backward(_forward, _pull),
)


def mla_prefill(
    q: Queries,
    k: Keys,
    v: Values,
    spans: Spans,
    *,
    scale: float,
    mask: Mask = None,
    output_scale: float | None = None,
    lone: bool = False,
) -> Attended:
    """Attention within each sequence of a packed batch, and the log-sum-exp of each row's scaled scores.

    Rows that see no key, and rows after the last span, give 0 and -inf. Every input row must be finite, used or not.

    Args:
        q: [tokens, heads, key_width], after rope. The sequences lie back to back from row 0.
        k: [keys, heads, key_width] in q's dtype, after rope.
        v: [keys, heads, value_width] in q's dtype.
        spans: where each sequence's queries and keys lie, and which keys each query sees.
        scale: the factor of the scores.
        mask: int32 [batch, padded queries, words] from `pack_mask`, which narrows what `spans` allows.
            It must have a bit for every pair that they allow.
        output_scale: if given, the output is `quantise_output(out, output_scale)`.
        lone: a promise of one sequence whose keys are its own rows, which lets more kernels serve the call.

    Returns:
        The output, [tokens, heads, value_width] in q's dtype, and the natural log-sum-exp, float32 [tokens, heads].
        With `lone` that is None.
    """
    shapes = f"q {q.dtype}{list(q.shape)}, k {k.dtype}{list(k.shape)}, v {v.dtype}{list(v.shape)}"
    if not (q.ndim == v.ndim == 3 and q.shape[1:] == k.shape[1:] and k.shape[:2] == v.shape[:2] and q.size and v.size):
        raise Error(f"mla_prefill needs non-empty q [T, H, D], k [S, H, D] and v [S, H, V], but got {shapes}")
    if not (q.dtype == k.dtype == v.dtype and jnp.issubdtype(q.dtype, jnp.floating)):
        raise Error(f"mla_prefill needs q, k and v of one floating-point dtype, but got {shapes}")
    spans = Spans(*(jnp.asarray(field, jnp.int32) for field in spans))
    batch = spans.query_lens.size
    if not batch or any(field.shape != (batch,) for field in spans):
        raise Error(
            f"each field of spans needs one entry per sequence, but their shapes are {[f.shape for f in spans]}"
        )
    if mask is not None and not (mask.dtype == jnp.int32 and mask.ndim == 3 and len(mask) == batch):
        raise Error(f"the mask must be int32[{batch}, queries, words], but is {mask.dtype}{list(mask.shape)}")
    if mask is not None:
        check_mask_covers(mask, spans)
    if lone and (batch != 1 or len(q) != len(k)):
        raise Error(f"lone=True promises one sequence whose keys are its own rows, but got {batch} with {shapes}")
    if not scale > 0 or not (output_scale is None or output_scale > 0):
        raise Error(f"scale and output_scale must be positive, but are {scale} and {output_scale}")
    signature = Signature(q.dtype.name, q.shape[2], v.shape[2], float(scale), mask is not None, output_scale, lone)
    return OPERATION(signature, q, k, v, spans, mask)

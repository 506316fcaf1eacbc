"""`value_up` as one CUDA launch that reads kv_b where it lies; cuda.cu has the tiling."""

from pathlib import Path

import jax
from jaxtyping import Array

from dsv2_kernels.cuda import AMPERE_OR_LATER, refusal
from dsv2_kernels.tokens import MANY
from dsv2_kernels.value_up.reference import Signature
from dsv2_platforms import Candidate, CustomCall, Target


def accepts(signature: Signature) -> str | None:
    if reason := refusal(signature.dtype, signature.max_tokens, MANY, latent=signature.latent):
        return reason
    return f"needs a value width that is a multiple of 16, not {signature.value}" if signature.value % 16 else None


def run(target: Target, signature: Signature, o: Array, kv_b: Array) -> Array:
    result = jax.ShapeDtypeStruct((*o.shape[:2], signature.value), o.dtype)
    return jax.ffi.ffi_call(target.ffi("ValueUp"), result)(o, kv_b)


CANDIDATE = Candidate(
    "cuda", run, AMPERE_OR_LATER, accepts, custom_call=CustomCall(Path(__file__).with_suffix(".cu"), ("ValueUp",))
)

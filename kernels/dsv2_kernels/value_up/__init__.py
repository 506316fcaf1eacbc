"""From absorbed attention's output, a mix of latents, to each head's values."""

from jaxtyping import Array, Float

from dsv2_kernels.tokens import FEW, MANY, token_class
from dsv2_kernels.value_up import cuda, xla
from dsv2_kernels.value_up.reference import Signature, examples, reference
from dsv2_platforms import Error, Operation

OPERATION = Operation[Signature](
    "value_up",
    reference=reference,
    examples=examples,
    signatures=(
        Signature("bfloat16", 512, 128, FEW),  # V2 and V3
        Signature("bfloat16", 512, 128, MANY),
        Signature("bfloat16", 512, 256, FEW),  # GLM
        Signature("bfloat16", 192, 64, FEW),  # The default model
        Signature("float16", 512, 128, FEW),
    ),
    candidates=(cuda.CANDIDATE, xla.CANDIDATE),
)


def value_up(
    o: Float[Array, "tokens heads latent"], kv_b: Float[Array, "_ latent"], *, value_dim: int
) -> Float[Array, "tokens heads value_dim"]:
    """Multiplies each head of `o` by the last `value_dim` of that head's rows in `kv_b`.

    Args:
        o: [tokens, heads, latent], from `mla_decode` or `sparse_mla`.
        kv_b: [heads · (nope + value_dim), latent], as `mla_absorb` takes it.

    Returns:
        [tokens, heads, value_dim] in o's dtype.
    """
    tokens, heads, latent = o.shape
    if kv_b.shape[1:] != (latent,) or len(kv_b) % heads or not 0 < value_dim <= len(kv_b) // heads:
        raise Error(f"value_up: kv_b of shape {kv_b.shape} does not fit o {o.shape} and value_dim {value_dim}")
    return OPERATION(Signature(o.dtype.name, latent, value_dim, token_class(tokens)), o, kv_b.astype(o.dtype))

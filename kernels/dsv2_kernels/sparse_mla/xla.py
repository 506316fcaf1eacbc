"""Portable sparse attention: gather and attend for a few queries at a time, and again in the backward pass."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, Shaped

from dsv2_kernels.formulas import contract
from dsv2_kernels.mla_decode.reference import Signature
from dsv2_platforms import Candidate, Target

GATHERED_ROWS = 1 << 16  # Alive at a time: 75 MB of V3.2's rows in bf16.


def run(
    target: Target,
    signature: Signature,
    q: Float[Array, "tokens heads width"],
    pages: Shaped[Array, "pages page_size stored"],
    slots: Int[Array, "tokens k"],
) -> Float[Array, "tokens heads latent"]:
    @jax.checkpoint
    def attend(query: tuple[Float[Array, "heads width"], Int[Array, " k"]]) -> Float[Array, "heads latent"]:
        heads, chosen = query
        seen = chosen >= 0
        rows = signature.cache_format.unpack(pages[chosen // signature.page_size, chosen % signature.page_size])
        rows = jnp.where(seen[:, None], rows, 0)
        scores = contract("hw,kw->hk", heads, rows, jnp.float32)
        # A finite floor: a query with no slot then averages rows of zeros, and its gradient has no NaN.
        scores = jnp.where(seen, signature.scale * scores, jnp.finfo(jnp.float32).min)
        weights = jax.nn.softmax(scores).astype(q.dtype)
        return contract("hk,kc->hc", weights, rows[:, : signature.latent])

    tokens, k = slots.shape
    return lax.map(attend, (q, slots), batch_size=max(min(GATHERED_ROWS // k, tokens), 1))


XLA = Candidate[Signature]("xla", run)

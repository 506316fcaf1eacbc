"""The Hopper candidate: a counting sort, two grouped matmuls and a weighted sum, in one custom call.

`matmul.cuh` has the tiling. This side chooses the tiles' height and sizes the workspace for the worst routing.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dsv2_kernels.experts.reference import Mlp, Signature
from dsv2_platforms import Candidate, CustomCall, Requires, Sm, Target

UNIT = 16  # Rows. Groups are padded to whole units.
TILE_UNITS = (4, 8, 13)  # The tallest tiles that leave room for five, four and three stages of weights in flight.
SHARED_MEMORY = 227 * 1024
WORKSPACE = 1 << 30  # Bytes. More tokens than fit are served in several passes.


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _tile_units(mean_group: float) -> int:
    """The shortest tiles that hold most groups whole."""
    return next((units for units in TILE_UNITS if units * UNIT >= 1.3 * mean_group), TILE_UNITS[-1])


def _part(array: Array | None, rows: slice) -> Array | None:
    return None if array is None else array[rows]


def accepts(signature: Signature) -> str | None:
    if signature.dtype != "bfloat16":
        return f"needs bfloat16, not {signature.dtype}"
    if signature.hidden % 64 or signature.width % 64 or signature.shared_width % 8:
        return (
            "needs hidden and expert widths that are multiples of 64 and a shared width that is a multiple of 8, "
            f"not {signature.hidden}, {signature.width} and {signature.shared_width}"
        )
    return None


def run(
    target: Target,
    signature: Signature,
    x: Array,
    ids: Array,
    weights: Array,
    gate: Array,
    up: Array,
    down: Array,
    shared: Mlp | None,
    residual: Array | None,
) -> Float[Array, "tokens hidden"]:
    slices = _ceil_div(signature.shared_width, signature.width)
    token_bytes = 2 * (signature.top_k + slices) * (signature.hidden + signature.width)
    if len(x) * token_bytes > WORKSPACE:
        halves = [
            run(target, signature, x[rows], ids[rows], weights[rows], gate, up, down, shared, _part(residual, rows))
            for rows in (slice(len(x) // 2), slice(len(x) // 2, None))
        ]
        return jnp.concatenate(halves)

    choices = ids.size
    tile_units = _tile_units(choices / len(gate))
    groups = slices + min(choices, len(gate))
    units = (choices + slices * len(x)) // UNIT + groups
    results = (
        (x.shape, x.dtype),
        ((4,), jnp.int32),  # The count of tiles, and the tickets drawn.
        ((units // tile_units + groups, 4), jnp.int32),  # The tiles.
        ((units * UNIT,), jnp.int32),  # Each sorted row's token.
        ((choices,), jnp.int32),  # Each choice's sorted row.
        ((units * UNIT, signature.width), x.dtype),  # The activations.
        ((units * UNIT, signature.hidden), x.dtype),  # The experts' outputs.
    )
    call = jax.ffi.ffi_call(target.ffi("ExpertsHopper"), [jax.ShapeDtypeStruct(*result) for result in results])
    # An absent operand's place is taken by an array that is there anyway, and is not read.
    out, *_ = call(
        *(x, ids, weights, gate, up, down),
        *(shared or (gate, up, down)),
        x if residual is None else residual,
        slices=np.int32(slices),
        add_residual=residual is not None,
        tile_units=np.int32(tile_units),
    )
    return out


CUSTOM_CALL = CustomCall(Path(__file__).with_name("call.cu"), ("ExpertsHopper",))
CANDIDATE = Candidate(
    "cuda_wgmma",
    run,
    Requires(platforms=("cuda",), exact_sm=Sm(9, 0)),
    accepts,
    shared_memory=lambda signature: SHARED_MEMORY,
    custom_call=CUSTOM_CALL,
)

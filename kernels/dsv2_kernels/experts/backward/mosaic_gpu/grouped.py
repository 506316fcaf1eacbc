"""The backward pass on sorted rows, and its two kinds of grouped matmul."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from dsv2_kernels.blocked_matmul import BLOCK, TILE, Matmul, Ref, Work, run_of
from dsv2_kernels.experts.backward.reference import Gradients, Signature
from dsv2_kernels.experts.xla import Tiles, cut_into_tiles, rows_or_zeros, through_the_activation
from dsv2_platforms.meshes import UNVARYING


@jax.jit(static_argnums=(0, 1))  # So that a model's layers share one trace and one lowering.
def gradients(
    signature: Signature, interpret: bool, x: Array, ids: Array, weights: Array, stacks: tuple[Array, ...], d_out: Array
) -> Gradients:
    """Rows that pad a tile are zero throughout. Tiles that are not used hold anything, and nothing reads them."""
    gate, up, down = stacks
    tiles = cut_into_tiles(ids, len(gate), TILE)
    choices, by_expert = tiles.choices.ravel(), partial(_times_expert, interpret, tiles)
    inputs, d_outputs = (rows_or_zeros(array, choices // signature.top_k) for array in (x, d_out))
    shares = rows_or_zeros(weights.ravel(), choices)

    gated, lifted = (by_expert(inputs, stack, transposed=True, rounded=False) for stack in (gate, up))
    d_active = by_expert(d_outputs, down, rounded=False)
    d_shares, d_gated, d_lifted, active = through_the_activation(gated, lifted, shares, d_active, x.dtype)

    row = jnp.full(ids.size, len(choices)).at[choices].set(jnp.arange(len(choices)), mode="drop").reshape(ids.shape)
    d_inputs = by_expert(d_gated, gate), by_expert(d_lifted, up)
    d_x = sum(rows_or_zeros(part, column).astype(jnp.float32) for part in d_inputs for column in row.T)
    d_weights = rows_or_zeros(d_shares, row)
    pairs = (d_gated, inputs), (d_lifted, inputs), (d_outputs, active)
    d_stacks = (_outer_products(interpret, tiles, len(gate), *pair) if signature.trained else None for pair in pairs)
    return jnp.asarray(d_x, x.dtype), d_weights, tuple(d_stacks)


def _columns(width: int) -> int:
    """For a thread block. A narrower one would wait for L2."""
    return min((min(size, width) for size in (256, 192)), key=lambda size: pl.cdiv(width, size) * size)


def _start(index: Array, size: int, width: int) -> Array:
    """The last piece steps back to stay inside the matrix. Where two overlap, they write the same values."""
    return jnp.minimum(index * size, width - size)


def _times_expert(
    interpret: bool,
    tiles: Tiles,
    rows: Float[Array, "rows depth"],
    stack: Array,
    transposed: bool = False,
    rounded: bool = True,
) -> Float[Array, "rows width"]:
    """Each row times its expert's matrix, which is [depth, width], or `transposed`."""
    width = stack.shape[1 if transposed else 2]
    pieces = pl.cdiv(width, columns := _columns(width))

    def work(index: Array, rows: Ref, stack: Ref, experts: Ref, used: Ref, out: Ref) -> Work:
        tile, first = lax.div(index, pieces), _start(lax.rem(index, pieces), columns, width)
        expert, across = experts[tile], run_of(columns, 0, first)

        def right(step: Array) -> Ref:
            deep = run_of(BLOCK, step)
            return stack.at[expert, across, deep] if transposed else stack.at[expert, deep, across]

        return Work(
            steps=rows.shape[1] // BLOCK,
            left=lambda step, half: rows.at[run_of(BLOCK, 2 * tile + half), run_of(BLOCK, step)],
            right=right,
            out=lambda half, column: out.at[run_of(BLOCK, 2 * tile + half), run_of(BLOCK, 0, first + column)],
            wanted=tile < used[0],
        )

    matmul = Matmul(rows.dtype, columns, right_transposed=transposed, rounded=rounded)
    out = jax.ShapeDtypeStruct((len(rows), width), rows.dtype if rounded else jnp.float32, manual_axis_type=UNVARYING)
    blocks = len(tiles.experts) * pieces
    return matmul("times_expert", work, blocks, interpret, rows, stack, tiles.experts, tiles.used[None], out=out)


def _outer_products(
    interpret: bool, tiles: Tiles, experts: int, left: Float[Array, "rows height"], right: Float[Array, "rows width"]
) -> Float[Array, "experts height width"]:
    """leftᵀ right over each expert's rows."""
    height, width = left.shape[1], right.shape[1]
    bands, across = pl.cdiv(height, TILE), pl.cdiv(width, columns := _columns(width))
    used = jnp.arange(len(tiles.experts)) < tiles.used
    edges: Int[Array, " experts+1"] = (used & (tiles.experts < jnp.arange(experts + 1)[:, None])).sum(1, jnp.int32)

    def work(index: Array, left: Ref, right: Ref, edges: Ref, out: Ref) -> Work:
        expert, piece = lax.div(index, bands * across), lax.rem(index, bands * across)
        top, first = _start(lax.div(piece, across), TILE, height), _start(lax.rem(piece, across), columns, width)
        first_row = edges[expert] * TILE
        return Work(
            steps=2 * (edges[expert + 1] - edges[expert]),
            left=lambda step, half: left.at[run_of(BLOCK, step, first_row), run_of(BLOCK, half, top)],
            right=lambda step: right.at[run_of(BLOCK, step, first_row), run_of(columns, 0, first)],
            out=lambda half, column: out.at[expert, run_of(BLOCK, half, top), run_of(BLOCK, 0, first + column)],
        )

    matmul = Matmul(left.dtype, columns, left_transposed=True)
    out = jax.ShapeDtypeStruct((experts, height, width), left.dtype, manual_axis_type=UNVARYING)
    return matmul("outer_products", work, experts * bands * across, interpret, left, right, edges, out=out)

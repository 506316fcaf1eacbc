"""The portable candidate: a loop over tiles of tokens that chose the same expert.

The choices are sorted by expert and each expert's run is cut into tiles of one static height. The loop runs over the
tiles that exist, so an expert that nobody chose is never read, and a quantised one is unpacked only for its tile.
JAX cannot reverse such a loop, so the gradient is a second loop over the same tiles, which recomputes each and
keeps no activations.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from dsv2_kernels.experts.reference import Mlp, Signature
from dsv2_kernels.formulas import matmul
from dsv2_kernels.quantised import Quantised, Weight, unpacked, unpacked_after
from dsv2_platforms import Target
from dsv2_platforms.meshes import vary_alike
from dsv2_platforms.reversible import with_backward

MAX_HEIGHT = 512


class Tiles(NamedTuple):
    used: Int[Array, ""]
    experts: Int[Array, " tiles"]
    choices: Int[Array, "tiles height"]  # Indices into the flattened ids; one past the end in unused places.


def cut_into_tiles(ids: Int[Array, "tokens top_k"], experts: int, height: int | None = None) -> Tiles:
    # Twice the mean group, so that most experts are read once.
    height = height or min(len(ids), MAX_HEIGHT, 2 * -(-ids.size // experts))
    keys = jnp.where(ids < 0, experts, ids).ravel()
    sizes = jnp.zeros(experts, jnp.int32).at[keys].add(1, mode="drop")
    tiles = -(-sizes // height)
    tile = jnp.arange(min(ids.size, ids.size // height + experts))
    expert = (tile[:, None] >= tiles.cumsum()[:-1]).sum(1)
    rank = (tile - (tiles.cumsum() - tiles)[expert])[:, None] * height + jnp.arange(height)
    choices = jnp.argsort(keys).at[(sizes.cumsum() - sizes)[expert, None] + rank].get(mode="clip")
    return Tiles(tiles.sum(), expert, jnp.where(rank < sizes[expert, None], choices, ids.size))


def gated_mlp(x: Float[Array, "rows hidden"], mlp: Mlp) -> Float[Array, "rows hidden"]:
    gate, up, down = (unpacked_after(x, weight) for weight in mlp)
    active = jax.nn.silu(matmul(x, gate, jnp.float32)) * matmul(x, up, jnp.float32)
    return matmul(active.astype(x.dtype), down, jnp.float32)


def _weighted_mlp(x: Float[Array, "rows hidden"], weights: Float[Array, " rows"], mlp: Mlp) -> Array:
    return weights[:, None] * gated_mlp(x, mlp)


def through_the_activation(
    gated: Array, lifted: Array, shares: Array, d_active: Array, dtype: Any
) -> tuple[Array, ...]:
    """The middle of the backward pass, in float32. `d_active` is d_out times down, without the rows' `shares`.

    Gives the gradients of the shares, of gate's and of up's products, and the weighted activations.
    """
    active, pull = jax.vjp(lambda gated, lifted: jax.nn.silu(gated) * lifted, gated, lifted)
    wide = *pull(shares[:, None] * d_active), shares[:, None] * active
    return (active * d_active).sum(-1), *(each.astype(dtype) for each in wide)


def _weighted_mlp_backward(x: Array, shares: Array, mlp: tuple[Array, ...], d_out: Array) -> tuple[Any, ...]:
    """Written out, since JAX's own derivative would round the cotangent at three places and not at one."""
    (gate, up, down), product = mlp, partial(matmul, dtype=jnp.float32)
    d_shares, d_gated, d_lifted, active = through_the_activation(
        product(x, gate), product(x, up), shares, product(d_out, down.T), x.dtype
    )
    d_mlp = product(d_gated.T, x.T), product(d_lifted.T, x.T), product(d_out.T, active.T)
    return product(d_gated, gate.T) + product(d_lifted, up.T), d_shares, d_mlp


def rows_or_zeros(array: Array, rows: Array) -> Array:
    return array.at[rows].get(mode="fill", fill_value=0)


def _operands(tiles: Tiles, tile: Array, x: Array, weights: Array, stacks: Mlp) -> tuple[Array, tuple[Any, ...]]:
    """A tile's tokens, and the arguments of `_weighted_mlp` for it."""
    choices = tiles.choices[tile]
    tokens = choices // weights.shape[1]
    mlp = tuple(unpacked(stack[tiles.experts[tile]]) for stack in stacks)
    return tokens, (rows_or_zeros(x, tokens), rows_or_zeros(weights.ravel(), choices), mlp)


def _routed(tiles: Tiles, x: Array, weights: Array, stacks: Mlp) -> Float[Array, "tokens hidden"]:
    def add_tile(tile: Array, out: Array) -> Array:
        tokens, operands = _operands(tiles, tile, x, weights, stacks)
        return out.at[tokens].add(_weighted_mlp(*operands), mode="drop")

    return lax.fori_loop(0, tiles.used, add_tile, jnp.zeros_like(x, jnp.float32))


def _routed_backward(arguments: tuple[Any, ...], d_out: Array) -> tuple[Any, ...]:
    tiles, x, weights, stacks = arguments
    plain = tuple(None if isinstance(stack, Quantised) else stack for stack in stacks)
    return None, *_gradients(tiles, x, weights, stacks, plain, d_out)


def _gradients(tiles: Tiles, x: Array, weights: Array, stacks: Mlp, moving: tuple[Any, ...], d_out: Array) -> Any:
    """Those of x, the weights, and the stacks that are not None in `moving`."""
    inputs = [x, weights, moving]

    def add_tile(tile: Array, sums: list[Any]) -> list[Any]:
        tokens, operands = _operands(tiles, tile, x, weights, stacks)
        rows, shares, mlp = operands
        d_rows, d_shares, d_mlp = _weighted_mlp_backward(
            rows, shares, mlp, rows_or_zeros(d_out, tokens).astype(x.dtype)
        )
        d_x, d_weights, d_stacks = sums
        return [
            d_x.at[tokens].add(d_rows, mode="drop"),
            d_weights.at[tokens, tiles.choices[tile] % d_weights.shape[1]].add(d_shares, mode="drop"),
            tuple(
                None if stack is None else stack.at[tiles.experts[tile]].add(d)
                for stack, d in zip(d_stacks, d_mlp, strict=True)
            ),
        ]

    sums = lax.fori_loop(0, tiles.used, add_tile, jax.tree.map(lambda a: jnp.zeros_like(a, jnp.float32), inputs))
    return tuple(jax.tree.map(lambda total, primal: total.astype(primal.dtype), sums, inputs))


def add_unrouted(routed: Array, x: Array, shared: Mlp | None, residual: Array | None) -> Float[Array, "tokens hidden"]:
    """The operation's result, given the routed experts' float32 sum."""
    if shared is not None:
        routed += gated_mlp(x, shared)
    if residual is not None:
        routed += residual
    return routed.astype(x.dtype)


def run(
    target: Target,
    signature: Signature,
    x: Array,
    ids: Array,
    weights: Array,
    gate: Weight,
    up: Weight,
    down: Weight,
    shared: Mlp | None,
    residual: Array | None,
) -> Float[Array, "tokens hidden"]:
    arguments = vary_alike((cut_into_tiles(ids, len(gate)), x, weights, (gate, up, down)))
    return add_unrouted(with_backward(_routed, _routed_backward)(*arguments), x, shared, residual)


def run_backward(target: Target, signature: Any, *arrays: Any) -> Any:
    x, ids, weights, stacks, d_out = vary_alike(arrays)
    tiles = cut_into_tiles(ids, len(stacks[0]))
    return _gradients(tiles, x, weights, stacks, signature.moving(stacks), d_out)

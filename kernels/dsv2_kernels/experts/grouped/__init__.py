"""`experts` for any number of tokens: a counting sort, two grouped matmuls and a weighted sum.

`wgmma.cuh` has Hopper's tiling, and `mma.cu` that for every card from SM 8.0 on. This side chooses the tiles' height
and sizes the workspace for the worst routing.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dsv2_kernels.cuda import AMPERE_OR_LATER, custom_call, handler, needs_16_bits, sms, weight_flags
from dsv2_kernels.cuda.weights import STEP
from dsv2_kernels.experts import loader
from dsv2_kernels.experts.reference import Mlp, Signature
from dsv2_kernels.experts.reference import examples as shared_examples
from dsv2_kernels.quantised import Weight
from dsv2_kernels.tokens import FEW
from dsv2_platforms import Candidate, Requires, Sm, Target

UNIT = 16  # Rows. Groups are padded to whole units.
WORDS = 4  # Of int32, in a tile's description and in the queue's counters.
WORKSPACE = 1 << 30  # Bytes. More tokens than fit are served in several passes.
WGMMA_DEPTH = 64  # The columns of one stage.
WGMMA_SHARED_MEMORY = 227 * 1024
MMA_SHARED_MEMORY = 96 * 1024  # For two stages. It takes more where there is more.


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _part(array: Array | None, rows: slice | np.ndarray) -> Array | None:
    return None if array is None else array[rows]


@dataclass(frozen=True)
class Kernel:
    name: str
    tile_units: tuple[int, ...]  # The limits on a tile's height that it can be launched with.
    # For the gate: a count of choices that selects one of those limits, and groups' heights, all in units.
    trials: tuple[tuple[int, ...], ...]
    persistent: bool = False  # Whether it has a block for each SM.
    interleaves: bool = False  # Whether it copies the tokens, in the order of columns that codes.cuh describes.

    @property
    def symbols(self) -> tuple[str, ...]:
        return tuple(self.name + launch for launch in ("Sort", "Up", "Down", "Combine"))

    def run(
        self,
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
        signature, shared, residual = loader.without_unlike_shared(signature, x, shared, residual)
        slices = _ceil_div(signature.shared_width, signature.width)
        token_bytes = 2 * (signature.top_k + slices) * (signature.hidden + signature.width)
        if len(x) * token_bytes > WORKSPACE:
            halves = []
            for rows in (slice(len(x) // 2), slice(len(x) // 2, None)):
                # XLA would fuse the slices into the calls, of which none could then start early.
                own = jax.lax.optimization_barrier((x[rows], ids[rows], weights[rows], _part(residual, rows)))
                halves.append(self.run(target, signature, own[0], own[1], own[2], gate, up, down, shared, own[3]))
            return jnp.concatenate(halves)

        choices = ids.size
        # The shortest tiles that hold most groups whole.
        tile_units = next((n for n in self.tile_units if n * UNIT >= 1.3 * choices / len(gate)), self.tile_units[-1])
        groups = slices + min(choices, len(gate))
        units = (choices + slices * len(x)) // UNIT + groups
        arrays = (
            ((WORDS,), jnp.int32),  # The count of tiles, and the tickets drawn.
            ((units // tile_units + groups, WORDS), jnp.int32),  # The tiles.
            ((units * UNIT,), jnp.int32),  # Each sorted row's token.
            ((choices,), jnp.int32),  # Each choice's sorted row.
            ((units * UNIT, signature.width), x.dtype),  # The activations.
            ((units * UNIT + self.interleaves * len(x), signature.hidden), x.dtype),  # The experts' outputs.
        )
        sort, *matmuls, combine = self.symbols
        shapes = [jax.ShapeDtypeStruct(*array) for array in arrays]
        sizes = {"experts": np.int32(len(gate)), "slices": np.int32(slices)}
        tiling = sizes | {"tile_units": np.int32(tile_units)}
        workspace = handler(target, sort, shapes)(x, ids, **tiling)
        operands = jax.tree.leaves((x, gate, up, down, shared))
        in_place = {len(operands) + index: index for index in range(len(shapes))}
        blocks = np.int32(sms(target) if self.persistent else 0)
        for symbol in matmuls:
            workspace = handler(target, symbol, shapes, input_output_aliases=in_place)(
                *operands, *workspace, top_k=np.int32(signature.top_k), blocks=blocks, **tiling
            )
        *_, row_of_choice, _, outputs = workspace
        return handler(target, combine, jax.ShapeDtypeStruct(x.shape, x.dtype))(
            *jax.tree.leaves((outputs, row_of_choice, ids, weights, residual)), **sizes
        )

    def examples(self, signature: Signature) -> list[tuple[Any, ...]]:
        """Lopsided choices, each limit, and tiles of every height, since each height has its own instructions."""
        lopsided = shared_examples(replace(signature, max_tokens=None))[1]
        x, _, weights, *matrices, residual = lopsided
        rng = np.random.default_rng(0)

        def with_groups(choices: int, *units: int) -> tuple[Any, ...]:
            """Expert i gets a little under `units[i]` units of the choices, and the rest go to none."""
            tokens = _ceil_div(choices * UNIT, signature.top_k)
            ids = np.repeat(np.arange(len(units), dtype=np.int32), UNIT * np.array(units) - 3)
            ids = rng.permutation(np.pad(ids, (0, tokens * signature.top_k - len(ids)), constant_values=-1))
            rows = np.arange(tokens) % len(x)
            return x[rows], ids.reshape(tokens, -1), weights[rows], *matrices, _part(residual, rows)

        return [*(with_groups(*trial) for trial in self.trials), lopsided]


def _accepts_wgmma(signature: Signature) -> str | None:
    if reason := needs_16_bits(signature.dtype):
        return reason
    if signature.hidden % WGMMA_DEPTH or signature.width % WGMMA_DEPTH or signature.shared_width % 8:
        return (
            f"needs hidden and expert widths that are multiples of {WGMMA_DEPTH} and a shared width that is a multiple "
            f"of 8, not {signature.hidden}, {signature.width} and {signature.shared_width}"
        )
    return loader.refusal(signature) or _codes_refusal(signature) if signature.formats else None


def _codes_refusal(signature: Signature) -> str | None:
    formats = loader.formats_read(signature)
    if formats[0] and signature.max_tokens in (1, FEW):  # Its build is long, and another kernel is quicker for these.
        return f"unpacks weights only for more than {FEW} tokens"
    if len(formats) > 3 and signature.shared_width % WGMMA_DEPTH:
        return f"needs a quantised shared width that is a multiple of {WGMMA_DEPTH}, not {signature.shared_width}"
    groups = [format and format.group for format in formats]
    return None if groups[0::3] == groups[1::3] else "needs gate and up to have groups of one size"


# Its limits are the tallest tiles that leave room for four and three stages of weights in flight. Shorter tiles with
# five stages are slower, even for a few tokens.
WGMMA = Kernel(
    "ExpertsWgmma",
    tile_units=(8, 13),
    trials=((20, 3, 8, 9), (27, 1, 2, 3, 13), (27, 4, 5, 6, 12), (27, 7, 8, 9), (27, 10, 11)),
    persistent=True,
)
UNPACKING_WGMMA = Kernel(
    WGMMA.name,
    tile_units=(4, 10),
    trials=((10, 1, 4, 5), (10, 2, 3), (22, 1, 2, 3, 10), (22, 4, 5, 6, 7), (22, 8, 9)),
    persistent=True,
    interleaves=True,
)
MMA = Kernel("ExpertsMma", tile_units=(2, 8), trials=((5, 1, 4), (18, 1, 2, 7, 8), (18, 3, 4, 5, 6)))


def _wgmma_for(signature: Signature) -> Kernel:
    return UNPACKING_WGMMA if signature.formats and signature.formats[0] else WGMMA


def _run_wgmma(target: Target, signature: Signature, *arrays: Any) -> Array:
    return _wgmma_for(signature).run(target, signature, *arrays)


def _wgmma_examples(signature: Signature) -> list[tuple[Any, ...]]:
    return _wgmma_for(signature).examples(signature)


_SIZES = {"UNIT": UNIT, "WORDS": WORDS, "STEP": STEP}
WGMMA_CANDIDATE = Candidate(
    "cuda_wgmma",
    _run_wgmma,
    Requires(platforms=("cuda",), exact_sm=Sm(9, 0)),
    _accepts_wgmma,
    shared_memory=lambda signature: WGMMA_SHARED_MEMORY,
    custom_call=custom_call(
        Path(__file__).with_name("wgmma.cu"),
        *WGMMA.symbols,
        MOST_UNITS=WGMMA.tile_units[-1],
        SHORT_UNITS=UNPACKING_WGMMA.tile_units[0],
        TALL_UNITS=UNPACKING_WGMMA.tile_units[-1],
        DEPTH=WGMMA_DEPTH,
        SHARED_MEMORY=WGMMA_SHARED_MEMORY,
        **_SIZES,
    ),
    examples=_wgmma_examples,
    flags=weight_flags,
)
MMA_CANDIDATE = Candidate(
    "cuda_mma",
    MMA.run,
    AMPERE_OR_LATER,
    loader.refusal,
    shared_memory=lambda signature: MMA_SHARED_MEMORY,
    custom_call=custom_call(
        Path(__file__).with_name("mma.cu"),
        *MMA.symbols,
        FEWEST_UNITS=MMA.tile_units[0],
        MOST_UNITS=MMA.tile_units[-1],
        SHARED_MEMORY=MMA_SHARED_MEMORY,
        **_SIZES,
    ),
    examples=MMA.examples,
    flags=weight_flags,
)

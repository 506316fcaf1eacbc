"""A matmul for Hopper, in Pallas's Mosaic GPU dialect, whose caller says where each block of each operand lies.

The backward passes are made of such products: over the tiles of scores that are not empty, and over the rows that chose
an expert. A thread block makes 128 rows of the result. One warpgroup fills a ring of stages by TMA, and two multiply,
each 64 of the rows. Sums have a fixed order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

type Ref = Any

BLOCK = 64  # The rows of one wgmma, and the columns that fill a 128-byte swizzle.
TILE = 2 * BLOCK
_ROOM = 224 * 1024  # For the stages, in shared memory.


class Work(NamedTuple):
    """One thread block's part: `scale` times the sum over its steps of left @ right."""

    steps: Array | int
    left: Callable[[Array, int], Ref]  # For a step and a half of the rows, [BLOCK rows, BLOCK deep].
    right: Callable[[Array], Ref]  # For a step, [BLOCK deep, columns].
    out: Callable[[Array, int], Ref]  # For a half of the rows, the BLOCK columns from a given one on.
    scale: float = 1
    wanted: Array | bool = True  # If not, nothing is written. A part that is wanted and has no steps is zero.


@dataclass(frozen=True)
class Matmul:
    dtype: DTypeLike
    columns: int  # Of a thread block: 64, 128, 192 or 256.
    left_transposed: bool = False
    right_transposed: bool = False
    rounded: bool = True  # Whether the result has `dtype`, or is float32.

    def __call__(
        self, name: str, work: Callable[..., Work], blocks: int, interpret: bool, *arrays: Any, out: Any
    ) -> Any:
        """Runs `work(index, *refs)` in each of the thread blocks. The refs are of the arrays, then of `out`."""
        stages = min(_ROOM // (2 * BLOCK * (TILE + self.columns)), 8)
        right = (self.columns, BLOCK) if self.right_transposed else (BLOCK, self.columns)
        ring = _Ring(
            left=swizzled(self.dtype, stages, 2, BLOCK, BLOCK),
            right=swizzled(self.dtype, stages, *right),
            full=plgpu.Barrier(num_arrivals=3, num_barriers=stages),
            free=plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        )

        def body(*refs: Ref, **scratch: Ref) -> None:
            own, ring = work(lax.axis_index("block"), *refs), _Ring(**scratch)
            load, multiply = partial(_load, own, ring), partial(self._multiply, own, ring)
            pl.when(own.wanted)(lambda: split_roles(2, load, multiply))

        return kernel(name, body, blocks, 3, ring._asdict(), out, interpret)(*arrays)

    def _multiply(self, work: Work, ring: "_Ring", half: Array) -> None:
        def accumulate(sums: Ref) -> Array:
            @pl.loop(0, work.steps)
            def _(step: Array) -> None:
                stage = lax.rem(step, ring.stages)
                left, right = ring.left.at[stage, half], ring.right.at[stage]
                plgpu.barrier_wait(ring.full.at[stage])
                plgpu.wgmma(sums, left.T if self.left_transposed else left, right.T if self.right_transposed else right)
                plgpu.wgmma_wait(1)
                needed_again = (step > 0) & (step - 1 + ring.stages < work.steps)
                plgpu.barrier_arrive(ring.free.at[lax.rem(step - 1 + ring.stages, ring.stages)], predicate=needed_again)

            return sums[...]

        sums = pl.run_scoped(accumulate, plgpu.ACC((BLOCK, self.columns)))
        result, chunks = sums if work.scale == 1 else work.scale * sums, dict(enumerate(range(0, self.columns, BLOCK)))
        if not self.rounded:  # Four lanes' floats fill a sector, so they can go straight from the registers.
            for column in chunks.values():
                work.out(half, column)[...] = result[:, column : column + BLOCK]
            return
        # Only this warpgroup read its half of the stages, so the result can leave through them.
        plgpu.commit_smem()  # It is also a barrier: no warp is still reading.
        for stage, column in chunks.items():
            ring.left[stage, half] = result[:, column : column + BLOCK].astype(self.dtype)
        plgpu.commit_smem()
        for stage, column in chunks.items():
            plgpu.copy_smem_to_gmem(ring.left.at[stage, half], work.out(half, column))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


class _Ring(NamedTuple):
    left: Ref
    right: Ref
    full: Ref
    free: Ref

    @property
    def stages(self) -> int:
        return self.left.shape[0]


def _load(work: Work, ring: _Ring) -> None:
    @pl.loop(0, work.steps)
    def _(step: Array) -> None:
        stage, halves, right = lax.rem(step, ring.stages), [work.left(step, half) for half in (0, 1)], work.right(step)
        pl.when(step >= ring.stages)(lambda: plgpu.barrier_wait(ring.free.at[stage]))
        for half, left in enumerate(halves):
            plgpu.copy_gmem_to_smem(left, ring.left.at[stage, half], ring.full.at[stage])
        plgpu.copy_gmem_to_smem(right, ring.right.at[stage], ring.full.at[stage])


def swizzled(dtype: DTypeLike, *shape: int) -> Ref:
    """16-bit matrices in shared memory, laid out for wgmma."""
    transforms = plgpu.TilingTransform((8, BLOCK)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM(shape, jnp.dtype(dtype), transforms=transforms)


def split_roles(computing: int, load: Callable[[], None], compute: Callable[[Array], None]) -> None:
    """So many warpgroups compute, and one more loads. Beside two, it gives them most of its registers."""
    group = lax.axis_index("group")

    def loading() -> None:
        if computing > 1:
            plgpu.set_max_registers(40, action="decrease")
        load()

    def multiplying() -> None:
        if computing > 1:
            plgpu.set_max_registers(232, action="increase")
        compute(group)

    lax.cond(group == computing, loading, multiplying)


def kernel(
    name: str, body: Callable[..., None], blocks: int, groups: int, scratch: dict[str, Ref], out: Any, interpret: bool
) -> Callable[..., Any]:
    """A kernel with the axes "block" and "group", in which each hand-over in shared memory has its own barrier."""
    return plgpu.kernel(
        body,
        out_type=out,
        scratch_types=scratch,
        grid=(blocks,),
        grid_names=("block",),
        num_threads=groups,
        thread_name="group",
        kernel_name=name,
        interpret=plgpu.InterpretGPUParams() if interpret else None,
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            reduction_scratch_bytes=0,
            unsafe_no_auto_barriers=True,
        ),
    )


def run_of(size: int, index: Array | int, offset: Array | int = 0) -> pl.Slice:
    """The `index`-th run of `size` rows or columns, counted from an `offset` that is a multiple of BLOCK."""
    start = index * size + offset
    return pl.ds(start if isinstance(start, int) else pl.multiple_of(start, BLOCK), size)

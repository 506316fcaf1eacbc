"""Chooses the order of the work and starts the kernel."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from dsv2_kernels.mla_prefill.mosaic_gpu import TILE
from dsv2_kernels.mla_prefill.mosaic_gpu.compute import compute
from dsv2_kernels.mla_prefill.mosaic_gpu.load import load
from dsv2_kernels.mla_prefill.mosaic_gpu.plan import Arrays, Buffers, Plan, buffer_types
from dsv2_kernels.mla_prefill.mosaic_gpu.thread_mask import rearrange
from dsv2_kernels.mla_prefill.reference import Attended, Keys, Mask, Queries, Signature, Values
from dsv2_kernels.mla_prefill.spans import Spans
from dsv2_platforms import Target
from dsv2_platforms.meshes import UNVARYING


def attend(target: Target, signature: Signature, q: Queries, k: Keys, v: Values, spans: Spans, mask: Mask) -> Attended:
    tiles, heads = pl.cdiv(len(q), TILE), q.shape[1]
    sms = 2 if target.interpret else target.device.cores
    assert sms, "every CUDA device reports its SMs"
    # Few heads at a time keep their keys in L2, but a group needs about two rounds of tiles from each sequence for its
    # short ones to even out its long ones.
    most = min(16, max(1, 2.5 * sms * TILE * len(spans.key_lens) / len(k)))
    head_group = max(size for size in range(1, int(most) + 1) if heads % size == 0)
    plan = Plan(signature, tiles, heads, head_group, min(sms, tiles * heads), target.interpret)
    if target.interpret or not jax.sharding.get_abstract_mesh().empty:
        return _launch(plan, q, k, v, spans, mask)
    arrays, tree = jax.tree.flatten((q, k, v, spans, mask))
    return _lowered(plan, tree, *(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)).call(*arrays)


@functools.lru_cache(maxsize=256)
def _lowered(plan: Plan, tree: Any, *arrays: jax.ShapeDtypeStruct) -> jax.export.Exported:
    """Lowering the kernel takes longer than all the rest of a layer, and JAX would repeat it for every program."""
    flat = jax.jit(lambda *arrays: _launch(plan, *tree.unflatten(arrays)))
    return jax.export.export(flat, platforms=["cuda"])(*arrays)


@jax.jit(static_argnums=0)  # So that a model's layers share one trace and one lowering.
def _launch(plan: Plan, q: Queries, k: Keys, v: Values, spans: Spans, mask: Mask) -> Attended:
    signature = plan.signature
    out_dtype = jnp.dtype(signature.dtype if signature.output_scale is None else jnp.float8_e4m3fn)
    rows = plan.tiles * TILE
    # TMA reads zeros past an array's end; the interpreter refuses to.
    key_rows = len(k) + plan.key_block if plan.interpret else max(len(k), plan.key_block)

    def flatten(x: Array, count: int) -> Array:
        return jnp.pad(x.reshape(len(x), -1), [(0, count - len(x)), (0, 0)])

    def mla_prefill(*refs: Any, **scratch: Any) -> None:
        arrays, buffers, group = Arrays(*refs), Buffers(**scratch), lax.axis_index("group")
        counter = None if plan.interpret else pl.get_global(plgpu.SemaphoreType.REGULAR(()))  # Zero at every launch.

        def loading() -> None:
            plgpu.set_max_registers(24, action="decrease")
            load(plan, arrays, buffers, counter)

        def computing() -> None:
            plgpu.set_max_registers(240, action="increase")
            compute(plan, arrays, buffers, group)

        lax.cond(group == 2, loading, computing)

    kernel = plgpu.kernel(
        mla_prefill,
        out_type=(
            jax.ShapeDtypeStruct((rows, plan.heads * signature.value_width), out_dtype, manual_axis_type=UNVARYING),
            jax.ShapeDtypeStruct((plan.heads, rows), jnp.float32, manual_axis_type=UNVARYING),
        ),
        scratch_types=buffer_types(plan, out_dtype)._asdict(),
        grid=(plan.blocks,),
        grid_names=("block",),
        num_threads=3,
        thread_name="group",
        interpret=plgpu.InterpretGPUParams() if plan.interpret else None,
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            reduction_scratch_bytes=0,
            unsafe_no_auto_barriers=True,  # Every hand-over in shared memory has a barrier of its own.
        ),
    )
    thread_mask = None if mask is None else rearrange(plan, mask, spans)
    out, lse = kernel(flatten(q, rows), flatten(k, key_rows), flatten(v, key_rows), spans, thread_mask)
    return out[: len(q)].reshape(len(q), plan.heads, -1), None if signature.lone else lse.T[: len(q)]

"""Compiling a step: as one program, or as a chain of stages in which layers that are alike share a program.

A chain compiles in the time of a few layers, whatever the depth, and costs a dispatch for each layer. Only an
accelerator's decode step is short enough for that to matter.
"""

import os
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh, Sharding
from jax.stages import Traced

from dsv2.engine.compiler import compiler_options
from dsv2.engine.shapes import Shape
from dsv2.engine.step import Sampled, apply_layer, choose, embed
from dsv2.model import Pages

type Weights = list[jax.Array]  # The model's leaves.
type Program = Callable[[Weights, Pages, Any, Sampled], tuple[Pages, Any, Sampled]]


def runs_as_one_program(shape: Shape, platform: str) -> bool:
    return shape.plan is None and platform != "cpu"


class Stages:
    """A step's stages for one structure of model. Each takes its module as a flat list of weights."""

    def __init__(self, tree: Any, mesh: Mesh | None, sharding: Sharding, platform: str) -> None:
        self._tree, self._sharding, self._platform = tree, sharding, platform
        self._layers: list[tuple[Callable[..., Any], list[int]]] = []
        kinds: dict[Hashable, Callable[..., Any]] = {}
        for layer in tree.unflatten(range(tree.num_leaves)).layers:
            indices, kind = jax.tree.flatten(layer)
            self._layers.append((kinds.setdefault(kind, _flat(apply_layer, kind, mesh=mesh)), indices))

    def compile(self, arguments: dict[Shape, tuple[Any, ...]]) -> dict[Shape, Program]:
        """Traces and lowers in this thread, where the caller's choice of kernels holds, while others compile."""
        # All are traced first, so that the first lowering can start the probes of all their kernels at once.
        traced = {shape: self._trace(shape, given) for shape, given in arguments.items()}
        distinct = dict.fromkeys(stage for chain in traced.values() for stage in chain)
        with ThreadPoolExecutor(os.cpu_count() if jax.process_count() == 1 else 1) as threads:
            try:
                compiling = {stage: threads.submit(stage.lower().compile) for stage in distinct}
                chains = {shape: [compiling[stage].result() for stage in chain] for shape, chain in traced.items()}
            finally:
                threads.shutdown(cancel_futures=True)
        return {shape: chain[0] if len(chain) == 1 else partial(self._step, chain) for shape, chain in chains.items()}

    def _step(
        self, chain: list[Callable[..., Any]], weights: Weights, pages: Pages, packed: Any, previous: Sampled
    ) -> tuple[Pages, Any, Sampled]:
        first, *layers, last = chain
        (x, places), top_k, written = first(weights, packed, previous), None, []
        for layer, (_, indices), layer_pages in zip(layers, self._layers, pages, strict=True):
            layer_pages, x, top_k = layer([weights[i] for i in indices], layer_pages, x, places, top_k)
            written.append(layer_pages)
        packed, sampled = last(weights, x, packed, previous)
        return tuple(written), packed, sampled

    def _trace(self, shape: Shape, arguments: tuple[Any, ...]) -> list[Traced]:
        first, last = (_flat(stage, self._tree, shape=shape) for stage in (embed, choose))
        chain, whole = [first, *(layer for layer, _ in self._layers), last], runs_as_one_program(shape, self._platform)
        options = compiler_options(self._platform, graph=whole)
        jit = partial(jax.jit, out_shardings=self._sharding, compiler_options=options)
        if whole:

            def decode(*arguments: Any) -> tuple[Pages, Any, Sampled]:
                return self._step([jax.jit(stage) for stage in chain], *arguments)  # A kind of layer is traced once.

            results = formats(arguments[1]), self._sharding, self._sharding
            return [jit(decode, donate_argnums=(1, 2), out_shardings=results).trace(*arguments)]

        known: dict[Hashable, Traced] = {}
        order: list[Traced] = []

        def trace(stage: Callable[..., Any], *given: Any) -> Any:
            leaves, tree = jax.tree.flatten(given)
            if (key := (stage, tree, *leaves)) not in known:
                known[key] = jit(stage, donate_argnums=() if stage in (first, last) else 1).trace(*given)
            order.append(known[key])
            return jax.tree.map(
                lambda out: jax.ShapeDtypeStruct(out.shape, out.dtype, sharding=self._sharding), known[key].out_info
            )

        self._step([partial(trace, stage) for stage in chain], *arguments)
        return order


def _flat(stage: Callable[..., Any], tree: Any, **static: Any) -> Callable[..., Any]:
    def flat(weights: Weights, *arrays: Any) -> Any:
        return stage(tree.unflatten(weights), *arrays, **static)

    flat.__name__ = stage.__name__  # As profiles show it.
    return flat


def formats(pages: Pages) -> Any:
    """For a program's results: a TPU would give the cache back in another layout, and so not in place."""
    return jax.tree.map(lambda array: array.format, pages)


def abstract(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.format)

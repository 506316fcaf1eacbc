"""The device's side of the engine: the cache's arrays and the compiled steps."""

import os
import weakref
from collections.abc import Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.stages import Compiled, Traced

from dsv2.engine.answer import Answer
from dsv2.engine.compiler import compiler_options
from dsv2.engine.scheduler import Batch
from dsv2.engine.shapes import Shape
from dsv2.engine.step import Sampled, copy_page, pack, packed_size, step
from dsv2.model import Model, Pages, new_pages
from dsv2.model.sharding import placement
from dsv2_platforms import current_choice, describe

type Weights = list[jax.Array]


class Runner:
    """Programs are compiled ahead of time and take the weights as a flat list, so a step's dispatch walks no model."""

    def __init__(self, model: Model, max_batch: int) -> None:
        self.model, self._max_batch = model, max_batch
        self.programs: dict[Shape, Compiled] = {}  # For the model's structure, kernels and cache as they now are.
        self.table_width = 0
        self._pages: Pages = ()
        self._kept: dict[Hashable, dict[Shape, Compiled]] = {}
        self._structure: Any = None
        self._choice: Hashable = None
        self._seen: list[weakref.ref] = []
        self._sharding = placement(model.mesh) or jax.sharding.SingleDeviceSharding(devices_of(model)[0])
        self._nothing_sampled = jnp.zeros((2, max_batch), jnp.int32, device=self._sharding)
        self._copy_page = jax.jit(copy_page, donate_argnums=0, out_shardings=self._sharding)

    def read_model(self) -> tuple[Weights, bool]:
        """The model's weights as they now are, and whether what it computes may differ from last time."""
        leaves, tree = jax.tree.flatten(self.model)
        weights = [self._placed(leaf) for leaf in leaves]
        choice = current_choice()
        same = len(weights) == len(self._seen) and all(a is b() for a, b in zip(weights, self._seen, strict=True))
        if same and tree == self._structure[0] and choice == self._choice:
            return weights, False
        structure = tree, [_abstract(weight) for weight in weights]
        if structure != self._structure:
            self._kept = {}
        self._structure, self._choice, self._seen = structure, choice, [weakref.ref(weight) for weight in weights]
        self.programs = self._kept.setdefault(choice, {})
        return weights, True

    def allocate(self, count: int, table_width: int) -> None:
        """Replaces the cache. The programs last only if its size is the same."""
        if not self._pages or count != len(self._pages[0].latents):
            self._kept = {}
            self.programs = self._kept.setdefault(self._choice, {})
        self._pages, self.table_width = (), table_width  # The old arrays go before the new ones come.
        with jax.default_device(devices_of(self.model)[0]):
            pages = jax.device_put(new_pages(self.model, count), self._sharding)
        self._pages = self._copy_page(pages, np.zeros(2, np.int32))  # Compiles it now, not in some later step.

    def compile(self, shapes: Iterable[Shape]) -> None:
        """Traces and lowers in this thread, where the caller's choice of kernels holds, while others compile."""
        # All are traced first, so that the first lowering can start the probes of all their kernels at once.
        traced = {shape: self._trace(shape) for shape in dict.fromkeys(shapes) if shape not in self.programs}
        with ThreadPoolExecutor(os.cpu_count() if jax.process_count() == 1 else 1) as threads:
            try:
                compiling = {shape: threads.submit(program.lower().compile) for shape, program in traced.items()}
                self.programs.update((shape, job.result()) for shape, job in compiling.items())
            finally:
                threads.shutdown(cancel_futures=True)

    def launch(
        self,
        weights: Weights,
        batch: Batch[Answer],
        shape: Shape,
        previous: Sampled | None,
        in_flight: dict[Answer, int],
    ) -> Sampled:
        """Enqueues a step without waiting for the previous one, whose tokens it may read on the device."""
        for copy in batch.copies:
            self._pages = self._copy_page(self._pages, np.array(copy, np.int32))
        packed = pack(batch.chunks, shape, self.table_width, in_flight)
        previous = self._nothing_sampled if previous is None else previous
        self._pages, sampled = self.programs[shape](weights, self._pages, packed, previous)
        sampled.copy_to_host_async()
        return sampled

    def _trace(self, shape: Shape) -> Traced:
        tree, weights = self._structure

        def run(weights: Weights, pages: Pages, packed: jax.Array, previous: Sampled) -> tuple[Pages, Sampled]:
            return step(jax.tree.unflatten(tree, weights), pages, packed, previous, shape)

        run.__name__ = f"{'decode' if shape.plan is None else 'prefill'}_{shape.tokens}"  # As profiles show it.
        options = compiler_options(describe(devices_of(self.model)[0]).platform)
        packed = jax.ShapeDtypeStruct((packed_size(shape, self.table_width),), jnp.int32, sharding=self._sharding)
        return jax.jit(run, donate_argnums=1, out_shardings=self._sharding, compiler_options=options).trace(
            weights, jax.tree.map(_abstract, self._pages), packed, _abstract(self._nothing_sampled)
        )

    def _placed(self, leaf: Any) -> jax.Array:
        """What a user adds to a model may still be on the host, or on one device of a mesh."""
        if isinstance(leaf, jax.Array) and (self.model.mesh is None or isinstance(leaf.sharding, NamedSharding)):
            return leaf
        return jax.device_put(leaf, self._sharding)


def devices_of(model: Model) -> list[jax.Device]:
    """This host's devices that hold the model."""
    if model.mesh is not None:
        return list(model.mesh.local_devices)
    return list(next(leaf for leaf in jax.tree.leaves(model.norm) if isinstance(leaf, jax.Array)).devices())


def _abstract(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)

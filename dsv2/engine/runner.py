"""The device's side of the engine: the cache's arrays and the compiled steps."""

from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from dsv2.engine.answer import Answer
from dsv2.engine.programs import Program, Stages, Weights, abstract, formats
from dsv2.engine.scheduler import Batch
from dsv2.engine.shapes import BURST, Shape
from dsv2.engine.snapshot import Snapshot
from dsv2.engine.step import Sampled, copy_page, pack, packed_size
from dsv2.model import Model, Pages, new_pages
from dsv2.model.sharding import placement
from dsv2_platforms import current_choice, describe


class Runner:
    """Walks the model only when it has changed, and never for a step."""

    def __init__(self, model: Model, max_batch: int) -> None:
        self.model = model
        self.programs: dict[Shape, Program] = {}  # For the model's structure, kernels and cache as they now are.
        self.table_width = 0
        self._pages: Pages = ()
        self._kept: dict[Hashable, dict[Shape, Program]] = {}
        self._structure: Any = None
        self.choice: Hashable = None
        self._snapshot: Snapshot | None = None
        self._sharding = placement(model.mesh) or jax.sharding.make_single_device_sharding(devices_of(model)[0])
        self._nothing_sampled = jnp.zeros((BURST, 2, max_batch), jnp.int32, device=self._sharding)

    def read_model(self) -> tuple[Weights, bool]:
        """The model's weights as they now are, and whether what it computes may differ from last time."""
        choice, changed = current_choice(), False
        weights = self._snapshot.weights_if_untouched() if self._snapshot else None
        if weights is None:
            leaves, tree = jax.tree.flatten(self.model)
            weights = [self._placed(leaf) for leaf in leaves]
            if (structure := (tree, [abstract(weight) for weight in weights])) != self._structure:
                self._kept, self._structure, changed = {}, structure, True
            changed = changed or not (self._snapshot and self._snapshot.same_weights(weights))
            self._snapshot = Snapshot(self.model, weights)
        changed, self.choice = changed or choice != self.choice, choice
        self.programs = self._kept.setdefault(choice, {})
        return weights, changed

    def allocate(self, count: int, table_width: int) -> None:
        """Replaces the cache. The programs last only if its size is the same."""
        resized = not self._pages or count != len(self._pages[0].latents)
        self._pages, self.table_width = (), table_width  # The old arrays go before the new ones come.
        with jax.default_device(devices_of(self.model)[0]):
            pages = new_pages(self.model, count)
        if self.model.mesh is None:
            pages = jax.device_put(pages, self._sharding, may_alias=True)  # Commits them where they are.
        if resized:
            self._kept = {}
            self.programs = self._kept.setdefault(self.choice, {})
            copy = partial(copy_page, mesh=self.model.mesh)
            self._copy_page = jax.jit(copy, donate_argnums=0, out_shardings=formats(pages))
        self._pages = self._copy_page(pages, np.zeros(2, np.int32))  # Compiled now, not in a later step.

    def compile(self, shapes: Iterable[Shape]) -> None:
        missing = [shape for shape in dict.fromkeys(shapes) if shape not in self.programs]
        tree, weights = self._structure
        stages = Stages(tree, self.model.mesh, self._sharding, describe(devices_of(self.model)[0]).platform)
        pages, previous = jax.tree.map(abstract, (self._pages, self._nothing_sampled))

        def arguments(shape: Shape) -> tuple[Any, ...]:
            size = packed_size(shape, self.table_width)
            return weights, pages, jax.ShapeDtypeStruct((size,), jnp.int32, sharding=self._sharding), previous

        self.programs.update(stages.compile({shape: arguments(shape) for shape in missing}))

    def launch(
        self,
        weights: Weights,
        batch: Batch[Answer],
        shape: Shape,
        previous: Sampled | None,
        in_flight: dict[Answer, int],
    ) -> Sampled:
        """Enqueues a step or a burst without waiting for the previous one, whose tokens it may read on the device."""
        for copy in batch.copies:
            self._pages = self._copy_page(self._pages, np.array(copy, np.int32))
        packed = pack(batch.chunks, shape, self.table_width, in_flight)
        previous = self._nothing_sampled if previous is None else previous
        program = self.programs[shape]
        for _ in range(batch.steps - 1):  # Dropped at once, each result leaves its address to the next.
            self._pages, packed = program(weights, self._pages, packed, previous)[:2]
        self._pages, _, sampled = program(weights, self._pages, packed, previous)
        sampled.copy_to_host_async()
        return sampled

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

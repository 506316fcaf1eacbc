"""Compiling a step: as one program, or as a chain of stages in which layers that are alike share a program.

A chain compiles in the time of a few layers, whatever the depth, and costs a dispatch for each layer. An accelerator's
decode step is too short for that. A GPU's short prefill is not, if each dispatch is a single launch.
"""

import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from itertools import islice, pairwise
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, Sharding
from jax.stages import Compiled, Traced

from dsv2.config import Config
from dsv2.engine import logprobs, sampler
from dsv2.engine.compiler import compiler_options, loaded_apart
from dsv2.engine.inputs import Inputs, Sampled
from dsv2.engine.scheduler import Kind
from dsv2.engine.shapes import Shape
from dsv2.engine.step import Rows, apply_layer, compute_logits, embed, sample_tokens
from dsv2.model import Pages
from dsv2.model.decoder import runs_only_our_code
from dsv2.model.transformer import through_layers
from dsv2_kernels.tokens import FEW

GRAPH_TOKENS = 2048  # A longer prefill keeps the device busy while even a slow host launches kernels one by one.

type Weights = list[jax.Array]  # The model's leaves.
type Stage = Callable[..., Any]


class Job(Enum):
    """What a program does. Requests with no setting but temperature, top-k and top-p need only the first two."""

    STEP = auto()  # From token ids to sampled ids.
    PROMPT = auto()  # The same for a short prompt in a decode step's rows, launched in parts.
    FORWARD = auto()  # From token ids to logits.
    SAMPLE = auto()  # From logits to sampled ids, with every setting.
    FILL_SLOT = auto()  # Starts a sequence's penalties.
    TOP = auto()  # From logits to the likeliest tokens.
    SCORE = auto()  # From hidden states to the log-probabilities of a prompt's tokens.


type Program = tuple[Job, Any]  # With the Shape of a step, or the number of rows that another job is given.


def runs_as_one_program(shape: Shape, platform: str) -> bool:
    return shape.kind is Kind.DECODE and platform != "cpu"


def runs_whole_bursts(shape: Shape, platform: str, mesh: Mesh | None) -> bool:
    """Whether a `Job.STEP` loops within its CUDA graph, for as many steps as its inputs say.

    A step can be shorter than the time that a slow host takes to enqueue it with all its weights.
    """
    return platform == "cuda" and mesh is None and shape.kind is Kind.DECODE


def prompt_cuts(config: Config, shape: Shape, platform: str, mesh: Mesh | None) -> list[int]:
    """The layers at which a `Job.PROMPT` is cut. Each part keeps the GPU busy while the host enqueues a longer one.

    With a few rows they would end too soon for that.
    """
    if platform != "cuda" or mesh is not None or shape.rows <= FEW:
        return []
    return [cut for cut in (config.num_hidden_layers // 9, config.num_hidden_layers * 3 // 8) if cut]


def runs_as_graphs(shape: Shape, platform: str, mesh: Mesh | None) -> bool:
    """Whether a chain's stages are CUDA graphs. The loop over cached context then needs nothing from the host."""
    return platform == "cuda" and mesh is None and shape.tokens <= GRAPH_TOKENS


class Programs:
    """The compiled programs for one structure of model, size of cache and choice of kernels."""

    def __init__(self, tree: Any, mesh: Mesh | None, sharding: Sharding, platform: str) -> None:
        self.ready: dict[Program, Stage] = {}
        self._tree, self._mesh, self._sharding, self._platform = tree, mesh, sharding, platform
        self._layers: list[tuple[Stage, list[int]]] = []  # Each takes its weights as a flat list, at these indices.
        kinds: dict[Hashable, Stage] = {}
        skeleton = tree.unflatten(range(tree.num_leaves))
        self._config = skeleton.config
        for layer in skeleton.layers:
            indices, kind = jax.tree.flatten(layer)
            self._layers.append((kinds.setdefault(kind, _flat(apply_layer, kind, mesh=mesh)), indices))
        self._final_is_stock = runs_only_our_code(skeleton.layers[-1])
        # The stages before and after the layers get only the other weights: each array of a call costs the host time.
        skeleton.layers = nnx.List([])
        self._outer_indices, self._outer_tree = jax.tree.flatten(skeleton)
        # A chain's first stage takes the first layer too, which saves a dispatch, unless that would compile it twice.
        first, *others = (stage for stage, _ in self._layers)
        self._merged_layers = int(first not in others and not self._config.indexer)
        self._openings: dict[Shape, Stage] = {}
        self._traced: dict[Hashable, Traced] = {}
        self._compiled: dict[Traced, Compiled] = {}
        self._layer_graphs: dict[Shape, list[Compiled]] = {}

    def shapes(self, job: Job) -> list[Shape]:
        return [shape for own, shape in self.ready if own is job]

    def loops(self, job: Job, shape: Shape) -> bool:
        return job is Job.STEP and runs_whole_bursts(shape, self._platform, self._mesh)

    def job_for_prompt(self, shape: Shape) -> Job:
        """For a short prompt of plain requests, in the rows of this decode step."""
        return Job.PROMPT if prompt_cuts(self._config, shape, self._platform, self._mesh) else Job.STEP

    def compile(self, arguments: dict[Program, tuple[Any, ...]]) -> None:
        """Traces and lowers in this thread, where the caller's choice of kernels holds, while others compile."""
        # All are traced first, so that the first lowering can start the probes of all their kernels at once.
        traced = {program: self._trace(*program, given) for program, given in arguments.items()}
        missing = dict.fromkeys(stage for chain in traced.values() for stage in chain if stage not in self._compiled)
        with ThreadPoolExecutor(os.cpu_count() if jax.process_count() == 1 else 1) as threads:
            try:
                compiling = {stage: threads.submit(stage.lower().compile) for stage in missing}
                self._compiled |= {stage: future.result() for stage, future in compiling.items()}
            finally:
                threads.shutdown(cancel_futures=True)
        for (job, shape), stages in traced.items():
            self.ready[job, shape] = self._link(job, shape, [self._compiled[stage] for stage in stages])

    def _step(
        self, chain: list[Any], weights: Weights, pages: Pages, packed: Any, previous: Sampled, spare: bool = False
    ) -> tuple[Any, ...]:
        """Gives the cache, the inputs for what follows, the last stage's result, and the last hidden states.

        With `spare`, those states are right only for the rows that sample.
        """
        first, *stages, last = chain
        outer, layers, count = self._outer(weights), self._by_layer(weights), len(pages) - len(stages)
        x, layout, wanted, early = first((outer, list(islice(layers, count))), pages[:count], packed, previous)
        stages = self._sparing(stages, wanted) if spare else stages
        x, late = through_layers(map(partial, stages, layers), x, layout, pages[count:])
        return early + late, *last(outer, x, packed, previous), x

    def _sparing(self, layers: list[Stage], wanted: Rows) -> list[Stage]:
        """The same layers, of which the last need send only the wanted rows to its experts."""

        def final(weights: Weights, x: jax.Array, layout: Any, *rest: Any) -> Any:
            return layers[-1](weights, x, replace(layout, routed=wanted), *rest)

        return [*layers[:-1], final] if layers and self._final_is_stock else layers

    def _in_parts(
        self, parts: list[tuple[Stage, int]], weights: Weights, pages: Pages, packed: Any, previous: Sampled
    ) -> tuple[Any, ...]:
        """Each part comes with its number of layers, and gives hidden states to the next. The last gives tokens."""
        outer, layers, result = self._outer(weights), self._by_layer(weights), None
        written: Pages = ()
        for part, count in parts:
            own = outer, list(islice(layers, count))
            more, packed, result = part(own, pages[len(written) :][:count], packed, previous, result)
            written += more
        return written, packed, result

    def _outer(self, weights: Weights) -> Weights:
        return [weights[i] for i in self._outer_indices]

    def _by_layer(self, weights: Weights) -> Iterator[Weights]:
        """Lazily, so that the first layer's launch does not wait for the others' lists."""
        return ([weights[i] for i in indices] for _, indices in self._layers)

    def _link(self, job: Job, shape: Any, stages: list[Compiled]) -> Stage:
        if len(stages) == 1:
            return stages[0]
        if job is Job.PROMPT:
            return partial(self._in_parts, [(part, len(part.args_info[0][1])) for part in stages])
        if runs_as_graphs(shape, self._platform, self._mesh):
            if shape not in self._layer_graphs:
                self._layer_graphs[shape] = loaded_apart(stages[1:-1], *self._sharding.device_set)
            stages[1:-1] = self._layer_graphs[shape]
        return partial(self._step, stages, spare=job is Job.STEP and shape.kind is Kind.PREFILL)

    def _trace(self, job: Job, shape: Any, arguments: tuple[Any, ...]) -> list[Traced]:
        """The stages in the order in which they run."""
        if job in (Job.STEP, Job.PROMPT, Job.FORWARD):
            return self._trace_step(job, shape, arguments)
        stages: dict[Job, tuple[Stage, tuple[int, ...]]] = {
            Job.SAMPLE: (sampler.adjust_and_sample, (0, 1, 2, 3)),
            Job.FILL_SLOT: (sampler.fill_slot, (0,)),
            Job.TOP: (logprobs.likeliest, ()),
            Job.SCORE: (_flat(logprobs.score, self._tree), ()),
        }
        return [self._jit(*stages[job], graph=job is Job.SAMPLE).trace(*arguments)]

    def _trace_step(self, job: Job, shape: Shape, arguments: tuple[Any, ...]) -> list[Traced]:
        last = _flat(compute_logits if job is Job.FORWARD else sample_tokens, self._outer_tree, shape=shape)
        layers = [layer for layer, _ in self._layers]
        if not runs_as_one_program(shape, self._platform):
            first = self._openings.setdefault(shape, self._opening(shape, layers[: self._merged_layers]))
            return self._trace_chain([first, *layers[self._merged_layers :], last], shape, arguments)
        layers = list(map(jax.jit, layers))  # So that a kind of layer is traced once.
        if job is Job.PROMPT:
            return self._trace_parts(layers, last, shape, *arguments)
        chain = [self._opening(shape, []), *layers, last]
        if self.loops(job, shape):
            return [self._trace_burst(chain, shape, arguments)]

        def decode(*arguments: Any) -> tuple[Any, ...]:
            return self._step(chain, *arguments)[:3]

        return [self._jit_graph(decode, arguments[1]).trace(*arguments)]

    def _embedding(self, shape: Shape) -> Stage:
        return _flat(embed, self._outer_tree, shape=shape)

    def _opening(self, shape: Shape, stages: list[Stage]) -> Stage:
        """The embedding, and then these layers."""

        def opening(weights: Any, pages: Pages, packed: Any, previous: Sampled) -> tuple[Any, ...]:
            outer, layers = weights
            x, layout, wanted = self._embedding(shape)(outer, packed, previous)
            x, pages = through_layers(map(partial, stages, layers), x, layout, pages)
            return x, layout, wanted, pages

        return opening

    def _trace_burst(self, chain: list[Stage], shape: Shape, arguments: tuple[Any, ...]) -> Traced:
        """The inputs and the result have new addresses at each launch, and XLA patches every kernel that touches them.

        It would also keep activations in them while they are unused. So the inputs are not given back, and the result
        is in use all through the loop.
        """

        def burst(weights: Weights, pages: Pages, packed: Any, previous: Sampled) -> tuple[Any, ...]:
            steps = Inputs.unpack(packed, shape).steps[0]

            def step(index: jax.Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
                pages, packed, sampled = self._step(chain, weights, *state)[:3]
                return pages, packed, state[2].at[steps - 1 - index].set(sampled[0])

            pages, _, sampled = jax.lax.fori_loop(0, steps, step, (pages, packed, previous))
            return pages, None, sampled

        return self._jit_graph(burst, arguments[1], donated=(1,), loop=True).trace(*arguments)

    def _trace_parts(
        self, stages: list[Stage], last: Stage, shape: Shape, weights: Any, pages: Pages, packed: Any, previous: Any
    ) -> list[Traced]:
        """Each part lays out the tokens again, so that only `x` passes between them."""
        cuts = prompt_cuts(self._config, shape, self._platform, self._mesh)

        def early(own: slice, weights: Any, pages: Pages, packed: Any, previous: Sampled, x: Any) -> tuple[Any, ...]:
            outer, layers = weights
            embedded, layout, _ = self._embedding(shape)(outer, packed, previous)
            x, pages = through_layers(map(partial, stages[own], layers), embedded if x is None else x, layout, pages)
            return pages, packed, x

        def rest(own: slice, weights: Any, pages: Pages, packed: Any, previous: Sampled, x: Any) -> tuple[Any, ...]:
            outer, layers = weights
            x, sampled = jax.lax.optimization_barrier((x, jnp.zeros_like(previous)))  # In use from here, as a burst's.
            _, layout, wanted = self._embedding(shape)(outer, packed, previous)
            x, pages = through_layers(map(partial, self._sparing(stages[own], wanted), layers), x, layout, pages)
            return pages, None, sampled.at[0].set(last(outer, x, packed, previous)[1][0])

        outer, layers, parts, x = self._outer(weights), list(self._by_layer(weights)), [], None
        for start, end in pairwise((0, *cuts, None)):
            own = slice(start, end)
            part = self._jit_graph(partial(early if end else rest, own), pages[own], (1, 2) if end else (1,))
            parts.append(part.trace((outer, layers[own]), pages[own], packed, previous, x))
            x = self._placed(parts[-1].out_info[2])
        return parts

    def _trace_chain(self, chain: list[Stage], shape: Shape, arguments: tuple[Any, ...]) -> list[Traced]:
        order: list[Traced] = []
        graph = runs_as_graphs(shape, self._platform, self._mesh)
        loop = graph and shape.plan.context_chunk > 0

        def trace(stage: Stage, *given: Any) -> Any:
            leaves, tree = jax.tree.flatten(given)
            if (key := (stage, tree, *leaves)) not in self._traced:
                donated = {chain[0]: (1,), chain[-1]: ()}.get(stage, (3,))
                self._traced[key] = self._jit(stage, donated, graph=graph, loop=loop).trace(*given)
            order.append(self._traced[key])
            return jax.tree.map(self._placed, order[-1].out_info)

        self._step([partial(trace, stage) for stage in chain], *arguments)
        return order

    def _placed(self, result: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(result.shape, result.dtype, sharding=self._sharding)

    def _jit_graph(self, decode: Stage, pages: Pages, donated: tuple[int, ...] = (1, 2), loop: bool = False) -> Any:
        """For a function of the weights, `pages` and the inputs, which gives `pages`, inputs or None, and a result."""
        return self._jit(decode, donated, (formats(pages), self._sharding, self._sharding), graph=True, loop=loop)

    def _jit(self, stage: Stage, donated: tuple[int, ...], results: Any = None, **how: bool) -> Any:
        options = compiler_options(self._platform, **how)
        return jax.jit(stage, donate_argnums=donated, out_shardings=results or self._sharding, compiler_options=options)


def _flat(stage: Stage, tree: Any, **static: Any) -> Stage:
    def flat(weights: Weights, *arrays: Any) -> Any:
        return stage(tree.unflatten(weights), *arrays, **static)

    flat.__name__ = stage.__name__  # As profiles show it.
    return flat


def formats(pages: Pages) -> Any:
    """For a program's results: a TPU would give the cache back in another layout, and so not in place."""
    return jax.tree.map(lambda array: array.format, pages)


def abstract(array: Any) -> jax.ShapeDtypeStruct:
    """With the array's layout, which a random key does not have."""
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=getattr(array, "format", array.sharding))

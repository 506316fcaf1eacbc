"""The device's side of the engine: the cache's arrays, and launching compiled steps on them."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from dsv2.engine.inputs import Packed, Sampled, pack, packed_size, sampling_rows, successor
from dsv2.engine.logprobs import Top
from dsv2.engine.programs import Job, Program, Programs, Weights, abstract, formats
from dsv2.engine.readback import readback_for
from dsv2.engine.sampler import Penalties, mask_words, pack_settings
from dsv2.engine.scheduler import Batch, Chunk, Kind, Sequence
from dsv2.engine.shapes import BURST, Shape
from dsv2.engine.snapshot import Snapshot
from dsv2.engine.step import copy_pages
from dsv2.model import Model, Pages, new_pages
from dsv2.model.layers import has_foreign_module, is_stock
from dsv2.model.sharding import placement
from dsv2_platforms import current_choice, describe

COPIES = 16  # Pages that one launch copies.


@dataclass
class PendingStep:
    """A step or a burst that the device has been given, and whose results the host has not read."""

    chunks: list[Chunk] = field(default_factory=list)
    steps: int = 0
    rows: dict[Sequence, int] = field(default_factory=dict)  # Of the sequences that sample.
    sampled: Sampled | None = None
    top: Top | None = None
    scored: list[tuple[Sequence, int]] = field(default_factory=list)  # With a position in its prompt.
    scores: list[tuple[jax.Array, Top]] = field(default_factory=list)  # Theirs, a block of rows at a time.
    unsampled: tuple[Packed, jax.Array] | None = None  # The inputs and the logits, until `Runner.sample` takes them.
    unused_logits: jax.Array | None = None  # Of a forward pass in which no row samples.
    shape: Shape | None = None
    steps_left: int = 0  # Of a burst of forward passes, after this one.

    def wait(self) -> None:
        jax.block_until_ready((self.sampled, self.top, self.scores, self.unused_logits))

    def read_scores(self) -> Iterator[tuple[float, Top, int]]:
        """For each of `scored`, its log-probability, and where its alternatives are."""
        for logprobs, top in jax.device_get(self.scores):
            yield from ((logprob, top, row) for row, logprob in enumerate(logprobs.tolist()))


def job_for(batch: Batch) -> Job:
    """The one program that does a whole step serves only if no row needs more."""
    if any(chunk.samples and not chunk.sequence.request.is_plain for chunk in batch.chunks):
        return Job.FORWARD
    return Job.FORWARD if batch.kind is Kind.PREFILL and any(chunk.scored for chunk in batch.chunks) else Job.STEP


class ModelChanged(Exception):
    """The runner guessed that the model was untouched, and it was not. What it has launched since is void."""


class Runner:
    """Walks the model only when it has changed, and never for a step."""

    def __init__(self, model: Model, max_batch: int, score_rows: int, cache_dtype: str | None = None) -> None:
        self.model, self._cache_dtype = model, cache_dtype
        self.weights: Weights = []
        self.choice: Hashable = None
        self.surely_decodes = True  # Some of a user's modules work in a prefill alone.
        self._max_batch, self._score_rows, self._vocab = max_batch, score_rows, model.config.vocab_size
        self._page_count = self._table_width = 0
        self._pages: Pages = ()
        self._kept: dict[Hashable, Programs] = {}  # By choice of kernels.
        self._structure: Any = None
        self._snapshot: Snapshot | None = None
        self._may_guess = self._guessed = False
        self._sharding = placement(model.mesh) or jax.sharding.make_single_device_sharding(devices_of(model)[0])
        self._nothing_sampled = self._resident(np.zeros((BURST, 2, max_batch), np.int32))
        self._readback = readback_for(self._sharding)
        self._sampler_state: tuple[Penalties, Sampled] | None = None  # Made when a request first needs it.
        self._uploaded: dict[str, tuple[np.ndarray, jax.Array]] = {}  # Inputs that the device already has.
        self._following: np.ndarray | None = None

    @property
    def programs(self) -> Programs:
        """Those for the model's structure, the kernels and the cache as they now are."""
        if (programs := self._kept.get(self.choice)) is None:
            platform = describe(devices_of(self.model)[0]).platform
            programs = self._kept[self.choice] = Programs(self._structure[0], self.model.mesh, self._sharding, platform)
        return programs

    def read_model(self, guess: bool = False) -> bool:
        """Takes the model's weights as they now are. True if what it computes may differ from last time.

        Even the snapshot takes half a millisecond to check. With `guess`, a model that was untouched last time is taken
        to be so still, and `check_guess` must follow, once the device has work.
        """
        choice, changed = current_choice(), False
        self._guessed = guess and self._may_guess
        look = Snapshot.weights_if_alive if self._guessed else Snapshot.weights_if_untouched
        weights = look(self._snapshot) if self._snapshot else None
        if weights is not None and guess:  # A void step must run no user's code, and all hosts take the same steps.
            self._may_guess = self.surely_decodes and self.model.mesh is None
        if weights is None:
            self._may_guess = self._guessed = False
            leaves, tree = jax.tree.flatten(self.model)
            weights = [self._placed(leaf) for leaf in leaves]
            if (structure := (tree, [abstract(weight) for weight in weights])) != self._structure:
                self._kept, self._structure, changed = {}, structure, True
                self.surely_decodes = _surely_decodes(self.model)
            changed = changed or not (self._snapshot and self._snapshot.same_weights(weights))
            self._snapshot = Snapshot(self.model, weights)
        changed, self.choice, self.weights = changed or choice != self.choice, choice, weights
        return changed

    def check_guess(self) -> None:
        if self._guessed and self.read_model():
            raise ModelChanged

    def allocate(self, count: int, table_width: int) -> None:
        """Replaces the cache with an empty one. The programs last only if its size is the same."""
        self._pages, self._sampler_state, self._uploaded = (), None, {}  # The old arrays go before the new ones come.
        with jax.default_device(devices_of(self.model)[0]):
            pages = new_pages(self.model, count, self._cache_dtype)
        if self.model.mesh is None:
            pages = jax.device_put(pages, self._sharding, may_alias=True)  # Commits them where they are.
        if count != self._page_count:
            self._kept, self._table_width, self._page_count = {}, table_width, 0
            copy = partial(copy_pages, mesh=self.model.mesh)
            self._copy_pages = jax.jit(copy, donate_argnums=0, out_shardings=formats(pages))
            self._page_count = count
        self._pages = self._copy_pages(pages, np.zeros((COPIES, 2), np.int32))  # Compiled now, not in a later step.

    def needs(self, job: Job, shape: Shape, chunks: list[Chunk] | None = None) -> list[Program]:
        """The programs that a step runs for these chunks, or without them, for any."""
        if job is not Job.FORWARD:
            return [(job, shape)]
        sampling = [chunk.sequence.request.sampling for chunk in chunks or () if chunk.samples]
        needed = {
            (Job.FORWARD, shape): True,
            (Job.SAMPLE, shape.rows): chunks is None or sampling,
            (Job.FILL_SLOT, 1): chunks is None or any(given.is_penalised for given in sampling),
            (Job.TOP, shape.rows): chunks is None or any(given.top_logprobs for given in sampling),
            (Job.SCORE, shape.tokens): shape.kind is Kind.PREFILL and (chunks is None or any(c.scored for c in chunks)),
        }
        return [program for program, wanted in needed.items() if wanted]

    def compile(self, programs: Iterable[Program]) -> None:
        missing = [program for program in programs if program not in self.programs.ready]
        self.programs.compile({program: self._arguments(*program) for program in dict.fromkeys(missing)})
        if any(job is Job.SAMPLE for job, _ in missing):
            self._sampler_state = self._sampler_state or self._new_sampler_state()  # Zeroing it is a program too.

    def launch(self, job: Job, batch: Batch, shape: Shape, before: PendingStep) -> PendingStep:
        """Enqueues a step or a burst without waiting for the one before, whose tokens it may read on the device.

        A `Job.FORWARD` is one step, which `sample` has to follow. `launch_next` then goes on with its burst.
        """
        for copies in batched(batch.copies, COPIES):  # Repeats fill the last.
            self._pages = self._copy_pages(self._pages, np.resize(np.array(copies, np.int32), (COPIES, 2)))
        chunks, program = batch.chunks, self.programs.ready[job, shape]
        steps = 1 if job is Job.FORWARD else batch.steps
        pending = PendingStep(chunks, steps, sampling_rows(chunks, shape), shape=shape)
        packed: Any = pack(chunks, shape, self._table_width, before.rows, pending.steps)
        previous = self._nothing_sampled if before.sampled is None else before.sampled
        expected, self._following = self._uploaded.pop("packed", None), None
        if job is not Job.FORWARD:
            launches = 1 if self.programs.loops(job, shape) else batch.steps
            for _ in range(launches - 1):  # Each result leaves its address to the next.
                self._pages, packed = program(self.weights, self._pages, packed, previous)[:2]
            self._pages, _, pending.sampled = program(self.weights, self._pages, packed, previous)[:3]
            return self._start_readback(pending)
        if batch.kind is Kind.DECODE and all(chunk.count == 1 for chunk in chunks):
            self._following = successor(packed, shape, self._table_width, len(chunks), batch.steps)
            pending.steps_left = batch.steps - 1
            if expected and np.array_equal(expected[0], packed):  # As in a burst, the last step has packed this one.
                packed, previous = expected[1], self._nothing_sampled
        self._pages, packed, logits, *hidden = program(self.weights, self._pages, packed, previous)
        if batch.kind is Kind.PREFILL:
            self._score(pending, *hidden)
        if pending.rows:
            pending.unsampled = packed, logits
        else:
            pending.unused_logits = logits
        return pending

    def launch_next(self, before: PendingStep) -> PendingStep:
        """Enqueues the next forward pass of a burst, on the inputs that the sampler packed."""
        _, packed = self._uploaded.pop("packed")
        program = self.programs.ready[Job.FORWARD, before.shape]
        self._pages, packed, logits = program(self.weights, self._pages, packed, self._nothing_sampled)[:3]
        return replace(before, sampled=None, top=None, unsampled=(packed, logits), steps_left=before.steps_left - 1)

    def sample(self, pending: PendingStep, masks: Mapping[int, np.ndarray]) -> None:
        """Enqueues the sampling of a forward pass, with the bitmasks of the rows that have one.

        The step before must have been read by now, since this one's tokens may overwrite its own.
        """
        assert pending.unsampled is not None
        (packed, logits), pending.unsampled, ready = pending.unsampled, None, self.programs.ready
        rows, (penalties, sampled) = len(logits), self._sampler_state or self._new_sampler_state()
        for sequence in pending.rows:
            if sequence.request.sampling.is_penalised and not sequence.slot_filled:
                row, sequence.slot_filled = Penalties.row(sequence, self._vocab), True
                penalties = ready[Job.FILL_SLOT, 1](penalties, np.int32(sequence.slot), row)
        mask = np.full((rows, mask_words(self._vocab)), -1, np.int32)
        for index, words in masks.items():
            mask[index] = words
        settings = self._upload("settings", pack_settings(pending.rows, rows))
        given = self._take_uploaded("mask", mask)  # A new mask takes the place that the last one frees just now.
        packed, penalties, pending.sampled, given = ready[Job.SAMPLE, rows](
            packed, penalties, sampled, given, logits, settings
        )
        self._sampler_state, self._uploaded["mask"] = (penalties, pending.sampled), (mask, given)
        if self._following is not None:
            self._uploaded["packed"] = self._following, packed
        if any(sequence.request.sampling.top_logprobs for sequence in pending.rows):
            pending.top = ready[Job.TOP, rows](logits)
        self._start_readback(pending)

    def read_tokens(self, pending: PendingStep) -> list[tuple[list[int], list[float]]]:
        """Waits for the device, and gives each step's tokens and log-probabilities."""
        assert pending.sampled is not None
        steps = self._readback.read(pending.sampled)[pending.steps - 1 :: -1]
        return [(tokens.tolist(), bits.view(np.float32).tolist()) for tokens, bits in steps]

    def _start_readback(self, pending: PendingStep) -> PendingStep:
        """So that the copies to the host are done by the time that they are read."""
        assert pending.sampled is not None
        self._readback.start(pending.sampled)
        for array in pending.top or ():
            array.copy_to_host_async()
        return pending

    def _score(self, pending: PendingStep, hidden: jax.Array) -> None:
        wanted, first_row = [], 0
        for chunk in pending.chunks:
            for position in chunk.scored:
                pending.scored.append((chunk.sequence, position))
                wanted.append((first_row + position - 1 - chunk.start, chunk.sequence.tokens[position]))
            first_row += chunk.count
        for block in batched(wanted, self._score_rows):
            rows_and_targets = np.zeros((2, self._score_rows), np.int32)
            rows_and_targets.T[: len(block)] = block
            pending.scores.append(self.programs.ready[Job.SCORE, len(hidden)](self.weights, hidden, rows_and_targets))

    def _arguments(self, job: Job, shape: Any) -> tuple[Any, ...]:
        """The shapes of what a program is called with."""

        def array(*dimensions: int, dtype: Any = jnp.int32) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(dimensions, dtype, sharding=self._sharding)

        def penalties(*rows: int) -> Penalties:
            return jax.tree.map(lambda a: array(*a.shape, dtype=a.dtype), Penalties.abstract(*rows, self._vocab))

        weights, sampled = self._structure[1], abstract(self._nothing_sampled)
        match job:
            case Job.STEP | Job.PROMPT | Job.FORWARD:
                packed = array(packed_size(shape, self._table_width))
                return weights, jax.tree.map(abstract, self._pages), packed, sampled
            case Job.SAMPLE:
                packed, logits = (
                    array(packed_size(Shape.decode(shape), self._table_width)),
                    self._arguments(Job.TOP, shape),
                )
                settings, mask = array(*pack_settings({}, shape).shape), array(shape, mask_words(self._vocab))
                return packed, penalties(self._max_batch), sampled, mask, *logits, settings
            case Job.FILL_SLOT:
                return penalties(self._max_batch), array(), penalties()
            case Job.TOP:
                return (array(shape, self._vocab, dtype=jnp.float32),)
            case Job.SCORE:
                hidden = array(shape, self.model.config.hidden_size, dtype=self.model.dtype)
                return weights, hidden, array(2, self._score_rows)

    def _new_sampler_state(self) -> tuple[Penalties, Sampled]:
        like = Penalties.abstract(self._max_batch, self._vocab), self._nothing_sampled
        return jax.tree.map(lambda array: jnp.zeros(array.shape, array.dtype, device=self._sharding), like)

    def _upload(self, name: str, values: np.ndarray) -> jax.Array:
        """Skipped while the values stay the same, as they do for most steps."""
        if name not in self._uploaded or not np.array_equal(self._uploaded[name][0], values):
            self._uploaded[name] = values, self._resident(values)
        return self._uploaded[name][1]

    def _take_uploaded(self, name: str, values: np.ndarray) -> Any:
        """The device's copy of these values if it has one, for a program that uses it up, or else the values."""
        held = self._uploaded.pop(name, None)
        return held[1] if held and np.array_equal(held[0], values) else values

    def _resident(self, values: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(values.shape, self._sharding, values.__getitem__)

    def _placed(self, leaf: Any) -> jax.Array:
        """What a user adds to a model may still be on the host, or on one device of a mesh."""
        if isinstance(leaf, jax.Array) and (self.model.mesh is None or isinstance(leaf.sharding, NamedSharding)):
            return leaf
        return jax.device_put(leaf, self._sharding)


def _surely_decodes(model: Model) -> bool:
    return not has_foreign_module(model) and is_stock(*(layer.self_attn.kv_a_layernorm for layer in model.layers))


def devices_of(model: Model) -> list[jax.Device]:
    """This host's devices that hold the model."""
    if model.mesh is not None:
        return list(model.mesh.local_devices)
    return list(next(leaf for leaf in jax.tree.leaves(model.norm) if isinstance(leaf, jax.Array)).devices())

"""The loop that joins the scheduler to the device. The host prepares each step while the device runs the one before."""

import math
import threading
import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

import jax

from dsv2.engine.answer import Answer
from dsv2.engine.compiler import use_persistent_cache
from dsv2.engine.completion import Completion
from dsv2.engine.pages import PagePool
from dsv2.engine.programs import Weights
from dsv2.engine.runner import Runner, devices_of
from dsv2.engine.scheduler import Batch, Scheduler
from dsv2.engine.shapes import Buckets, Shape, activation_bytes
from dsv2.engine.sizing import CachePlan, Demand, free_memory, pages_for
from dsv2.engine.step import Sampled, unpack
from dsv2.errors import Error
from dsv2.model import PAGE_SIZE, Model, abstract_model, page_bytes
from dsv2_kernels.routing import Route, RoutePolicy
from dsv2_platforms import current_choice


@dataclass(frozen=True)
class _Flight:
    """A step or a burst that the device has been given, and whose tokens the host has not read."""

    sampled: Sampled | None = None
    steps: int = 0
    rows: dict[Answer, int] = field(default_factory=dict)

    @property
    def is_awaited(self) -> bool:
        return any(answer.finish_reason is None for answer in self.rows)


@dataclass(eq=False)
class _Job:
    """One call's work. Only one job at a time holds pages: a stream that is left waiting is pre-empted by the next."""

    scheduler: Scheduler[Answer]
    demand: Demand
    weights: Weights = field(default_factory=list)
    flight: _Flight = field(default_factory=_Flight)
    begun: bool = False
    padding: Counter[Shape] = field(default_factory=Counter)  # Spent on larger shapes in place of each missing one.


class Engine:
    def __init__(
        self,
        model: Model,
        context: int,
        *,
        route: RoutePolicy | None = None,
        max_batch: int | None = None,
        step_tokens: int | None = None,
        cache_tokens: int | None = None,
    ) -> None:
        use_persistent_cache()
        self.model, self._context, self._devices = model, context, devices_of(model)
        # Routes are picked on the host, so one that overrides the model's needs only a stand-in without weights.
        self._planner = model if route is None else abstract_model(model.config, model.dtype, model.mesh, route)
        on_cpu = self._devices[0].platform == "cpu"
        self._buckets = Buckets.choose(model, on_cpu, free_memory(self._devices, model.mesh), max_batch, step_tokens)
        limits = self._buckets.limits
        self._plan = CachePlan(
            page_bytes=page_bytes(model.config, model.dtype),
            workspace=limits.step_tokens * activation_bytes(model),
            most=limits.batch * pages_for(context),
            fixed=None if cache_tokens is None else pages_for(cache_tokens),
            mesh=model.mesh,
        )
        self.pool = PagePool(0, PAGE_SIZE)
        self.compile_seconds = 0.0
        self._lock = threading.RLock()
        self._runner = Runner(model, limits.batch)
        self._job: _Job | None = None
        self._intact = False  # False from the start of a step to its end, so an interrupt anywhere leaves it false.

    def run(self, answers: Iterable[Answer], demand: Demand) -> Generator[list[Answer], None, None]:
        """Gives, step after step, the answers that have grown."""
        job = _Job(Scheduler(self._bounded(answers), self.pool, self._buckets.limits), demand)
        try:
            while grown := self._advance(job):
                yield grown
        finally:
            with self._lock:
                if self._job is job:
                    self._vacate()

    def complete(self, answers: list[Answer]) -> list[Completion]:
        with self._lock, closing(self.run(answers, Demand.of(answers))) as steps:
            for _ in steps:
                pass
        return [answer.completion() for answer in answers]

    def stream(self, answer: Answer) -> Generator[str, None, Completion]:
        with closing(self.run([answer], Demand.of([answer]))) as steps:
            shown = 0
            for _ in steps:
                yield from filter(None, answer.pieces[shown:])
                shown = len(answer.pieces)
        return answer.completion()

    def longest_prompt(self) -> int:
        """The most tokens that the cache could be made to hold."""
        return PAGE_SIZE * (self._plan.fixed or self._plan.room(self.pool.count, self._devices))

    def warm_up(self) -> None:
        """Fixes the cache at a size that holds the longest prompt, and compiles every shape for it."""
        with self._lock:
            self._prepare(pages_for(self._context), 1)
            self._plan = self._plan.fixed_at(self.pool.count)
            longest = min(self._context, self.pool.count * PAGE_SIZE)
            if self._planner.route.force is Route.DENSE and self.model.config.indexer:
                longest = min(longest, self.model.config.indexer.topk)
            self._compile(self._buckets.every_shape(self._planner, longest))

    def _advance(self, job: _Job) -> list[Answer]:
        """Runs steps until some answer grows, or all have ended."""
        with self._lock:
            if self._job is not job or self._runner.choice != current_choice():
                demand = job.demand
                job.weights = self._prepare(demand.working_set(self._buckets.limits.batch), demand.longest_prompt)
                job.scheduler.pool, self._job = self.pool, job
            self._intact = False
            grown: list[Answer] = []
            while not grown and ((batch := job.scheduler.schedule()) or job.flight.is_awaited):
                previous = job.flight
                job.flight = self._launch(job, self._buckets.spread(batch)) if batch else _Flight()
                grown = self._collect(job, previous)
            self._intact = True
            return grown

    def _launch(self, job: _Job, batch: Batch[Answer]) -> _Flight:
        shape = self._shape_for(job, batch)
        for chunk in batch.chunks:
            if chunk.request.started is None:
                chunk.request.started = self._clock()
        sampled = self._runner.launch(job.weights, batch, shape, job.flight.sampled, job.flight.rows)
        job.begun = True
        return _Flight(sampled, batch.steps, {c.request: row for row, c in enumerate(batch.chunks) if c.samples})

    def _collect(self, job: _Job, flight: _Flight) -> list[Answer]:
        if flight.sampled is None:
            return []
        steps, now = unpack(flight.sampled, flight.steps), self._clock()
        grown = [answer for answer in flight.rows if answer.finish_reason is None]
        for answer in grown:
            row = flight.rows[answer]
            for tokens, logprobs in steps:
                if math.isnan(logprobs[row]):
                    raise Error(f"The logits are not finite: a weight is broken, or {self.model.dtype} overflowed.")
                job.scheduler.deliver(answer, tokens[row])
                answer.record(logprobs[row], now)
                if answer.finish_reason is not None:  # The device has run on past it, and those tokens are dropped.
                    job.scheduler.finish(answer)
                    break
        return grown

    def _shape_for(self, job: _Job, batch: Batch[Answer]) -> Shape:
        """A call gets the shapes that suit its start. Later steps make do with larger ones while that is cheaper."""
        shape = self._buckets.shape(self._planner, batch)
        wanted = []
        if not job.begun and job.demand.decodes:
            wanted.append(self._buckets.decode_shape(job.demand.requests))
        if cover := shape.smallest_cover(self._runner.programs):
            job.padding[shape] += cover.padding(shape)
        if cover is None or job.padding[shape] > (self._buckets.patience if job.begun else 0):
            cover = shape
        if not all(shape in self._runner.programs for shape in (cover, *wanted)):
            jax.block_until_ready(job.flight.sampled)  # The clock stops for compiling, so the device must be idle too.
            self._compile([cover, *wanted])
        return cover

    def _compile(self, shapes: Iterable[Shape]) -> None:
        start = time.perf_counter()
        self._runner.compile(shapes)
        self.compile_seconds += time.perf_counter() - start

    def _clock(self) -> float:
        return time.perf_counter() - self.compile_seconds

    def _prepare(self, wanted_pages: int, prompt_tokens: int) -> Weights:
        """Takes the engine from whichever job had it, and catches up with the model and the cache's size."""
        self._vacate()
        intact, self._intact = self._intact, False
        weights, changed = self._runner.read_model()
        count = self._plan.size(self.pool.count, wanted_pages, prompt_tokens, self._devices)
        if count != self.pool.count or not intact:
            self._runner.allocate(count, min(count, pages_for(self._context)))
        if count != self.pool.count or not intact or changed:
            self.pool = PagePool(count, PAGE_SIZE)
        self._intact = True
        return weights

    def _vacate(self) -> None:
        job, self._job = self._job, None
        if job is None:
            return
        job.weights = []  # A stream that is left waiting must not keep replaced weights alive.
        if self._intact:
            self._intact = False
            job.scheduler.suspend()
            self._intact = True
        else:  # A step broke off: the pool may remember text that was never computed.
            self.pool = PagePool(self.pool.count, PAGE_SIZE)

    def _bounded(self, answers: Iterable[Answer]) -> Iterator[Answer]:
        for answer in answers:
            answer.max_length = min(answer.max_length, self.pool.count * PAGE_SIZE + 1)
            yield answer

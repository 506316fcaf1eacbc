"""The engine: add and abort requests, and step. The host prepares each step while the device runs the one before.

The requests and their outputs are the only state that has to be right. The schedule, the prefix cache and the device's
arrays are derived from them, and are made anew whenever a step or an abort did not run to its end.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter

import jax

from dsv2.engine.hosts import spans_hosts
from dsv2.engine.pages import PagePool
from dsv2.engine.programs import Job, Program
from dsv2.engine.request import Event, FinishReason, Matcher, Request
from dsv2.engine.runner import ModelChanged, PendingStep, Runner, devices_of, job_for
from dsv2.engine.sampler import allowed_tokens
from dsv2.engine.scheduler import Batch, Scheduler, Sequence
from dsv2.engine.shapes import Buckets, Shape, activation_bytes
from dsv2.engine.sizing import CachePlan, free_memory, pages_for, unpacking_bytes, working_set
from dsv2.errors import Error
from dsv2.model import PAGE_SIZE, Model, abstract_model, page_bytes
from dsv2_kernels.routing import Route, RoutePolicy
from dsv2_platforms import current_choice


@dataclass(frozen=True)
class Stats:
    """The engine's load at one moment, and its totals so far."""

    running: int = 0
    waiting: int = 0
    cache_tokens: int = 0
    cache_tokens_used: int = 0  # By running requests. The rest is free, or holds cached prefixes.
    prompt_tokens: int = 0
    cached_tokens: int = 0  # Those of the prompts that the prefix cache supplied.
    generated_tokens: int = 0
    preemptions: int = 0


class Engine:
    """For one thread at a time; `Loop` shares it among several."""

    def __init__(
        self,
        model: Model,
        context: int,
        matcher_for: Callable[[Request], Matcher],
        *,
        route: RoutePolicy | None = None,
        max_batch: int | None = None,
        step_tokens: int | None = None,
        cache_tokens: int | None = None,
        cache_dtype: str | None = None,
    ) -> None:
        self.model, self._context, self._devices = model, context, devices_of(model)
        self._matcher_for = matcher_for
        # Routes are picked on the host, so one that overrides the model's needs only a stand-in without weights.
        self._planner = model if route is None else abstract_model(model.config, model.dtype, model.mesh, route)
        on_cpu = self._devices[0].platform == "cpu"
        self.buckets = Buckets.choose(model, on_cpu, free_memory(self._devices, model.mesh), max_batch, step_tokens)
        limits = self.buckets.limits
        self.plan = CachePlan(
            page_bytes=page_bytes(model.config, model.dtype, model.mesh, cache_dtype),
            step_tokens=limits.step_tokens,
            token_bytes=activation_bytes(model),
            most=limits.batch * pages_for(context),
            fixed=None if cache_tokens is None else pages_for(cache_tokens),
            mesh=model.mesh,
            fp8_page_bytes=page_bytes(model.config, model.dtype, model.mesh, "fp8"),
            unpacking=unpacking_bytes(model),
        )
        # A CPU runs a small program at once, so a collective between steps could overtake a step's own and deadlock.
        self._runs_ahead = not (on_cpu and spans_hosts(model.mesh))
        self.compile_seconds = 0.0
        self._runner = Runner(model, limits.batch, self.buckets.score_rows, cache_dtype)
        self._totals: Counter[str] = Counter()
        self._arrivals: dict[int, Request] = {}  # Added since the last step.
        self._requests: dict[int, Request] = {}
        self._nan_retries: dict[int, Request] = {}  # They met a NaN, perhaps a neighbour's, and are run again alone.
        self._consistent = False  # False while derived state changes, so any interrupt leaves it false.
        self._scheduler = Scheduler(PagePool(0, PAGE_SIZE), limits)
        self._sequences: dict[int, Sequence] = {}
        self._pending = PendingStep()
        self._changed: dict[Request, None] = {}  # The requests that this step reports on.
        # For each shape that is not compiled, the padding spent on larger ones instead. None until work starts.
        self._padding: Counter[Shape] | None = None

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._arrivals)

    def add(self, request: Request) -> None:
        """A request that was aborted may be added again, and goes on from its output."""
        if request.id not in self._requests:
            self._arrivals[request.id] = request

    def abort(self, request_id: int) -> None:
        """Frees the request's pages. An id that is not running is ignored."""
        self._arrivals.pop(request_id, None)
        consistent, self._consistent = self._consistent and request_id not in self._nan_retries, False
        if not consistent and (self._sequences or self._scheduler.running):
            self._clear_schedule(self._scheduler.pool.count)
        self._remove(request_id)
        self._consistent = consistent

    def step(self) -> list[Event]:
        """Launches the next step and reads the one before. An error becomes that of the requests that it concerns."""
        consistent, self._consistent, self._changed = self._consistent, False, {}
        affected: Iterable[Request] = ()  # Those that an error would end. If it names none, it ends all.
        try:
            if self._arrivals or not consistent or self._runner.choice != current_choice():
                affected = list(self._arrivals.values())  # They are why the cache would grow.
                self._synchronise(consistent)
            before, retries = self._pending, len(self._nan_retries)
            if not self._changed:  # A caller hears of a refusal before any work is done.
                batch = self._scheduler.schedule()
                affected = _requests_of(batch or before)
                self._pending = self._launch(batch, before) if batch else PendingStep()
                while True:
                    affected = _requests_of(before)  # A device reports most errors only when the results are read.
                    self._collect(before)
                    affected = _requests_of(self._pending)
                    self._sample(self._pending)
                    if not self._runs_ahead:
                        self._pending.wait()
                    if not self._pending.steps_left or all(sequence.removed for sequence in self._pending.rows):
                        break
                    before, self._pending = self._pending, self._runner.launch_next(self._pending)
            # A new NaN needs a zeroed cache, and the end of a retry lets the other requests back in.
            self._consistent = retries == len(self._nan_retries) and not (retries and self._changed)
        except ModelChanged:
            pass  # The next step starts afresh, as after an interrupt.
        except (Error, jax.errors.JaxRuntimeError) as error:
            self._clear_schedule(self._scheduler.pool.count)
            for request in list(affected) or [*self._requests.values(), *self._arrivals.values()]:
                self._end(request, error=error)
        return [Event(request.id, request.ended) for request in self._changed]

    def warm_up(self, cache_tokens: int) -> None:
        """Fixes the cache at a size that holds that many tokens, if memory allows, and compiles every program."""
        self._consistent = False
        self._runner.read_model()
        count = self.plan.size(self._scheduler.pool.count, pages_for(cache_tokens), 1, self._devices)
        self._arrivals, self._requests, self._nan_retries = self._requests | self._arrivals, {}, {}  # They start again.
        self._reset(count, reallocate=True)
        self.plan = self.plan.fixed_at(count)
        longest = min(self._context, count * PAGE_SIZE)
        if self._planner.route.force is Route.DENSE and self.model.config.indexer:
            longest = min(longest, self.model.config.indexer.topk)
        shapes = list(self.buckets.every_shape(self._planner, longest))
        steps = [(job, shape) for job in (Job.STEP, Job.FORWARD) for shape in shapes]
        if self._runner.surely_decodes:
            steps += [(self._runner.programs.job_for_prompt(shape), shape) for shape in self.buckets.short_shapes()]
        self._compile(program for step in steps for program in self._runner.needs(*step))
        self._release_if_idle()
        self._consistent = True

    def stats(self) -> Stats:
        """Any thread may ask."""
        scheduler = self._scheduler
        return Stats(
            running=len(scheduler.running),
            waiting=max(len(self._requests) + len(self._arrivals) - len(scheduler.running), 0),
            cache_tokens=scheduler.pool.count * PAGE_SIZE,
            cache_tokens_used=(scheduler.pool.count - scheduler.pool.free) * PAGE_SIZE,
            preemptions=scheduler.preemptions,
            **dict(self._totals),
        )

    def _synchronise(self, consistent: bool) -> None:
        """Takes in the new requests, and any change to the model, the kernels or the size that the cache needs."""
        changed, current = self._runner.read_model(guess=consistent), self._scheduler.pool.count
        count = self._cache_size(current)
        if reset := changed or count != current or not consistent:
            self._reset(count, reallocate=count != current or not consistent)
        # Only now that the cache holds them. Until here, an interrupt leaves them to be sized again.
        arrivals = list(self._arrivals.values())
        self._requests |= self._arrivals
        self._arrivals = {}
        while self._nan_retries and not self._sequences:  # One at a time.
            self._enqueue(next(iter(self._nan_retries.values())))
        if not self._nan_retries:
            for request in list(self._requests.values()) if reset else arrivals:
                self._enqueue(request)
        self._release_if_idle()

    def _cache_size(self, current: int) -> int:
        """The pages to have from now on. Requests whose prompts cannot fit are refused."""
        for longest in sorted(self._arrivals.values(), key=attrgetter("prefill_tokens"), reverse=True):
            try:
                self.plan.size(current, pages_for(longest.prefill_tokens), longest.prefill_tokens, self._devices)
                break
            except Error as error:
                self._end(longest, error=error)
        if not self._arrivals:
            return current
        if self.plan.fixed:
            return self.plan.fixed
        wanted = working_set([*self._requests.values(), *self._arrivals.values()], self.buckets.limits.batch)
        count = self.plan.size(current, wanted, longest.prefill_tokens, self._devices)
        # Growing makes running requests start again, which a little more free memory does not justify.
        needed = any(request.max_length - 1 > current * PAGE_SIZE for request in self._arrivals.values())
        return count if needed or count >= 2 * current or not self._requests else current

    def _reset(self, count: int, *, reallocate: bool) -> None:
        """Empties the schedule and the prefix cache. If the allocation fails, the pool keeps its old size."""
        if reallocate and count:
            self._runner.allocate(count, min(count, pages_for(self._context)))
        self._clear_schedule(count)

    def _clear_schedule(self, count: int) -> None:
        scheduler = Scheduler(PagePool(count, PAGE_SIZE), self.buckets.limits)
        scheduler.preemptions = self._scheduler.preemptions
        self._scheduler, self._sequences, self._pending = scheduler, {}, PendingStep()

    def _enqueue(self, request: Request) -> None:
        output = request.output.ids
        max_length = min(request.max_length, self._scheduler.pool.count * PAGE_SIZE + 1)
        sequence = Sequence(request, request.prompt + output, max_length)
        self._sequences[request.id] = sequence
        self._scheduler.add(sequence)
        if request.ended:  # The step in which it ended was interrupted.
            self._end(request)
        else:
            self._advance(sequence, output)

    def _launch(self, batch: Batch, before: PendingStep) -> PendingStep:
        try:
            job, batch, shape = self._program_for(batch)
            now, pending = self._clock(), self._runner.launch(job, batch, shape, before)
        except Exception:
            self._runner.check_guess()  # A weight that the model no longer holds may have been deleted.
            raise
        self._runner.check_guess()
        for chunk in batch.chunks:
            if (request := chunk.sequence.request).started is None:
                request.started = now
                self._totals.update(prompt_tokens=len(request.prompt), cached_tokens=request.cached_tokens)
        return pending

    def _program_for(self, batch: Batch) -> tuple[Job, Batch, Shape]:
        job = job_for(batch)
        if self._runner.surely_decodes and (as_decode := self.buckets.short_prefill_as_decode(batch)):
            batch = as_decode
            if job is Job.STEP:
                job = self._runner.programs.job_for_prompt(self.buckets.shape(self._planner, batch))
        return job, batch, self._shape_for(job, batch)

    def _sample(self, pending: PendingStep) -> None:
        """The masks depend on the tokens just read. They are computed while the device runs the forward pass."""
        if pending.unsampled is None:
            return
        masks = {}
        for sequence, row in pending.rows.items():
            if sequence.removed or (request := sequence.request).is_plain:
                continue
            try:
                mask = allowed_tokens(request, self._matcher(sequence), self.model.config.vocab_size)
            except Error as error:
                self._end(request, error=error)
            else:
                if mask is not None:
                    masks[row] = mask
        self._runner.sample(pending, masks)

    def _collect(self, pending: PendingStep) -> None:
        if pending.scored:
            self._collect_scores(pending)
        if all(sequence.removed for sequence in pending.rows):
            return
        steps, top = self._runner.read_tokens(pending), pending.top and jax.device_get(pending.top)
        generated, now = 0, self._clock()
        for sequence, row in pending.rows.items():
            request, wanted = sequence.request, sequence.request.sampling.top_logprobs
            for tokens, logprobs in steps:
                # The device runs on past a stop token, and those tokens are dropped.
                if sequence.removed or not self._check_finite(sequence, logprobs[row]):
                    break
                alternatives = top.as_dict(row, wanted) if top and wanted else None
                request.output.append(tokens[row], logprobs[row], alternatives, now)
                generated += 1
                self._changed[request] = None
                self._nan_retries.pop(request.id, None)
                self._scheduler.deliver(sequence, tokens[row])
                self._advance(sequence, [tokens[row]])
        self._totals["generated_tokens"] += generated

    def _collect_scores(self, pending: PendingStep) -> None:
        scores, now = list(pending.read_scores()), self._clock()
        for (sequence, position), (logprob, top, row) in zip(pending.scored, scores, strict=False):
            request = sequence.request
            # After a pre-emption, a position may be computed twice.
            if not sequence.removed and position == request.next_score and self._check_finite(sequence, logprob):
                alternatives = top.as_dict(row, request.sampling.prompt_logprobs or 0)
                request.scores.append(request.prompt[position], logprob, alternatives, now)
                if request.next_score is None:
                    self._advance(sequence, [])

    def _advance(self, sequence: Sequence, tokens: list[int]) -> None:
        """Tells the grammar of a sequence's new tokens, and ends the request if they complete it."""
        request = sequence.request
        if tokens and tokens[-1] in request.sampling.stop_tokens:
            return self._end(request, "stop")
        try:
            if tokens and (matcher := self._matcher(sequence)):
                for token in tokens:
                    matcher.consume(token)
                if matcher.finished:
                    return self._end(request, "stop")
        except Error as error:
            return self._end(request, error=error)
        if len(sequence.tokens) >= sequence.max_length and request.next_score is None:
            self._end(request, "length")

    def _matcher(self, sequence: Sequence) -> Matcher | None:
        """Made at its first use, so that a long queue holds none."""
        if sequence.matcher is None and sequence.request.grammar is not None:
            sequence.matcher = self._matcher_for(sequence.request)
        return sequence.matcher

    def _check_finite(self, sequence: Sequence, logprob: float) -> bool:
        """False for a NaN, which takes the sequence out of the schedule.

        A NaN spreads to a prompt's neighbours in a step, and to the next user of its pages. So a request fails only
        once it has met one alone and in a zeroed cache.
        """
        if not math.isnan(logprob):
            return True
        request = sequence.request
        if request.id in self._nan_retries:
            cause = f"The logits are not finite: a weight is broken, or {self.model.dtype} overflowed."
            self._end(request, error=Error(cause))
        else:
            self._nan_retries[request.id] = request
            self._scheduler.remove(self._sequences.pop(request.id))
        return False

    def _end(self, request: Request, reason: FinishReason | None = None, error: Exception | None = None) -> None:
        if not request.ended:
            request.finish_reason, request.error = reason, error
        self._changed[request] = None
        self._arrivals.pop(request.id, None)
        self._remove(request.id)

    def _remove(self, request_id: int) -> None:
        self._nan_retries.pop(request_id, None)
        self._requests.pop(request_id, None)
        if sequence := self._sequences.pop(request_id, None):
            self._scheduler.remove(sequence)
        self._release_if_idle()

    def _release_if_idle(self) -> None:
        if not self.busy:  # An idle engine must not keep replaced weights alive.
            self._runner.weights, self._padding = [], None

    def _shape_for(self, job: Job, batch: Batch) -> Shape:
        """Compiles what the step needs. After the first step, a larger compiled shape serves while that is cheaper."""
        runner, shape, programs = self._runner, self.buckets.shape(self._planner, batch), []
        budget = 0 if self._padding is None else self.buckets.padding_budget
        if self._padding is None:
            self._padding = Counter()
            if decoding := [r for r in self._requests.values() if r.max_length > len(r.prompt) + 1]:
                decode_job = Job.STEP if all(request.is_plain for request in decoding) else Job.FORWARD
                programs.append((decode_job, self.buckets.decode_shape(len(self._requests))))
        if (job, shape) not in runner.programs.ready and (cover := shape.smallest_cover(runner.programs.shapes(job))):
            self._padding[shape] += cover.padding(shape)
            # With several clients, one's padding would hold up the others' answers.
            if self._padding[shape] <= budget and len({request.client for request in self._requests.values()}) == 1:
                shape = cover
        programs += runner.needs(job, shape, batch.chunks)
        if not all(map(runner.programs.ready.__contains__, programs)):
            runner.check_guess()
            self._pending.wait()  # The clock stops for compiling, so the device must be idle too.
            self._compile(programs)
        return shape

    def _compile(self, programs: Iterable[Program]) -> None:
        start = time.perf_counter()
        self._runner.compile(programs)
        self.compile_seconds += time.perf_counter() - start

    def _clock(self) -> float:
        return time.perf_counter() - self.compile_seconds


def _requests_of(step: Batch | PendingStep) -> Iterator[Request]:
    return (chunk.sequence.request for chunk in step.chunks)

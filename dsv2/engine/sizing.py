"""How many pages the cache gets: what the work needs, in a few coarse sizes, and never more than the memory holds."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import jax
from jax.sharding import Mesh

from dsv2.engine.hosts import from_every_host
from dsv2.engine.request import Request
from dsv2.errors import Error
from dsv2.memory import describe_bytes, free_bytes, memory_advice
from dsv2.model import PAGE_SIZE, Model
from dsv2.model.layers import whole_weights
from dsv2.model.sharding import tensor_size
from dsv2_kernels.quantised import Quantised

SMALLEST = 8192 // PAGE_SIZE
SPARE_BYTES = 512 << 20  # For logits, masks, library workspaces and the allocator's gaps.


def working_set(requests: Collection[Request], max_batch: int) -> int:
    """The pages that a full batch of average requests takes, or the longest request if that is more."""
    pages = [pages_for(request.max_length - 1) for request in requests]  # The last token is never computed.
    return max(*pages, sum(pages) * min(len(pages), max_batch) // len(pages))


def unpacking_bytes(model: Model) -> int:
    """A device's part of the largest quantised projection, often the head. For many tokens XLA unpacks it whole."""
    weights = whole_weights(model)
    largest = max((weight.size for weight in weights if isinstance(weight, Quantised) and weight.ndim == 2), default=0)
    return largest * model.dtype.itemsize // tensor_size(model.mesh)


@dataclass(frozen=True)
class CachePlan:
    page_bytes: int
    step_tokens: int
    token_bytes: int  # Of one token's activations in a step.
    most: int  # More pages than this could never be in use at once.
    fixed: int | None
    mesh: Mesh | None = None
    fp8_page_bytes: int | None = None  # For the advice in a refusal.
    unpacking: int = 0  # Bytes to leave for `unpacking_bytes`.

    @property
    def workspace(self) -> int:
        return self.step_tokens * self.token_bytes

    @property
    def reserved(self) -> int:
        return self.workspace + self.unpacking + SPARE_BYTES

    def fixed_at(self, pages: int) -> "CachePlan":
        return replace(self, fixed=pages)

    def check(self, prompt_tokens: int) -> None:
        if self.fixed and prompt_tokens > self.fixed * PAGE_SIZE:
            raise Error(f"A prompt has {prompt_tokens:,} tokens, but the cache is fixed at {self.fixed * PAGE_SIZE:,}.")

    def room(self, current: int, devices: list[jax.Device]) -> int:
        """The most pages that the memory holds."""
        return current + max(free_memory(devices, self.mesh) - self.reserved, 0) // self.page_bytes

    def size(self, current: int, wanted: int, prompt_tokens: int, devices: list[jax.Device]) -> int:
        """The pages to have for work that wants that many, and has a prompt that long. The cache never shrinks."""
        self.check(prompt_tokens)
        count = self.fixed or max(current, min(_round_up(wanted), self.most))
        if count > current:
            needed, room = self.fixed or pages_for(prompt_tokens), self.room(current, devices)
            if needed > room:
                free, spare = free_memory(devices, self.mesh) + current * self.page_bytes, self.reserved
                raise Error(
                    f"A cache for {needed * PAGE_SIZE:,} tokens and a step's workspace need "
                    f"{describe_bytes(needed * self.page_bytes + spare)}, but {describe_bytes(free)} are free beside "
                    f"the weights. {self._advice(needed, free - spare)}{memory_advice(devices[0])}"
                )
            count = min(count, max(_round_down(room), needed, current))
        return count

    def _advice(self, pages: int, room: int) -> str:
        """The settings with which a cache would fit in `room` bytes."""
        advice = ""
        if self.fp8_page_bytes and pages * self.fp8_page_bytes <= room:
            advice += "It would fit with --cache-dtype fp8 (cache_dtype= in Python). "
        left = self.workspace + room - pages * self.page_bytes
        if (step := left // self.token_bytes) >= PAGE_SIZE:
            advice += f"It would fit with step_tokens={step} (--step-tokens for a server). "
        if (tokens := room // self.page_bytes * PAGE_SIZE) > 0:
            setting = " for --cache-tokens (cache_tokens= in Python)" if self.fixed else ""
            advice += f"As it is, {tokens:,} tokens is the most{setting}. "
        return advice


def free_memory(devices: list[jax.Device], mesh: Mesh | None) -> int:
    """The least on any device of any host."""
    free = free_bytes(devices)
    return min(from_every_host(2**62 if free is None else max(free, 0), mesh))


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def _round_up(pages: int) -> int:
    """The cache's size is part of every compiled shape, so it grows fourfold and seldom."""
    size = SMALLEST
    while size < pages:
        size *= 4
    return size


def _round_down(pages: int) -> int:
    """To four significant bits: free memory is never quite the same twice, and JAX's cache should still hit."""
    dropped = max(pages.bit_length() - 4, 0)
    return pages >> dropped << dropped

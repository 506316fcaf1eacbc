"""The CUDA candidates. mma.cu and wgmma.cu describe their tilings; `sparse_mla` runs on the same two kernels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, Shaped

from dsv2_kernels.cache_format import needs_plain_cache
from dsv2_kernels.cuda import cache_flags, custom_call, handler, needs_16_bits, sms
from dsv2_kernels.mla_decode.reference import Signature
from dsv2_platforms import Candidate, CustomCall, Requires, Sm, Target

SHARING_WORDS = 4  # Of int32, in the note that tells the merge which workers shared a sequence.
BLOCK_RESERVE = 1024  # The bytes of shared memory that CUDA takes for each further block on an SM.


@dataclass(frozen=True)
class Kernel:
    """One tiling, as its source file defines it."""

    name: str
    requires: Requires
    widths: tuple[tuple[int, int], ...]  # (latent, rope)
    min_heads: int
    block_heads: int
    tile_rows: int
    stages: range  # The depths of pipeline that it can run with.
    spare_bytes: int  # Shared memory besides the stages.
    reads_fp8: bool = False

    @property
    def custom_call(self) -> CustomCall:
        symbols = f"Attend{self.name.title()}", f"Merge{self.name.title()}"
        return custom_call(
            Path(__file__).with_name(f"{self.name}.cu"),
            *symbols,
            BLOCK_HEADS=self.block_heads,
            TILE_ROWS=self.tile_rows,
            MOST_STAGES=self.stages[-1],
            SPARE_BYTES=self.spare_bytes,
            SHARING_WORDS=SHARING_WORDS,
        )

    def accepts(self, signature: Signature) -> str | None:
        if reason := needs_16_bits(signature.dtype):
            return reason
        if not self.reads_fp8 and (reason := needs_plain_cache(signature.cache_dtype)):
            return reason
        if (signature.latent, signature.rope) not in self.widths:
            built = " or ".join(f"{latent}+{rope}" for latent, rope in self.widths)
            return f"needs cache rows of {built} values, not {signature.latent}+{signature.rope}"
        if signature.page_size.bit_count() != 1:
            return f"needs a page size that is a power of two, not {signature.page_size}"
        if signature.scale <= 0:
            return f"needs a positive scale, not {signature.scale}"
        if signature.heads < self.min_heads:
            return f"is for {self.min_heads} heads or more, not {signature.heads}"
        return None

    def shared_memory(self, signature: Signature, stages: int | None = None) -> int:
        return self.spare_bytes + (stages or self.stages[0]) * self.tile_rows * signature.cache_format.row_bytes

    def run(
        self,
        target: Target,
        signature: Signature,
        q: Float[Array, "batch heads width"],
        pages: Shaped[Array, "pages page_size stored"],
        table: Int[Array, "batch entries"],
        lengths: Int[Array, " batch"] | None = None,
    ) -> Float[Array, "batch heads latent"]:
        """Without `lengths`, the table's entries are slots and not pages."""
        device, heads = target.device, signature.heads
        attend, merge = self.custom_call.symbols
        room = device.shared_memory or 0
        # Two blocks share an SM if they unpack fp8 and both fit at full depth. Otherwise every block has one to itself.
        paired = signature.cache_dtype and 2 * self.shared_memory(signature, self.stages[-1]) + BLOCK_RESERVE <= room
        stages = max((n for n in self.stages if self.shared_memory(signature, n) <= room), default=self.stages[0])
        # A worker is one block for each group of heads.
        groups = math.ceil(heads / self.block_heads)
        workers = max(sms(target) * (2 if paired else 1) // groups, 1)
        # Dealing many sparse queries in turn evens out a prompt whose first tokens have few slots, and needs no merge.
        split = lengths is not None or len(q) < 8 * workers

        results = (
            jax.ShapeDtypeStruct((len(q), heads, signature.latent), q.dtype),
            jax.ShapeDtypeStruct((2 * workers, heads, signature.latent), jnp.float32),
            jax.ShapeDtypeStruct((2 * workers, heads), jnp.float32),
            jax.ShapeDtypeStruct((2 * workers, SHARING_WORDS), jnp.int32),
        )
        operands = (q, pages, table) if lengths is None else (q, pages, table, lengths)
        out, *parts = handler(target, attend, results)(
            *operands, scale=np.float32(signature.scale), stages=np.int32(stages), split=split
        )
        if not split:
            return out
        # In a short step the merge keeps to a block or two an SM, which leaves room for later kernels to start.
        blocks = 4 * groups if heads > 16 or len(q) > 32 else 2 if len(q) > 4 else 1
        return handler(target, merge, results[0], input_output_aliases={0: 0})(out, *parts, blocks=np.int32(blocks))

    def candidate(self, examples: Callable[[Signature], Sequence[tuple[Any, ...]]]) -> Candidate[Signature]:
        return Candidate(
            f"cuda_{self.name}",
            self.run,
            self.requires,
            self.accepts,
            self.shared_memory,
            self.custom_call,
            examples,
            cache_flags,
        )


WGMMA = Kernel(
    "wgmma",
    Requires(platforms=("cuda",), exact_sm=Sm(9, 0)),
    widths=((512, 64),),
    min_heads=17,
    block_heads=64,
    tile_rows=64,
    stages=range(3, 4),
    spare_bytes=11168,
)
MMA = Kernel(
    "mma",
    Requires(platforms=("cuda",), min_sm=Sm(8, 0)),
    widths=((512, 64), (192, 192)),
    min_heads=1,
    block_heads=16,
    tile_rows=32,
    stages=range(2, 4),
    spare_bytes=9472,
    reads_fp8=True,
)

"""The CUDA candidates. mma.cu and wgmma.cu describe their tilings; `sparse_mla` runs on the same two kernels."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from dsv2_kernels.mla_decode.reference import Signature
from dsv2_platforms import Candidate, CustomCall, Requires, Sm, Target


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

    @property
    def custom_call(self) -> CustomCall:
        source = Path(__file__).with_name(f"{self.name}.cu")
        return CustomCall(source, (f"MlaDecode{self.name.title()}", f"SparseMla{self.name.title()}"))

    def accepts(self, signature: Signature) -> str | None:
        if signature.dtype != "bfloat16":
            return f"needs bfloat16, not {signature.dtype}"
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
        return self.spare_bytes + (stages or self.stages[0]) * self.tile_rows * signature.width * 2

    def call(
        self,
        operation: str,
        target: Target,
        signature: Signature,
        q: Float[Array, "batch heads width"],
        pages: Float[Array, "pages page_size width"],
        *tables: Int[Array, "batch ..."],
    ) -> Float[Array, "batch heads latent"]:
        device, heads = target.device, signature.heads
        stages = max(
            (n for n in self.stages if self.shared_memory(signature, n) <= (device.shared_memory or 0)),
            default=self.stages[0],
        )
        # A worker is one block for each group of heads, and every block has a multiprocessor to itself.
        workers = max((device.cores or 1) // math.ceil(heads / self.block_heads), 1)
        results = (
            jax.ShapeDtypeStruct((len(q), heads, signature.latent), q.dtype),
            jax.ShapeDtypeStruct((2 * workers, heads, signature.latent), jnp.float32),
            jax.ShapeDtypeStruct((2 * workers, heads), jnp.float32),
            jax.ShapeDtypeStruct((2 * workers, 4), jnp.int32),
        )
        attend = jax.ffi.ffi_call(target.ffi(operation + self.name.title()), results)
        return attend(q, pages, *tables, scale=np.float32(signature.scale), stages=np.int32(stages))[0]

    def candidate(self, operation: str) -> Candidate[Signature]:
        return Candidate(
            f"cuda_{self.name}",
            functools.partial(self.call, operation),
            self.requires,
            self.accepts,
            self.shared_memory,
            self.custom_call,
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
    spare_bytes=8320,
)

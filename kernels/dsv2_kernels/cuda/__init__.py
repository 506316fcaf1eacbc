"""The headers that CUDA candidates share, and the Python side of building and calling them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax

from dsv2_kernels.cuda.weights import STEP, loader_flags
from dsv2_kernels.tokens import FEW
from dsv2_platforms import CustomCall, Requires, Sm, Target
from dsv2_platforms.devices import attached

AMPERE_OR_LATER = Requires(platforms=("cuda",), min_sm=Sm(8, 0))
TILE_ROWS = 16  # The weight rows that a warp multiplies at a time (skinny.cuh).
SKINNY_SIZES = {"FEW": FEW, "STEP": STEP}  # For every source that includes skinny.cuh.


def dtype_flags(signature: Any) -> tuple[str, ...]:
    """What makes `Elem` (common.cuh) the signature's dtype."""
    return ("-DDSV2_FLOAT16",) if signature.dtype == "float16" else ()


def weight_flags(signature: Any) -> tuple[str, ...]:
    """The same, and what makes the loader (weights.cuh) read the kind of the signature's first weight."""
    return *dtype_flags(signature), *loader_flags(signature.formats[0] if signature.formats else None)


def cache_flags(signature: Any) -> tuple[str, ...]:
    """The dtype's, and what makes a cache row (fp8_cache.cuh) one of the signature's format."""
    return *dtype_flags(signature), *(("-DDSV2_FP8_CACHE",) if signature.cache_dtype == "fp8" else ())


def needs_16_bits(dtype: str) -> str | None:
    return None if dtype in ("bfloat16", "float16") else f"needs bfloat16 or float16, not {dtype}"


def custom_call(source: Path, *symbols: str, **sizes: int) -> CustomCall:
    """`sizes` are those that Python relies on. The source gets each as PYTHON_<NAME>, and must `static_assert` it."""
    return CustomCall(source, symbols, tuple(f"-DPYTHON_{name}={size}" for name, size in sizes.items()))


def handler(target: Target, symbol: str, results: Any, **options: Any) -> Callable[..., Any]:
    """`jax.ffi.ffi_call` for a handler that launch.cuh exports."""
    if attached("cuda"):
        from dsv2_kernels.cuda import early_start  # It imports protobuf, which a CPU or TPU has no use for.

        early_start.install()
    return partial(jax.ffi.ffi_call(target.ffi(symbol), results, **options), early_start=False)


def sms(target: Target) -> int:
    """Take the count from here and not from the driver, so that a probe can try the kernel with fewer."""
    return target.device.cores or 1


def refusal(dtype: str, max_tokens: int | None, token_limit: int, **widths: int) -> str | None:
    """Why a kernel for few tokens cannot serve a call that sums over these widths, or None."""
    if reason := needs_16_bits(dtype):
        return reason
    if max_tokens is None or max_tokens > token_limit:
        return f"serves at most {token_limit} tokens"
    return needs_whole_steps(**widths)


def needs_whole_steps(**widths: int) -> str | None:
    for name, width in widths.items():
        if width % STEP:
            return f"needs {name} to be a multiple of {STEP}, not {width}"
    return None

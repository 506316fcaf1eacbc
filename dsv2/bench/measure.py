"""Timing, and the two ceilings that every figure is compared with."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


@dataclass(frozen=True)
class Case:
    """One call to time, with the least work that any implementation of it must do."""

    name: str
    function: Callable[..., Any]
    arguments: Callable[[], tuple[Any, ...]]  # Made on demand: only one case's arrays are alive at a time.
    flops: float = 0
    bytes: float = 0


def seconds(
    function: Callable[..., Any],
    *arguments: Any,
    wait: Callable[[Any], Any] = jax.block_until_ready,
    budget: float = 0.02,
) -> float:
    """The time of one call: the median of five bursts of back-to-back calls, each about `budget` seconds long."""

    def burst(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = function(*arguments)
        wait(result)
        return (time.perf_counter() - start) / calls

    burst(1)
    calls = max(2, round(budget / burst(2)))
    return statistics.median(burst(calls) for _ in range(5))


def rested_seconds(function: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    """`seconds` after a pause: a GPU lowers its clock under load, and one case must not pay for the one before."""
    jax.block_until_ready(arguments)
    time.sleep(0.25)
    return seconds(function, *arguments, **options)


@jax.jit
def run_backward(pull: Callable[[Any], Any], cotangent: Any) -> Any:
    """The function that `jax.vjp` gave, as a program of its own."""
    return pull(cotangent)


def normal(*shape: int, seed: int = 0, scale: float = 1.0, dtype: DTypeLike = jnp.bfloat16) -> jax.Array:
    """Random data: a GPU multiplies zeros faster than real numbers."""
    return _normal(jax.random.key(seed, impl="rbg"), scale, shape, dtype)


@jax.jit(static_argnums=(2, 3))
def _normal(key: jax.Array, scale: float, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    return (scale * jax.random.normal(key, shape)).astype(dtype)


@dataclass(frozen=True)
class Ceilings:
    """What this device does on the easiest work there is."""

    bandwidth: float  # Bytes read and written a second, in a large copy.
    matmul: float  # FLOP/s in a large square bf16 product.

    @classmethod
    def measure(cls) -> "Ceilings":
        side, words = (1024, 1 << 25) if jax.default_backend() == "cpu" else (8192, 1 << 28)
        data, matrix = normal(words, dtype=jnp.float32), normal(side, side)
        copying, multiplying, other = (
            jax.jit(lambda x: x + 1),
            jax.jit(lambda a, b: a @ b.T),
            normal(side, side, seed=1),
        )
        # The best of three: a ceiling measured in a bad moment would flatter every figure.
        rounds = [(rested_seconds(copying, data), rested_seconds(multiplying, matrix, other)) for _ in range(3)]
        copy, product = map(min, zip(*rounds, strict=True))
        return cls(2 * data.nbytes / copy, 2 * side**3 / product)

    def floor(self, flops: float, bytes: float) -> float:
        """The seconds below which that work cannot be done."""
        return max(flops / self.matmul, bytes / self.bandwidth)

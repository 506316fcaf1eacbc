"""Decides whether a candidate's result matches the reference's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# The error allowed, as a share of the element's size plus the typical size in its array. The 16-bit limits leave room
# for a few roundings of intermediate values, and none for a dropped key, tile or term.
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 2**-7, "bfloat16": 2**-5, "float8_e4m3fn": 2**-2}


def coarsest_tolerance(*trees: Any) -> float:
    """The tolerance of the least precise floating-point array among `trees`."""
    names = {leaf.dtype.name for leaf in jax.tree.leaves(trees)}
    return max((TOLERANCES[name] for name in names & TOLERANCES.keys()), default=0.0)


def mismatch(got: Any, want: Any, tolerance: float) -> str | None:
    """Why two arrays differ, or None. Integers, infinities and NaNs must agree exactly."""
    got, want = np.asarray(got), np.asarray(want)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"is {got.dtype}{list(got.shape)}, but the reference gives {want.dtype}{list(want.shape)}"
    if jnp.issubdtype(want.dtype, jnp.floating):
        got, want = got.astype(np.float64), want.astype(np.float64)
        sizes = np.abs(want[np.isfinite(want) & (want != 0)])
        typical = np.sqrt(np.mean(sizes**2)) if sizes.size else 0.0
        wrong = ~np.isclose(got, want, rtol=tolerance, atol=tolerance * typical, equal_nan=True)
    else:
        wrong = got != want
    if not wrong.any():
        return None
    first = tuple(int(i) for i in np.argwhere(wrong)[0])
    return (
        f"differs in {wrong.sum()} of {wrong.size} elements: "
        f"{got[first]:.6g} at {list(first)}, where the reference gives {want[first]:.6g}"
    )


def compare_by_dtype(signature: Any, arrays: tuple[Any, ...], got: Any, want: Any) -> str | None:
    """The default comparison: each output is held to the least precise dtype among itself and the inputs."""
    structures: list[Any] = [jax.tree.structure(got), jax.tree.structure(want)]
    if structures[0] != structures[1]:
        return f"returns {structures[0]}, but the reference returns {structures[1]}"
    for index, (ours, theirs) in enumerate(zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)):
        if reason := mismatch(ours, theirs, coarsest_tolerance(arrays, theirs)):
            return f"output {index} {reason}"
    return None

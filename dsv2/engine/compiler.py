"""How the engine's programs are compiled: XLA's options, and JAX's cache on disk."""

import os
from contextlib import suppress
from pathlib import Path

import jax

_CUDA_OPTIONS: dict[str, str | bool | int] = {
    # What our kernels leave of the matrix products goes to cuBLAS, which takes no time to compile or tune.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
    # A decode step is hundreds of launches of a few microseconds each, so all of it has to be one CUDA graph.
    "xla_gpu_graph_min_graph_size": 1,
}


def compiler_options(platform: str) -> dict[str, str | bool | int]:
    """An option that the user set in XLA_FLAGS is left alone."""
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in _CUDA_OPTIONS.items() if platform == "cuda" and name not in flags}


def use_persistent_cache() -> None:
    """Keeps compiled programs between runs, unless the user has chosen a folder or none can be written."""
    if jax.config.jax_compilation_cache_dir is not None:
        return
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dsv2" / "jax"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))

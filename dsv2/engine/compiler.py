"""How the engine's programs are compiled: XLA's options, and JAX's cache on disk."""

import os
from contextlib import suppress

import jax
from jax.experimental.compilation_cache import compilation_cache

from dsv2_platforms.store import cache_folder


def compiler_options(platform: str, *, graph: bool = True) -> dict[str, str | bool | int]:
    """`graph` is for a program that is run again and again on the same buffers. What XLA_FLAGS sets is left alone."""
    if platform != "cuda":
        return {}
    # What our kernels leave of the matrix products goes to cuBLAS, which takes no time to compile or tune.
    options: dict[str, str | bool | int] = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
    # Merging two products of one input would copy their weights side by side, in every step.
    options["xla_gpu_dot_merger_threshold_mb"] = 0
    # A CUDA graph saves every launch's overhead, but has to be patched whenever a buffer's address changes.
    options |= {"xla_gpu_graph_min_graph_size": 1} if graph else {"xla_gpu_enable_command_buffer": ""}
    return {name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")}


def use_persistent_cache() -> None:
    """Keeps compiled programs between runs, unless the user has chosen a folder or none can be written."""
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        # Only the first host writes the cache, and a CPU program read from it deadlocks with one that a peer compiled.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
        return
    if jax.config.jax_compilation_cache_dir is not None:
        return
    with suppress(OSError, RuntimeError):
        folder = cache_folder() / "jax"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))

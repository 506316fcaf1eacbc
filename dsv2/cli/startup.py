"""What has to happen before JAX opens a device."""

import os
import re
import sys

from dsv2.errors import Error

_ALLOCATOR_LIMITS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def start(kernels: str | None = None, hosts: str | None = None) -> None:
    """Applies `--kernels` and `--hosts`. Call it first in a command, before anything asks for a device."""
    if not any(name in os.environ for name in _ALLOCATOR_LIMITS):
        # JAX's 75% is too little for V2-Lite on a 40 GB card. The rest is for the driver and the kernels' probes.
        os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.92"
    if hosts is not None:
        _join_hosts(hosts)
    if kernels is not None:
        import dsv2_kernels  # noqa: F401  Importing it declares the operations that the rules name.
        from dsv2_platforms import set_kernels

        set_kernels(kernels)


def _join_hosts(hosts: str) -> None:
    import jax

    if hosts == "auto":
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise Error(f"--hosts auto found no cluster ({error}). Give COORDINATOR:PORT,COUNT,INDEX.") from error
    elif (match := re.fullmatch(r"(.+:\d+),(\d+),(\d+)", hosts)) and int(match[3]) < int(match[2]):
        jax.distributed.initialize(match[1], int(match[2]), int(match[3]), cluster_detection_method="deactivate")
    else:
        raise Error(f"--hosts must be auto or COORDINATOR:PORT,COUNT,INDEX with INDEX below COUNT, not {hosts!r}.")
    # Gloo and NCCL print to standard output, among the results. From here on only Python can write there.
    sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace")
    os.dup2(2, 1)

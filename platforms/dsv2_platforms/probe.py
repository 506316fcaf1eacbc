"""The last steps of the gate: compile a candidate, launch it on its examples, compare with the reference."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax

from dsv2_platforms.candidate import Target
from dsv2_platforms.devices import Device, attached
from dsv2_platforms.errors import BuildFailed, NotBuilt
from dsv2_platforms.targets import private_target
from dsv2_platforms.verdict import Status, Verdict, abridge, out_of_memory

_FULL = re.compile(
    r"RESOURCE_EXHAUSTED|out.of.memory|MemoryError|MemoryAllocation|ALLOC(?:ATION)?_FAILED|bad_alloc", re.IGNORECASE
)
# A kernel that overflows on-chip memory reports it in the same words, but would do so on an empty device too.
_ON_CHIP = re.compile(r"\b[sv]mem\b|shared memory|too many resources|OUT_OF_RESOURCES", re.IGNORECASE)
_NO_ASSEMBLER = re.compile(
    r"ptxas.*(?:too old|not found|Unsupported \.version)|(?:find|locate).*(?:ptxas|libdevice)|libdevice not found"
    r"|No PTX compilation provider"
)


@dataclass(frozen=True)
class Probe:
    """All that a child process needs to try one candidate."""

    run: Callable[..., Any]
    reference: Callable[..., Any]
    examples: Callable[[Any], Sequence[tuple[Any, ...]]]
    compare: Callable[..., str | None]
    signature: Any
    device: Device
    library: Path | None = None
    symbols: tuple[str, ...] = ()


def says_full(message: str) -> bool:
    return bool(_FULL.search(message)) and not _ON_CHIP.search(message)


def _failure(error: Exception, otherwise: Status | None, prefix: str = "") -> Verdict:
    message = f"{prefix}{type(error).__name__}: {error}"
    if isinstance(error, NotBuilt | BuildFailed):
        return Verdict(Status.NOT_BUILT if isinstance(error, NotBuilt) else Status.BUILD_FAILED, str(error))
    if says_full(message):
        return out_of_memory(message)
    if _NO_ASSEMBLER.search(message):
        return Verdict(Status.NOT_BUILT, f"{abridge(message)}: pip install --upgrade 'dsv2[cuda13]' or 'dsv2[cuda12]'")
    return Verdict(otherwise, abridge(message))


def expected_results(reference: Callable[..., Any], signature: Any, examples: Sequence[Any]) -> list[Any]:
    """The reference's results, from the host if it can: that takes no device memory and shares no device's faults."""
    host = next(iter(attached("cpu")), None)
    options = {"xla_backend_optimization_level": 0} if host else None  # It runs only once.
    formula = jax.jit(lambda *arrays: reference(signature, *arrays), compiler_options=options)
    with jax.default_device(host):
        return [jax.device_get(formula(*example)) for example in examples]


def _launch_modes(probe: Probe) -> list[dict[str, Any]]:
    """Compiler options for each way in which XLA may launch the candidate."""
    if probe.device.platform != "cuda":
        return [{}]
    untuned = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    in_a_graph = {**untuned, "xla_gpu_graph_min_graph_size": 1}
    # A custom call takes another path through its own code when it is put in a CUDA graph.
    return [in_a_graph, {**untuned, "xla_gpu_enable_command_buffer": ""}] if probe.library else [in_a_graph]


def run_probe(probe: Probe, device: Any, before_candidate: Callable[[], None]) -> Verdict:
    """Runs here and now. Nothing that happens before `before_candidate` is called is the candidate's fault."""
    try:
        examples = probe.examples(probe.signature)
        if not examples:
            return Verdict(None, "the operation gives no example for this signature")
        expected = expected_results(probe.reference, probe.signature, examples)
    except Exception as error:
        return _failure(error, None, "the operation's examples or reference raised ")

    before_candidate()
    try:
        target = private_target(probe.library, probe.symbols, probe.device) if probe.library else Target(probe.device)
        run = partial(probe.run, target, probe.signature)
        with jax.default_device(device):
            launches = [
                (index, kernel.lower(*example).compile())
                for kernel in [jax.jit(run, compiler_options=options) for options in _launch_modes(probe)]
                for index, example in enumerate(examples)
            ]
    except Exception as error:
        return _failure(error, Status.BUILD_FAILED)

    for index, program in launches:
        try:
            got = jax.device_get(program(*examples[index]))
        except Exception as error:
            return _failure(error, Status.LAUNCH_FAILED)
        try:
            with jax.default_device(next(iter(attached("cpu")), device)):
                reason = probe.compare(probe.signature, examples[index], got, expected[index])
        except Exception as error:
            return _failure(error, None, "the operation's comparison raised ")
        if reason:
            return Verdict(Status.WRONG_RESULT, f"on example {index + 1} of {len(examples)}, {reason}")
    return Verdict(Status.READY, "ran and matched the reference")

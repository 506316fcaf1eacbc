"""`dsv2 doctor`: which kernel serves each operation on this machine, and why the others do not."""

from __future__ import annotations

import importlib.util
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from dsv2.cli import options
from dsv2.cli.startup import start
from dsv2.cli.terminal import notice, show
from dsv2.errors import Error

if TYPE_CHECKING:
    from dsv2.model import Model
    from dsv2.report import Call, KernelReport
    from dsv2_platforms import Device


class Kind(StrEnum):
    CPU = "cpu"
    GPU = "gpu"
    TPU = "tpu"


@dataclass(frozen=True)
class Memory:
    """What a model takes on each device, in bytes, and what is free there."""

    weights: int
    cache_per_token: int
    free: int | None

    def __str__(self) -> str:
        needs = (
            f"On each device the weights take {self.weights / 1e9:,.1f} GB, "
            f"and the cache {self.cache_per_token:,} bytes a token."
        )
        if self.free is None:
            return needs
        tokens = (self.free - self.weights) // self.cache_per_token
        room = f"room for {tokens:,} tokens, less a step's workspace" if tokens > 0 else "too little"
        return f"{needs} {self.free / 1e9:,.1f} GB are free: {room}."


def doctor(
    model: Annotated[
        str | None, Option("--model", "-m", help="Check a checkpoint's or a preset's calls, without loading weights.")
    ] = None,
    dtype: options.Dtype = None,
    quantize: options.Quantize = None,
    cache_dtype: options.CacheDtype = None,
    mesh: options.Mesh = None,
    kernels: options.Kernels = None,
    refresh: Annotated[bool, Option("--refresh", help="Forget the remembered verdicts and probe again.")] = False,
    require: Annotated[
        Kind | None,
        Option("--require", help="Fail unless such a device is here and the kernels made for it are ready."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show every operation's candidates, with their status and the reason for it."""
    if model is None and (dtype or quantize or cache_dtype or mesh):
        raise Error("--dtype, --quantize, --cache-dtype and --mesh describe a model, so they need --model.")
    start(kernels)
    import jax

    from dsv2.report import summary
    from dsv2_platforms import describe, gate, in_process, toolchain

    if refresh:
        gate.forget_verdicts()
    notice("Checking the kernels. One that has no remembered verdict is built and run now.")
    question = (model, dtype, quantize, cache_dtype, mesh, require and require.value)
    if importlib.util.find_spec("libtpu"):  # A TPU's probes run in the process that holds it: let that be another.
        setup = f"from dsv2.cli.doctor import examine, start; start({kernels!r})"
        in_process.rehearse([sys.executable, "-c", f"{setup}; examine{question!r}"])
    report, memory = examine(*question)

    devices, tools = [describe(device) for device in jax.local_devices()], toolchain.survey()
    if as_json:
        document = {
            "jax": jax.__version__,
            "devices": [
                asdict(device) | {key: str(sm) for key in ("sm", "real_sm") if (sm := getattr(device, key))}
                for device in devices
            ],
            "tools": {name: tool and asdict(tool) for name, tool in tools.items()},
            "operations": report.to_dict(),
        }
        show(json.dumps(document | ({"memory": asdict(memory)} if memory else {}), indent=2))
    else:
        found = ", ".join(f"{name} {tool.version if tool else 'not found'}" for name, tool in tools.items())
        show(f"JAX {jax.__version__}, {found}")
        for device in dict.fromkeys(devices):
            show(f"{devices.count(device)} x {summary(device)}")
        if memory:
            show(str(memory))
        show(f"\n{report}")
    if require and (faults := list(dict.fromkeys(_faults(report)))):
        raise Error(f"--require {require}: {'; '.join(faults)}.")


def examine(
    model: str | None,
    dtype: str | None,
    quantize: str | None,
    cache_dtype: str | None,
    mesh: str | None,
    kind: str | None,
) -> tuple[KernelReport, Memory | None]:
    import jax

    from dsv2.memory import bytes_per_device, free_bytes
    from dsv2.model import PAGE_SIZE, page_bytes
    from dsv2.report import model_calls, report_on
    from dsv2_platforms import describe

    try:
        first = jax.local_devices(backend=kind)[0]
    except RuntimeError as error:
        if kind is None:
            raise Error(f"JAX cannot open a device: {error}") from error
        extra = {"gpu": " A GPU needs its driver and dsv2[cuda13] or dsv2[cuda12].", "tpu": " A TPU needs dsv2[tpu]."}
        raise Error(f"--require {kind}: JAX finds no {kind.upper()} here.{extra.get(kind, '')}") from error
    device = describe(first)
    if model is None:
        return report_on(_covering_calls(device), device), None
    outline = _outline(model, dtype, quantize, mesh)
    memory = Memory(
        weights=bytes_per_device(jax.tree.leaves(outline)),
        cache_per_token=page_bytes(outline.config, outline.dtype, outline.mesh, cache_dtype) // PAGE_SIZE,
        free=free_bytes([first] if outline.mesh is None else outline.mesh.devices.flat),
    )
    return report_on(model_calls(outline, cache_dtype), device), memory


def _outline(model: str, dtype: str | None, quantize: str | None, mesh: str | None) -> Model:
    from dsv2.checkpoint import open_checkpoint
    from dsv2.checkpoint.formats import check_quantize, held_shapes
    from dsv2.checkpoint.parameters import set_weights, weights_of
    from dsv2.model import abstract_model
    from dsv2.presets import PRESETS

    if model in PRESETS and not Path(model).exists():
        check_quantize(quantize)
        outline = abstract_model(PRESETS[model], dtype or "bfloat16", mesh)
        set_weights(outline, held_shapes(weights_of(outline), {}, quantize))
        return outline
    if "/" in model or Path(model).exists():
        return open_checkpoint(model).as_stored().outline(dtype=dtype, mesh=mesh, quantize=quantize)
    raise Error(f"{model!r} is not a folder, a hub id or a preset. The presets are {', '.join(PRESETS)}.")


def _covering_calls(device: Device) -> Iterator[Call]:
    """Each operation's first signature, and as few more as it takes to try every candidate that fits the device."""
    import dsv2_kernels
    from dsv2_platforms import declared_operations

    for operation in declared_operations(dsv2_kernels.__name__):
        yield operation, operation.signatures[0]
        for candidate in operation.candidates:
            accepted: list[Any] = [each for each in operation.signatures if not candidate.refusal(each, device)]
            yield from ((operation, signature) for signature in accepted[:1])


def _faults(report: KernelReport) -> Iterator[str]:
    from dsv2_platforms import Status

    for selection in report.selections:
        for candidate in selection.choices.candidates(selection.operation):
            verdict = selection.verdict(candidate)
            if verdict.status is not Status.READY and not candidate.refusal(selection.signature, selection.device):
                why = f" ({verdict.reason})" if verdict.status is Status.UNSUPPORTED else ""
                yield f"{selection.operation.name}/{candidate.name} is {verdict.status or 'without a verdict'}{why}"
        if selection.selected is None:
            yield f"nothing serves {selection.operation.name}"

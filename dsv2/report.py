"""What serves each of a model's operations here, and why the other candidates do not."""

import html
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import jax
import jax.numpy as jnp

from dsv2.errors import Error
from dsv2.model import DECODE, Model, Plan, PrefillPlan, Step, forward, head, new_pages
from dsv2_kernels import sample
from dsv2_kernels.routing import Route
from dsv2_platforms import Device, Operation, Selection, calls_of, current_choice, describe
from dsv2_platforms.selection import probe_together

type Call = tuple[Operation[Any], Any]


@dataclass(frozen=True, repr=False)
class KernelReport:
    """Print it, or leave it as the last line of a notebook's cell."""

    device: Device
    selections: tuple[Selection, ...]

    def to_dict(self) -> dict[str, Any]:
        """By operation: the answer for its first signature, and under "signatures" the answer for each."""
        operations: dict[str, Any] = {}
        for selection in self.selections:
            answer = {
                "signature": asdict(selection.signature),
                "selected": selection.selected,
                "candidates": [
                    {"name": name, "status": verdict.status, "reason": verdict.reason}
                    for name, verdict in selection.verdicts.items()
                ],
            }
            operations.setdefault(selection.operation.name, {**answer, "signatures": []})["signatures"].append(answer)
        return operations

    def __repr__(self) -> str:
        width = max((len(name) for selection in self.selections for name in selection.verdicts), default=0)
        lines = [f"Kernels on {summary(self.device)}; * marks the one that serves the call."]
        for selection in self.selections:
            lines += ["", f"{selection.operation.name}  {_fields(selection.signature)}"]
            for chosen, name, status, reason in _rows(selection):
                start = f"  {'*' if chosen else ' '} {name:{width}}  {status:13}  "
                lines.append(start + textwrap.indent(reason, " " * len(start)).lstrip())
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def cell(text: str, bold: bool = False, rows: int = 1) -> str:
            style = f"text-align:left;vertical-align:top;white-space:pre-wrap{';font-weight:bold' if bold else ''}"
            return f'<td rowspan="{rows}" style="{style}">{html.escape(text)}</td>'

        table = ["".join(cell(title, True) for title in ("operation", "signature", "candidate", "status", "reason"))]
        for selection in self.selections:
            count = len(selection.verdicts)
            call = cell(selection.operation.name, True, count) + cell(_fields(selection.signature), False, count)
            for index, (chosen, name, status, reason) in enumerate(_rows(selection)):
                table.append(("" if index else call) + cell(name, chosen) + cell(status, chosen) + cell(reason))
        caption = html.escape(f"Kernels on {summary(self.device)}; the one in bold serves the call.")
        return f"<table><caption>{caption}</caption>{''.join(f'<tr>{row}</tr>' for row in table)}</table>"


def _rows(selection: Selection) -> Iterator[tuple[bool, str, str, str]]:
    for name, verdict in selection.verdicts.items():
        yield name == selection.selected, name, verdict.status or "no verdict", verdict.reason


def _fields(signature: Any) -> str:
    return " ".join(
        name if value is True else f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in vars(signature).items()
        if value is not None and value is not False
    )


def summary(device: Device) -> str:
    facts = [
        device.platform,
        device.sm and f"SM {device.sm}",
        device.gfx,
        device.cores and f"{device.cores} {'SMs' if device.sm else 'cores'}",
        device.shared_memory and f"{device.shared_memory:,} B shared",
        device.memory and f"{device.memory / 2**30:.0f} GiB",
        device.driver and f"driver {device.driver}",
    ]
    return f"{device.name} ({', '.join(str(fact) for fact in facts if fact)})"


def report_on(calls: Iterable[Call], device: Any = None) -> KernelReport:
    ordered = sorted(dict.fromkeys(calls), key=lambda call: call[0].name)
    selections = tuple(operation.select(signature, device) for operation, signature in ordered)
    probe_together(selections)
    assumption = current_choice().assumption
    return KernelReport(assumption.device if assumption else describe(device), selections)


def _steps(model: Model) -> Iterator[tuple[int, int, Plan]]:
    """The tokens, sequences and plan of one step of each kind: prefills, then decoding one sequence and many."""
    routes = [Route.DENSE] if model.config.indexer is None else [model.route.force] if model.route.force else Route
    for route in routes:
        yield 1024, 2, PrefillPlan(route, 1024, 1024)
        yield 1024, 1, PrefillPlan(route, 1024, 0)
    yield 1, 1, DECODE
    yield 64, 64, DECODE


def model_calls(model: Model, cache_dtype: str | None = None) -> Iterator[Call]:
    """Only shapes are traced, so the model needs no weights."""
    for tokens, batch, plan in _steps(model):

        def step(model: Model, tokens: int = tokens, batch: int = batch, plan: Plan = plan) -> Any:
            integers, floats = jnp.zeros(batch, jnp.int32), jnp.zeros(batch, jnp.float32)
            where = Step(integers, integers, jnp.zeros((batch, 64), jnp.int32), plan)
            hidden, _ = forward(model, jnp.zeros(tokens, jnp.int32), where, new_pages(model, 64, cache_dtype))
            seeds = jnp.zeros((batch, 2), jnp.uint32)
            return sample(head(model, hidden[:batch]), floats, integers, floats, seeds, integers)

        yield from calls_of(step, model)


def kernel_report(model: Model, cache_dtype: str | None = None) -> KernelReport:
    """Puts every candidate for the model's prefill and decode steps through the gate, on the model's device."""
    if not isinstance(model, Model):
        raise Error(f"kernel_report takes a dsv2.Model, such as llm.model, not a {type(model).__name__}.")
    weight = jax.tree.leaves(model)[0]
    placed = isinstance(weight, jax.Array) and not isinstance(weight, jax.core.Tracer)
    return report_on(model_calls(model, cache_dtype), weight.addressable_shards[0].device if placed else None)

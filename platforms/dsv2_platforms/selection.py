"""The one question: which candidate serves this call here, and why not the others?"""

import threading
import warnings
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from dsv2_platforms import gate, targets
from dsv2_platforms.candidate import Candidate, Target
from dsv2_platforms.choices import Choices
from dsv2_platforms.devices import Device, attached, describe
from dsv2_platforms.errors import KernelFallbackWarning, KernelUnavailable
from dsv2_platforms.in_process import in_background
from dsv2_platforms.specification import Specification
from dsv2_platforms.verdict import Status, Verdict

_UNLIKE = "this process sees unlike devices; show it one kind, as with CUDA_VISIBLE_DEVICES"
_warned: set[Hashable] = set()
_warned_lock = threading.Lock()


@dataclass(frozen=True)
class Selection:
    """Probes no more than it is asked: `selected` stops at the first ready candidate, `verdicts` covers them all."""

    operation: Specification[Any]
    signature: Any
    device: Device
    choices: Choices
    across_hosts: bool = False  # Every host asks at the same point, and a candidate must be ready on all of them.
    found: dict[str, Verdict] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not self.choices.assumption and self.device not in map(describe, attached(self.device.platform)):
            raise absent(self.operation, self.device.name)

    @cached_property
    def selected(self) -> str | None:
        """The name of the candidate that serves the call; None if a call would raise."""
        passed = None if self.choices.assumption else Status.READY
        return next((each.name for each in self._permitted() if self.verdict(each).status is passed), None)

    @property
    def verdicts(self) -> dict[str, Verdict]:
        """Every candidate's verdict by its name, best first."""
        return {each.name: self.verdict(each) for each in self.choices.candidates(self.operation)}

    def verdict(self, candidate: Candidate[Any]) -> Verdict:
        if candidate.name not in self.found:
            if reason := self._refusal(candidate):
                verdict = Verdict(Status.UNSUPPORTED, reason)
            elif self.choices.assumption:
                verdict = Verdict(None, "fits the described device; not launched")
            else:
                verdict = gate.verdict_on(self._entry(candidate))
            agree = self.across_hosts and not self.choices.assumption and jax.process_count() > 1
            self.found[candidate.name] = in_background(partial(_agreed, verdict)).result() if agree else verdict
        return self.found[candidate.name]

    def serving(self) -> tuple[Candidate[Any], Target]:
        """The selected candidate and what to build it for. Warns of a fall-back, and raises if there is none."""
        for candidate in self._permitted():
            if candidate.name == self.selected:
                return candidate, self._target(candidate)
            if self.selected is not None:
                self._warn_once(candidate)
        call = f"{self.operation.name} on {self.device.name} for {self.signature}"
        if forced := self.choices.ruling(self.operation)[0]:
            raise KernelUnavailable(f"{forced} is forced, but cannot serve {call}: {self.found[forced]}")
        reasons = "".join(f"\n  {name}: {verdict}" for name, verdict in self.verdicts.items())
        raise KernelUnavailable(f"No candidate can serve {call}:{reasons}")

    def _permitted(self) -> list[Candidate[Any]]:
        forced = self.choices.ruling(self.operation)[0]
        return [each for each in self.choices.candidates(self.operation) if forced in (None, each.name)]

    def _refusal(self, candidate: Candidate[Any]) -> str | None:
        if reason := candidate.refusal(self.signature, self.device):
            return reason
        if candidate.name in self.choices.ruling(self.operation)[1]:
            return "forbidden by DSV2_KERNELS, --kernels or use_kernels"
        if assumption := self.choices.assumption:
            return "has no interpreter" if assumption.interpret and not candidate.interpretable else None
        # Lowering knows the platform but not the card, and compiling for the wrong one can abort the process.
        if candidate.requires.platforms and len(set(map(describe, attached(self.device.platform)))) > 1:
            return _UNLIKE
        return None

    def _entry(self, candidate: Candidate[Any]) -> gate.Entry:
        return gate.Entry(self.operation, candidate, self.signature, self.device)

    def _target(self, candidate: Candidate[Any]) -> Target:
        assumption = self.choices.assumption
        if assumption is None:
            return gate.registered_target(self._entry(candidate))
        if assumption.build:
            return targets.trial_target(candidate.call_for(self.signature), self.device)
        return Target(self.device, assumption.interpret)

    def _warn_once(self, candidate: Candidate[Any]) -> None:
        verdict = self.found[candidate.name]
        unlike = verdict.reason == _UNLIKE  # One cause for every operation, and one that nobody asked for.
        occasion = _UNLIKE if unlike else (self.operation.name, candidate.name, verdict.status)
        with _warned_lock:
            if (verdict.status is Status.UNSUPPORTED and not unlike) or occasion in _warned:
                return
            _warned.add(occasion)
        warnings.warn(
            f"{self.operation.name} falls back from {candidate.name} to {self.selected} ({verdict})",
            KernelFallbackWarning,
            stacklevel=1,
        )


def _agreed(verdict: Verdict) -> Verdict:
    """A candidate that is ready here takes the status it has on the first host where it is not."""
    statuses = [*Status, None]
    everywhere = multihost_utils.process_allgather(np.int32(statuses.index(verdict.status)))
    for host, index in enumerate(everywhere):
        if verdict.status is Status.READY and statuses[index] is not Status.READY:
            return Verdict(statuses[index], f"ready here, but not on host {host}")
    return verdict


def absent(operation: Specification[Any], device_name: str) -> KernelUnavailable:
    return KernelUnavailable(
        f"No kernel for {operation.name} can be proven on {device_name}, which this process does not have. "
        "To lower or compile for it ahead of time, use dsv2_platforms.assume_device."
    )


def probe_together(selections: Iterable[Selection]) -> None:
    """Finds all the verdicts of many selections, with as many builds and children at once as the machine allows."""
    probes = [
        in_background(partial(selection.verdict, candidate))
        for selection in selections
        for candidate in selection.choices.candidates(selection.operation)
    ]
    for probe in probes:
        probe.result()

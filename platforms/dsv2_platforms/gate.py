"""The gate: a candidate is registered for a device and a signature once it has been built, run and found right."""

import os
import pickle
import re
import threading
from dataclasses import dataclass
from typing import Any

import jax
import jaxlib

from dsv2_platforms import children, cuda_driver, fingerprint, store, targets, toolchain
from dsv2_platforms.candidate import Candidate, Target
from dsv2_platforms.compare import compare_by_dtype
from dsv2_platforms.custom_call import build
from dsv2_platforms.devices import Device, attached, describe, platform_named
from dsv2_platforms.errors import BuildFailed, NotBuilt
from dsv2_platforms.in_process import probe_in_process
from dsv2_platforms.probe import Probe, run_probe
from dsv2_platforms.specification import Specification
from dsv2_platforms.verdict import Status, Verdict, out_of_memory

_ROOM_FOR_A_PROBE = 2**30  # A context, the libraries' handles and the examples.


@dataclass(frozen=True)
class Entry:
    """What is registered, or refused."""

    operation: Specification[Any]
    candidate: Candidate[Any]
    signature: Any
    device: Device

    def public_target(self) -> Target:
        """Each signature has its own name, so that passing for one does not make a kernel callable for another."""
        if (call := self.candidate.call_for(self.signature)) is None:
            return Target(self.device)
        suffix = fingerprint.digest(self.signature, fingerprint.of_native(call.source), call.flags)[:12]
        return Target(self.device, namespace=f"dsv2.{self.operation.name}.{self.candidate.name}.{suffix}")


_verdicts: dict[Entry, Verdict] = {}
_locks: dict[Entry, threading.Lock] = {}
_targets: dict[Entry, Target] = {}


def verdict_on(entry: Entry) -> Verdict:
    """Takes an entry whose requirements hold through the rest of the gate, once in a process."""
    with _locks.setdefault(entry, threading.Lock()):
        if entry in _verdicts:
            return _verdicts[entry]
        try:
            verdict = _examine(entry)
        except NotBuilt as error:
            verdict = Verdict(Status.NOT_BUILT, str(error))
        except BuildFailed as error:
            verdict = Verdict(Status.BUILD_FAILED, str(error))
        if not verdict.transient:
            _verdicts[entry] = verdict
        return verdict


def registered_target(entry: Entry) -> Target:
    """Only an entry that was found ready has one."""
    return _targets[entry]


def forget_verdicts(*, on_disk: bool = True) -> None:
    """Makes the next selection ask again. Programs that are already compiled keep their kernels."""
    _verdicts.clear()
    if on_disk:
        store.forget_all()


def _examine(entry: Entry) -> Verdict:
    operation, candidate, call = entry.operation, entry.candidate, entry.candidate.call_for(entry.signature)
    tools = [toolchain.TOOLS[name]().version for name in candidate.requires.tools]
    library = build(call, entry.device) if call else None
    run, examples = operation.runner(candidate), operation.examples_for(candidate)
    functions = (run, operation.reference, examples, operation.compare or compare_by_dtype)
    symbols = call.symbols if call else ()
    probe = Probe(*functions, entry.signature, entry.device, library, symbols, candidate is operation.portable)

    xla_flags = re.sub(r"--xla_force_host_platform_device_count=\d+", "", os.environ.get("XLA_FLAGS", "")).split()
    key = fingerprint.digest(
        *(operation.name, candidate.name, *map(fingerprint.of_function, (*functions, run_probe, compare_by_dtype))),
        *(entry.signature, entry.device, jax.__version__, jaxlib.__version__, xla_flags),
        *(tools, library and library.name, probe.symbols),
    )
    pickled = _pickled(probe)
    verdict = store.recall(key) if pickled else None
    if verdict is None:
        verdict = _launch(entry, probe, pickled, key)
        if pickled:  # Otherwise the function may depend on variables that no key covers.
            store.remember(key, verdict, f"{operation.name}/{candidate.name} {entry.signature} on {entry.device.name}")
    if verdict.status is Status.READY:
        target = entry.public_target()
        _targets[entry] = targets.register(library, probe.symbols, target) if library else target
    return verdict


def _pickled(probe: Probe) -> bytes | None:
    """The probe as a child would get it, if a child can import its functions."""
    try:
        pickled = pickle.dumps(probe)
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    return None if b"__main__" in pickled else pickled


def _launch(entry: Entry, probe: Probe, pickled: bytes | None, key: str) -> Verdict:
    device = next(each for each in attached(entry.device.platform) if describe(each) == entry.device)
    if pickled and platform_named(entry.device.platform).shareable:
        verdict = _unless_full(children.probe_in_child(pickled, device), device)
        # Plain XLA cannot poison this process, whose own pool may have the room that a child lacks.
        if verdict is not None and not (probe.portable and verdict.status is Status.OUT_OF_MEMORY):
            return verdict
    verdict = probe_in_process(probe, device, key)
    return _unless_full(verdict, device) or verdict


def _unless_full(verdict: Verdict | None, device: Any) -> Verdict | None:
    """CUDA's libraries report a full card as internal errors of many kinds, so after a failure it is measured."""
    failed = verdict is None or verdict.status in (Status.BUILD_FAILED, Status.LAUNCH_FAILED)
    if failed and describe(device).platform == "cuda":
        free = cuda_driver.free_bytes(device.local_hardware_id)
        if free is not None and free < _ROOM_FOR_A_PROBE:
            said = f": {verdict.reason}" if verdict else ""
            return out_of_memory(f"the probe failed with only {free // 2**20} MiB free{said}")
    return verdict

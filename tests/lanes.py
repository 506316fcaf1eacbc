"""A lane is a test run that is about one kind of device, and that cannot pass without having used it.

The conformance suite labels each of its tests with the kernel that it covers. A lane reads the labels of those that
passed, prints them, and fails if a kernel made for its device is not among them.
"""

from collections import Counter

import jax
import pytest

import dsv2_kernels
from dsv2_platforms import declared_operations, describe
from dsv2_platforms.devices import attached
from tests.recorded import DEVICES

OPERATIONS = declared_operations(dsv2_kernels.__name__)


def made_for(device):
    """Every (operation, candidate, signature) whose requirements hold on a device."""
    return [
        (operation, candidate, signature)
        for operation in OPERATIONS
        for candidate in operation.candidates
        for signature in operation.signatures
        if candidate.refusal(signature, device) is None
    ]


def fitting(candidates):
    """Those whose requirements the GPU meets. Without one all of them, so that asking for their tests fails."""
    return [each for each in candidates if not attached("gpu") or not each.requires.refusal(describe())]


def label(operation, candidate, how, device):
    recorded = {each.name: name for name, each in DEVICES.items()}
    target = "CPU" if device.platform == "cpu" else f"SM {device.sm}" if device.sm else recorded.get(device.name)
    return ("kernel", f"{operation.name}/{candidate.name} {how} on {target or device.name}")


class Lane:
    def __init__(self, kind):
        self.kind, self.passed, self.missing = kind, Counter(), []

    def pytest_sessionstart(self):
        if jax.default_backend() != self.kind:
            pytest.exit(f"the {self.kind} lane needs a {self.kind}, and JAX's default is a {jax.default_backend()}", 1)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            self.passed.update(value for name, value in report.user_properties if name == "kernel")

    def pytest_sessionfinish(self, session):
        device = describe()
        due = {label(operation, candidate, "ran", device)[1] for operation, candidate, _ in made_for(device)}
        self.missing = sorted(due - self.passed.keys())
        if self.missing and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.section(f"{self.kind} lane on {describe().name}, JAX {jax.__version__}")
        for kernel, count in sorted(self.passed.items()):
            terminalreporter.line(f"{kernel} (tests: {count})")
        for kernel in self.missing:
            terminalreporter.line(f"FAILED: no test showed that {kernel}", red=True)

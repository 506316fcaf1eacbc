"""Every CUDA candidate, for tests that must cover a new one with no edit."""

from dataclasses import replace
from pathlib import Path

import pytest

import dsv2_kernels
from tests.lanes import OPERATIONS, made_for

KERNELS = Path(dsv2_kernels.__file__).parent
CUSTOM_CALLS = list(
    {each.custom_call: None for operation in OPERATIONS for each in operation.candidates if each.custom_call}
)


def one_case_each(device, keep=lambda candidate: candidate.custom_call):
    """Each candidate that is made for the device, with the signature that lets it take the most tokens."""
    cases = {}
    for operation, candidate, signature in made_for(device):
        if keep(candidate):
            cases.setdefault((operation, candidate), []).append(signature)
    return [
        pytest.param(
            *(operation, candidate, max(signatures, key=lambda each: getattr(each, "max_tokens", 0) or 0)),
            id=f"{operation.name}-{candidate.name}",
        )
        for (operation, candidate), signatures in cases.items()
    ]


def device_code_of(call):
    """A build that stops at the kernels' machine code."""
    return replace(call, flags=(*call.flags, "--cubin"))

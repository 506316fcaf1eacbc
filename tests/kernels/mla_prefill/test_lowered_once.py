"""Programs that call Hopper's prefill kernel on the same shapes hold the very same kernel."""

import functools
import re

import jax
import pytest

from dsv2_kernels.mla_prefill import OPERATION
from dsv2_platforms import assume_device, use_kernels
from tests.recorded import DEVICES


@pytest.mark.compile
def test_a_second_program_does_not_lower_the_kernel_again():
    signature = OPERATION.signatures[0]
    arrays, attend = OPERATION.examples(signature)[0], functools.partial(OPERATION, signature)

    def kernels(function):
        with assume_device(DEVICES["H100"]), use_kernels("mla_prefill=mosaic_gpu"):
            text = jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
        return re.findall(r'kernel_hash = "(.*?)",', text)

    first = kernels(attend)
    assert len(first) == 1 and first == kernels(lambda *arrays: -attend(*arrays)[0])

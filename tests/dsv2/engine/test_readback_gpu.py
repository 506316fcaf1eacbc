"""Reading a step's tokens past JAX."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv2.engine.readback import DirectReadback, readback_for

pytestmark = pytest.mark.gpu


@jax.jit
def slowly(values, matrix):
    """`values` + 1, after some milliseconds."""
    for _ in range(20):
        matrix = jnp.tanh(matrix @ matrix)
    return values + (matrix[0, 0] < 2)


def test_each_result_is_waited_for_in_any_thread_and_may_then_be_donated():
    matrix, values = jnp.eye(4096, dtype=jnp.bfloat16), np.arange(4096, dtype=np.int32).reshape(8, 2, 256)
    readback, negate = readback_for(matrix.sharding), jax.jit(jnp.negative, donate_argnums=0)
    assert isinstance(readback, DirectReadback)
    with ThreadPoolExecutor(1) as other:
        for turn in range(10):
            result = slowly(values + turn, matrix)
            got = other.submit(readback.read, result).result() if turn % 2 else readback.read(result)
            np.testing.assert_array_equal(got, values + turn + 1)
            np.testing.assert_array_equal(negate(result), -got)
            assert result.is_deleted()

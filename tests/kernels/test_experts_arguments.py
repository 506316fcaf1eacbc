import jax.numpy as jnp

from dsv2_kernels import experts


def test_a_shared_mlp_of_no_width_reaches_the_candidates_as_none(monkeypatch):
    """The CUDA kernels find their operands by the signature, which says that there is no shared MLP."""
    monkeypatch.setitem(experts.__globals__, "OPERATION", lambda signature, *arrays: (signature, arrays[-2]))
    x, ids, stack = jnp.ones((2, 8)), jnp.zeros((2, 1), int), jnp.ones((3, 8, 8))
    empty = jnp.ones((0, 8)), jnp.ones((0, 8)), jnp.ones((8, 0))
    signature, shared = experts(x, ids, jnp.ones((2, 1)), stack, stack, stack, shared=empty)
    assert signature.shared_width == 0 and shared is None

"""The few values on which several hosts have to agree. Everything else they work out alike."""

import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh


def from_every_host(value: int, mesh: Mesh | None) -> list[int]:
    """Each host's value, from 0 to 2**64 - 1, in the order of the hosts. A model on one host waits for no other."""
    if mesh is None or not mesh.is_multi_process:
        return [value]
    halves = multihost_utils.process_allgather(np.array(divmod(value, 2**32), np.uint32))
    return [high << 32 | low for high, low in halves.tolist()]

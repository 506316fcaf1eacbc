"""The few values on which several hosts have to agree. Everything else they work out alike."""

import jax
import numpy as np
from jax.experimental import multihost_utils


def from_every_host(value: int) -> list[int]:
    """Each host's value, from 0 to 2**64 - 1, in the order of the hosts."""
    if jax.process_count() == 1:
        return [value]
    halves = multihost_utils.process_allgather(np.array(divmod(value, 2**32), np.uint32))
    return [high << 32 | low for high, low in halves.tolist()]

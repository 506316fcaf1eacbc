"""How a step's tokens reach the host."""

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from dsv2.errors import Error
from dsv2_platforms import describe
from dsv2_platforms.cuda_driver import Stream


class Readback:
    """By JAX's own copy."""

    def start(self, array: jax.Array) -> None:
        array.copy_to_host_async()

    def read(self, array: jax.Array) -> np.ndarray:
        """Waits for the device."""
        return np.asarray(array)


class DirectReadback(Readback):
    """Through NVIDIA's driver, in the caller's thread. JAX's threads take a quarter of a millisecond to wake it."""

    def __init__(self, device: jax.Device) -> None:
        self._stream = Stream(device.local_hardware_id)

    def start(self, array: jax.Array) -> None:
        pass

    def read(self, array: jax.Array) -> np.ndarray:
        # This makes the stream wait for the array, or raises the error of its step.
        array.__dlpack__(stream=self._stream.handle)  # type: ignore[call-arg]
        values = np.empty(array.shape, array.dtype)
        try:
            self._stream.read(array.unsafe_buffer_pointer(), values.data)
        except OSError as error:
            jax.block_until_ready(array)  # XLA can say more about a kernel that failed.
            raise Error(f"The GPU's driver could not read a step's tokens: {error}.") from None
        return values


def readback_for(sharding: Sharding) -> Readback:
    device = next(iter(sharding.addressable_devices))
    is_one_gpu = not isinstance(sharding, NamedSharding) and describe(device).platform == "cuda"
    return DirectReadback(device) if is_one_gpu else Readback()

"""Streams weights from files to devices.

A few lanes run side by side. A lane takes one device's shard of one parameter, has a pool of threads read it in
pieces into the lane's buffer, and sends it. Reads thus overlap transfers, a stack of experts reaches the device
already stacked, nothing is compiled, and the host never holds more than the lanes' buffers.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax
import numpy as np
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from dsv2.checkpoint.inventory import Reader
from dsv2.checkpoint.shards import Region

LANES = 4
READERS = 8
PIECE_BYTES = 16 * 2**20
BUFFER_BYTES = 2 * 2**30  # For all lanes together; a single larger shard still gets one lane.
_ALIGNMENT = 64


@dataclass(frozen=True)
class _Shard:
    path: str
    region: Region
    dtype: np.dtype
    devices: list[jax.Device]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.stop - axis.start for axis in self.region)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def transfer(weights: Mapping[str, jax.ShapeDtypeStruct], readers: Mapping[str, Reader]) -> dict[str, jax.Array]:
    """Reads what this process's devices hold of each weight, once however many of them hold it."""
    shards = [shard for path, weight in weights.items() for shard in _local_shards(path, weight)]
    largest = max(shard.nbytes for shard in shards)
    lane = threading.local()

    def send(shard: _Shard) -> list[jax.Array]:
        # A CPU device adopts an aligned array without a copy, so there the buffer becomes the weight.
        if shard.devices[0].platform == "cpu":
            buffer = _aligned(shard.nbytes)
        else:
            buffer = lane.buffer = lane.buffer if hasattr(lane, "buffer") else _aligned(largest)
        host = buffer[: shard.nbytes].view(shard.dtype).reshape(shard.shape)
        _read_in_pieces(pool, readers[shard.path], shard.region, host)
        return jax.block_until_ready([_put(host, device, weights[shard.path]) for device in shard.devices])

    placed = defaultdict(list)
    lanes, pool = ThreadPoolExecutor(min(LANES, BUFFER_BYTES // largest) or 1), ThreadPoolExecutor(READERS)
    try:
        with _progress() as progress:
            task = progress.add_task("", total=sum(shard.nbytes for shard in shards))
            for shard, arrays in zip(shards, lanes.map(send, shards), strict=True):
                placed[shard.path] += arrays
                progress.advance(task, shard.nbytes)
    finally:
        lanes.shutdown(cancel_futures=True)
        pool.shutdown()
    return {
        path: jax.make_array_from_single_device_arrays(w.shape, w.sharding, placed[path])
        if w.sharding
        else placed[path][0]
        for path, w in weights.items()
    }


def default_device() -> jax.Device:
    """Where a new array would go, `jax.default_device` included."""
    [device] = jax.device_put(np.zeros(())).devices()
    return device


def _put(host: np.ndarray, device: jax.Device, weight: jax.ShapeDtypeStruct) -> jax.Array:
    # An unsharded weight stays uncommitted, like a new model's, so that `jit` treats the two alike.
    with jax.default_device(device):
        return jax.device_put(host, device if weight.sharding else None)


def _local_shards(path: str, weight: jax.ShapeDtypeStruct) -> list[_Shard]:
    sharding = weight.sharding or jax.sharding.SingleDeviceSharding(default_device())
    holders = defaultdict(list)
    for device, index in sharding.addressable_devices_indices_map(weight.shape).items():
        assert index is not None
        region = tuple(slice(*axis.indices(size)[:2]) for axis, size in zip(index, weight.shape, strict=True))
        holders[region].append(device)
    return [_Shard(path, region, weight.dtype, devices) for region, devices in holders.items()]


def _read_in_pieces(pool: ThreadPoolExecutor, read: Reader, region: Region, out: np.ndarray) -> None:
    rows, first = max(PIECE_BYTES // out[:1].nbytes, 1), region[0].start

    def read_piece(row: int) -> None:
        piece = out[row : row + rows]
        read((slice(first + row, first + row + len(piece)), *region[1:]), piece)

    list(pool.map(read_piece, range(0, len(out), rows)))


def _aligned(size: int) -> np.ndarray:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


def _progress() -> Progress:
    console = Console(stderr=True)
    columns = ("Loading", BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    shown = console.is_terminal and not console.is_jupyter and jax.process_index() == 0
    return Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not shown)

"""Streams weights from files to devices, in pieces of a few dozen megabytes.

Each of several threads reads a piece into a buffer of its own and sends it, so reads overlap transfers. On the device
a large weight, such as a stack of experts, is put together in place as its pieces arrive. Neither side ever holds
more than a few pieces beside the weights, and small buffers also spare the seconds that it takes to pin large ones.
"""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from dsv2.checkpoint.inventory import Reader
from dsv2.checkpoint.shards import Region

THREADS = 8
PIECE_BYTES = 32 * 2**20
_ALIGNMENT = 64

_write_rows = jax.jit(partial(jax.lax.dynamic_update_slice_in_dim, axis=0), donate_argnums=0)


@dataclass
class _Shard:
    """The part of a weight that `devices` hold. Threads `fetch` its pieces, which are then `add`ed in order."""

    read: Reader
    region: Region
    dtype: np.dtype
    devices: list[jax.Device | None]
    """None is the default device, on which a weight stays uncommitted as a new model's do."""
    home: jax.Device

    def __post_init__(self) -> None:
        self.shape = tuple(axis.stop - axis.start for axis in self.region)
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        self.rows = math.ceil(self.shape[0] / max(round(self.nbytes / PIECE_BYTES), 1))
        # The last piece overlaps its neighbour a little, so that one compiled program places them all.
        self.starts = [*range(0, self.shape[0] - self.rows, self.rows), self.shape[0] - self.rows]
        self.arrays: list[jax.Array] = []

    def fetch(self, start: int, lane: threading.local) -> list[jax.Array]:
        size = self.nbytes // self.shape[0] * self.rows
        if len(getattr(lane, "buffer", ())) < size:
            lane.buffer = _allocate(size + PIECE_BYTES)
        piece = lane.buffer[:size].view(self.dtype).reshape(self.rows, *self.shape[1:])
        self._read_rows(start, piece)
        return self._send(piece)

    def add(self, start: int, pieces: list[jax.Array]) -> None:
        if len(self.starts) == 1:
            self.arrays = pieces
            return
        wholes = self.arrays or [jnp.zeros(self.shape, self.dtype, device=device) for device in self.devices]
        self.arrays = [_write_rows(whole, piece, start) for whole, piece in zip(wholes, pieces, strict=True)]

    def _read_rows(self, start: int, out: np.ndarray) -> None:
        first = self.region[0].start + start
        self.read((slice(first, first + len(out)), *self.region[1:]), out)

    def _send(self, host: np.ndarray) -> list[jax.Array]:
        with jax.default_device(self.home):  # The caller's choice does not reach other threads.
            return jax.block_until_ready([jax.device_put(host, device) for device in self.devices])


class _HostShard(_Shard):
    """A CPU device adopts an aligned array without a copy, so here the pieces are read straight into the weight."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.starts = list(range(0, self.shape[0], self.rows))
        self.host = _allocate(self.nbytes).view(self.dtype).reshape(self.shape)

    def fetch(self, start: int, lane: threading.local) -> list[jax.Array]:
        self._read_rows(start, self.host[start : start + self.rows])
        return []

    def add(self, start: int, pieces: list[jax.Array]) -> None:
        if start == self.starts[-1]:
            self.arrays = self._send(self.host)
            del self.host


def transfer(weights: Mapping[str, jax.ShapeDtypeStruct], readers: Mapping[str, Reader]) -> dict[str, jax.Array]:
    """Reads what this process's devices hold of each weight, once however many of them hold it."""
    home = default_device()
    shards = {path: list(_local_shards(weight, readers[path], home)) for path, weight in weights.items()}
    pieces = [(shard, start) for parts in shards.values() for shard in parts for start in shard.starts]
    with _progress() as progress, ThreadPoolExecutor(THREADS) as threads:
        task = progress.add_task("", total=sum(shard.nbytes / len(shard.starts) for shard, _ in pieces))
        lane = threading.local()
        fetches = (threads.submit(shard.fetch, start, lane) for shard, start in pieces)
        for (shard, start), fetched in zip(pieces, _ahead(fetches, 2 * THREADS), strict=True):
            shard.add(start, fetched)
            progress.advance(task, shard.nbytes / len(shard.starts))
    arrays = {path: [array for shard in parts for array in shard.arrays] for path, parts in shards.items()}
    return {
        path: jax.make_array_from_single_device_arrays(w.shape, w.sharding, arrays[path])
        if w.sharding
        else arrays[path][0]
        for path, w in weights.items()
    }


def default_device() -> jax.Device:
    """Where a new array would go, `jax.default_device` included."""
    [device] = jax.device_put(np.zeros(())).devices()
    return device


def _local_shards(weight: jax.ShapeDtypeStruct, read: Reader, home: jax.Device) -> Iterator[_Shard]:
    whole = {None: (slice(None),) * weight.ndim}
    indices = weight.sharding.addressable_devices_indices_map(weight.shape) if weight.sharding else whole
    holders = defaultdict(list)
    for device, index in indices.items():
        region = tuple(slice(*axis.indices(size)[:2]) for axis, size in zip(index, weight.shape, strict=True))
        holders[region].append(device)
    for region, devices in holders.items():
        kind = _HostShard if (devices[0] or home).platform == "cpu" else _Shard
        yield kind(read, region, weight.dtype, devices, home)


def _ahead[T](futures: Iterable[Future[T]], count: int) -> Iterator[T]:
    """Their results in order, with at most `count` submitted and not yet used."""
    waiting: deque[Future[T]] = deque()
    for future in futures:
        waiting.append(future)
        if len(waiting) == count:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


def _allocate(size: int) -> np.ndarray:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


def _progress() -> Progress:
    console = Console(stderr=True)
    columns = ("Loading", BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    shown = console.is_terminal and not console.is_jupyter and jax.process_index() == 0
    return Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not shown)

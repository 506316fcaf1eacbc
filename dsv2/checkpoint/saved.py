"""Saving a model with Orbax, and restoring it onto any mesh."""

import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from dsv2.checkpoint.adapters import attach_adapters, describe_adapters
from dsv2.checkpoint.checksums import survey
from dsv2.checkpoint.folder import MANIFEST, WEIGHTS, check_whole, read_manifest, write_save
from dsv2.checkpoint.formats import Shape, arrays_of, quantised_shape, weight_from
from dsv2.checkpoint.orbax_arrays import read_arrays, stored_shapes, write_arrays
from dsv2.checkpoint.parameters import WEIGHT_DTYPES, is_router, parameters, weights_of
from dsv2.checkpoint.rounding import round_weight
from dsv2.checkpoint.sources import Folder, some_of
from dsv2.checkpoint.structure import check_shapes, rebuild
from dsv2.config import Config
from dsv2.config.fields import Fields
from dsv2.errors import Error
from dsv2.files import Location
from dsv2.memory import bytes_per_device
from dsv2.model import Model
from dsv2.text import Assets
from dsv2_kernels.quantised import BITS, Format, Quantised, Weight

BATCH_BYTES = 2**29


def save_orbax(model: Model, folder: Location, *, overwrite: bool) -> None:
    """An earlier save in the folder stays whole until the new one is complete."""
    weights, usual = weights_of(model), weights_of(rebuild(model))
    arrays = arrays_of(weights)
    manifest = {
        "dtype": model.dtype.name,
        "other_dtypes": {path: w.dtype.name for path, w in weights.items() if w.dtype != usual[path].dtype},
        **describe_adapters(model),
        "quantised": {path: asdict(w.actual_format) for path, w in weights.items() if isinstance(w, Quantised)},
        "checksums": {key: f"{int(survey(array)[0]):08x}" for key, array in arrays.items()},
    }
    files = {"config.json": json.dumps(model.config.to_dict(), indent=2) + "\n"} | (model.assets or Assets()).files()
    write_save(folder, manifest, files, partial(write_arrays, arrays), overwrite=overwrite)


@dataclass(frozen=True)
class Saved:
    config: Config
    assets: Assets
    dtype: str
    manifest: Fields
    weights: Path

    @classmethod
    def open(cls, folder: Path) -> "Saved":
        manifest, current = read_manifest(folder)
        config, assets = Config.from_file(current / "config.json"), Assets.read(Folder(current).find)
        return cls(config, assets, manifest.get("dtype", "bfloat16"), manifest, current.absolute() / WEIGHTS)

    def adapt(self, model: Model) -> None:
        """Gives an abstract model the saved one's adapters and, unless it is being converted, its exact dtypes."""
        with self._naming_the_manifest():
            attach_adapters(model, self.manifest)
            dtypes = self.manifest.table("other_dtypes")
            for path, parameter in parameters(model).items():
                if path in dtypes and (model.dtype.name == self.dtype or (is_router(path) and self.dtype != "float32")):
                    parameter.set_raw_value(parameter.get_raw_value().update(dtype=dtypes.choice(path, WEIGHT_DTYPES)))

    def formats(self, plain: Mapping[str, Shape]) -> dict[str, Format]:
        """The weights that are stored quantised."""
        with self._naming_the_manifest():
            table = self.manifest.table("quantised")
            return {path: _read_format(path, plain[path].shape, table.table(path)) for path in plain if path in table}

    def read(self, weights: Mapping[str, Shape]) -> dict[str, Weight]:
        check_whole(self.manifest, self.weights)
        stored, formats = stored_shapes(self.weights), self.formats(weights)
        sources: dict[str, Shape] = {}
        for path, weight in weights.items():
            dtype = stored[path].dtype if path in stored else weight.dtype
            plain = jax.ShapeDtypeStruct(weight.shape, dtype, sharding=jax.tree.leaves(weight)[0].sharding)
            sources[path] = (
                jax.tree.map(_divisible, quantised_shape(plain, formats[path])) if path in formats else plain
            )
        check_shapes(self.weights, {key: array.shape for key, array in stored.items()}, arrays_of(sources))
        restored: dict[str, Weight] = {}
        for paths in _batches(sources, weights):
            restored |= self._restore({path: sources[path] for path in paths}, weights)
        return restored

    def _restore(self, sources: Mapping[str, Shape], targets: Mapping[str, Shape]) -> dict[str, Weight]:
        arrays = read_arrays(self.weights, arrays_of(sources))
        self._verify(arrays)
        found = {path: weight_from(arrays, path, source) for path, source in sources.items()}
        return {
            path: weight if sources[path] == targets[path] else jax.block_until_ready(_converter(targets[path])(weight))
            for path, weight in found.items()
        }

    @contextmanager
    def _naming_the_manifest(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise Error(f"{self.weights.parents[1] / MANIFEST}: {error}") from None

    def _verify(self, arrays: Mapping[str, jax.Array]) -> None:
        found = jax.device_get({key: survey(array) for key, array in arrays.items()})
        if self.manifest.get("format_version") > 1:
            saved = self.manifest.table("checksums").values
            if damaged := [key for key, (checksum, _) in found.items() if f"{checksum:08x}" != saved.get(key)]:
                raise Error(f"{self.weights} is damaged: the checksum does not match for {some_of(damaged)}.")
        # Not a refusal, because a run that diverged is saved in order to be looked at.
        if with_nan := [key for key, (_, has_nan) in found.items() if has_nan]:
            warnings.warn(f"{self.weights} holds NaN in {some_of(with_nan)}.", stacklevel=2)


def _read_format(path: str, shape: tuple[int, ...], fields: Fields) -> Format:
    codes, scale_dtype = fields.choice("codes", list(BITS)), fields.choice("scale_dtype", WEIGHT_DTYPES)
    format = Format(codes, fields.integer("rows"), fields.integer("group"), scale_dtype, fields.flag("zeros", False))
    if len(shape) < 2 or format != format.tiling(shape):
        raise Error(f"blocks of {format.rows} by {format.group} do not tile {path}, whose shape is {list(shape)}.")
    return format


def _divisible(array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """An axis that the mesh does not divide, as where it cuts the saved blocks, is restored whole."""
    if not isinstance(array.sharding, NamedSharding):
        return array
    mesh, axes = array.sharding.mesh, zip(array.sharding.spec, array.shape, strict=False)
    spec = PartitionSpec(*(axis if axis and size % mesh.shape[axis] == 0 else None for axis, size in axes))
    return array.update(sharding=NamedSharding(mesh, spec))


@lru_cache(maxsize=256)
def _converter(target: Shape) -> Callable[[Weight], Weight]:
    """Gives a restored weight another dtype, format or size of block. Layers of one shape share the program."""

    def convert(weight: Weight) -> Weight:
        if isinstance(weight, Quantised):
            if isinstance(target, Quantised) and target.format.codes == weight.format.codes:
                return weight.retiled(target.format)
            weight = weight.astype("float32").unpack()
        if isinstance(target, Quantised):
            return round_weight(weight, target.format.codes, target.dtype).retiled(target.format)
        return weight.astype(target.dtype)

    return jax.jit(convert, out_shardings=jax.tree.leaves(target)[0].sharding)


def _batches(sources: Mapping[str, Any], targets: Mapping[str, Any]) -> Iterator[list[str]]:
    """Groups of weights to restore at once. A weight that is converted is held twice, so a group has few of those."""
    batch: list[str] = []
    held_twice = 0
    for path, source in sources.items():
        size = 0 if source == targets[path] else bytes_per_device(jax.tree.leaves(source))
        if size and held_twice and held_twice + size > BATCH_BYTES:
            yield batch
            batch, held_twice = [], 0
        batch.append(path)
        held_twice += size
    yield batch

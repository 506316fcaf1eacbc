"""Loading and saving models: published safetensors, our own Orbax folders, and PEFT's adapters."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from dsv2.checkpoint import llama
from dsv2.checkpoint.export import export_model
from dsv2.checkpoint.export_folder import check_export_destination
from dsv2.checkpoint.folder import check_destination, is_saved
from dsv2.checkpoint.formats import Shape, check_quantize, held_shapes
from dsv2.checkpoint.parameters import set_weights, weights_of
from dsv2.checkpoint.peft import PeftAdapter, export_adapters
from dsv2.checkpoint.published import Downloaded, Published
from dsv2.checkpoint.rounding import FORMATS
from dsv2.checkpoint.saved import Saved, save_orbax
from dsv2.checkpoint.sources import ADAPTER_CONFIG, Folder, Source, is_same, open_source
from dsv2.checkpoint.structure import check_savable
from dsv2.checkpoint.transfer import default_device
from dsv2.config import Config
from dsv2.config.fields import Fields
from dsv2.errors import Error
from dsv2.files import Location
from dsv2.memory import bytes_per_device, check_weights_fit
from dsv2.model import Model, abstract_model
from dsv2.text import Assets
from dsv2_kernels.routing import RoutePolicy

__all__ = ["Checkpoint", "check_can_save", "load", "open_checkpoint", "save"]

_WRITERS = {"orbax": save_orbax, "safetensors": export_model, "peft": export_adapters}
_DEFAULT_NOTICE = (
    f"Using {llama.DEFAULT_MODEL}, a small Llama rewritten exactly as a DeepSeek-V2 model. "
    "For the real one (31 GB), ask for --model deepseek-ai/DeepSeek-V2-Lite-Chat."
)


@dataclass(frozen=True)
class Checkpoint:
    """A model whose small files have been read, and whose weights have not been touched."""

    files: Source
    contents: Published | Saved
    notice: str | None = None
    """A line for the user, if they did not choose this model themselves."""
    adapter: PeftAdapter | None = None
    """What `load` puts on the model."""
    expands_block_fp8: bool = True
    """Without `quantize`. Python programs rely on such a model's weights being arrays."""

    @property
    def name(self) -> str:
        return self.files.name

    @property
    def config(self) -> Config:
        return self.contents.config

    @property
    def assets(self) -> Assets:
        return self.contents.assets

    def with_adapter(self, adapter: Location | None) -> "Checkpoint":
        return self if adapter is None else replace(self, adapter=PeftAdapter.open(adapter))

    def as_stored(self) -> "Checkpoint":
        """The same, but without `quantize` block-scaled fp8 too is held as it is."""
        return replace(self, expands_block_fp8=False)

    def outline(
        self,
        *,
        dtype: DTypeLike | None = None,
        mesh: Mesh | str | None = None,
        route: str | Path | RoutePolicy | None = None,
        quantize: str | None = None,
    ) -> Model:
        """The model with shapes for weights, in the formats that the small files lead one to expect."""
        model, quantize = self._plain_model(dtype, mesh, route), self._or_default(quantize)
        plain = weights_of(model)
        set_weights(model, held_shapes(plain, self.contents.formats(plain), quantize))
        return model

    def plan(
        self,
        *,
        dtype: DTypeLike | None = None,
        mesh: Mesh | str | None = None,
        route: str | Path | RoutePolicy | None = None,
        quantize: str | None = None,
    ) -> Model:
        """The outline, once it is known that its weights fit in memory."""
        model, quantize = self._plain_model(dtype, mesh, route), self._or_default(quantize)
        set_weights(model, self._shapes_that_fit(model, self.contents, quantize))
        return model

    def load(
        self,
        *,
        dtype: DTypeLike | None = None,
        mesh: Mesh | str | None = None,
        route: str | Path | RoutePolicy | None = None,
        quantize: str | None = None,
    ) -> Model:
        model, quantize = self._plain_model(dtype, mesh, route), self._or_default(quantize)
        self._shapes_that_fit(model, self.contents, quantize)
        if self.files.find(ADAPTER_CONFIG) and not (self.adapter and is_same(self.adapter.source, self.files)):
            warnings.warn(
                f"{self.name} also holds a PEFT adapter, which is not applied. To apply it, give --adapter {self.name} "
                "(adapter= in Python).",
                stacklevel=2,
            )
        fitted = self.adapter.read(model) if self.adapter else None  # First, since it may be for another model.
        stored = self.contents.fetch(weights_of(model)) if isinstance(self.contents, Published) else self.contents
        # Again, because only the shards' headers say for certain how each weight is stored.
        set_weights(model, stored.read(self._shapes_that_fit(model, stored, quantize)))
        if fitted:
            fitted.put_on(model)
        return model

    def _or_default(self, quantize: str | None) -> str | None:
        check_quantize(quantize)
        scheme = self.contents.scheme if isinstance(self.contents, Published) else None
        return "none" if quantize is None and self.expands_block_fp8 and scheme and scheme.is_block_fp8 else quantize

    def _plain_model(
        self, dtype: DTypeLike | None, mesh: Mesh | str | None, route: str | Path | RoutePolicy | None
    ) -> Model:
        model = abstract_model(self.config, self.contents.dtype if dtype is None else dtype, mesh, route)
        model.assets = self.assets
        if llama.is_rewritten(self.config) and model.dtype == jnp.float16:
            raise Error(f"{self.name} needs bfloat16 or float32: float16 would round its latent's weights to zero.")
        if isinstance(self.contents, Saved):
            self.contents.adapt(model)
        return model

    def _shapes_that_fit(
        self, model: Model, stored: Published | Downloaded | Saved, quantize: str | None
    ) -> dict[str, Shape]:
        plain = weights_of(model)
        formats = stored.formats(plain)

        def alternatives() -> Iterator[tuple[str, int]]:
            for codes in FORMATS:
                with suppress(Error):  # A mesh may rule out int4.
                    yield codes, bytes_per_device(jax.tree.leaves(held_shapes(plain, formats, codes)))

        shapes = held_shapes(plain, formats, quantize)
        devices = [default_device()] if model.mesh is None else model.mesh.devices.flat
        check_weights_fit(self.name, bytes_per_device(jax.tree.leaves(shapes)), devices, alternatives())
        return shapes


def open_checkpoint(source: Location | None = None) -> Checkpoint:
    files = open_source(llama.DEFAULT_MODEL if source is None else source)
    if isinstance(files, Folder) and is_saved(files.path):
        return Checkpoint(files, Saved.open(files.path))
    return Checkpoint(files, Published.open(files), _DEFAULT_NOTICE if source is None else None)


def load(
    source: Location | None = None,
    *,
    dtype: DTypeLike | None = None,
    mesh: Mesh | str | None = None,
    route: str | Path | RoutePolicy | None = None,
    quantize: str | None = None,
    adapter: Location | None = None,
) -> Model:
    """Loads a hub id (optionally with "@revision"), a safetensors folder, or a folder that `save` wrote.

    With no source it loads the small default model. `dtype` defaults to the checkpoint's own, and to bfloat16 for
    block-scaled fp8. `mesh` shards the weights, and each process then reads only the slices that it holds.

    `quantize` is "fp8", "int8" or "int4" to round the weights as they stream in, unless they are in that form already,
    or "none" to expand them. Without it, block-scaled fp8 is expanded and every other checkpoint is held as it is.

    `adapter` is the folder or hub id of a LoRA in PEFT's format. It is kept apart from the weights, which are frozen.
    """
    return open_checkpoint(source).with_adapter(adapter).load(dtype=dtype, mesh=mesh, route=route, quantize=quantize)


def save(model: Model, folder: Location, *, format: str = "orbax", overwrite: bool = False) -> None:
    """Writes a model to a new or empty folder. An earlier save in the same format is replaced only with `overwrite`.

    "orbax" keeps the model as it is, with its config, tokenizer and adapters, for `load` to restore bit for bit.
    "safetensors" is the published layout, which transformers reads: adapters are merged and quantised weights expanded.
    "peft" holds the adapters alone, for PEFT and for `load(base, adapter=folder)`.

    With several processes, all call this with the same folder on a file system that they share.
    """
    _check_format(format)
    check_savable(model)
    _WRITERS[format](model, folder, overwrite=overwrite)


def check_can_save(folder: Location, format: str, overwrite: bool) -> None:
    """What `save` would refuse whatever the model, for a caller who has yet to load one."""
    _check_format(format)
    if format == "orbax":
        check_destination(folder, overwrite)
    else:
        check_export_destination(folder, format, overwrite)


def _check_format(format: str) -> None:
    Fields({"format": format}).choice("format", list(_WRITERS))

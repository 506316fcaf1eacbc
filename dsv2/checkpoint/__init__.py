"""Loading models from published safetensors and from our own Orbax folders, and saving them."""

from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from dsv2.checkpoint import llama
from dsv2.checkpoint.folder import is_saved
from dsv2.checkpoint.parameters import parameters
from dsv2.checkpoint.published import Published
from dsv2.checkpoint.saved import Saved, save
from dsv2.checkpoint.sources import Folder, open_source
from dsv2.checkpoint.transfer import default_device
from dsv2.config import Config
from dsv2.errors import Error
from dsv2.files import Location
from dsv2.memory import bytes_per_device, check_weights_fit
from dsv2.model import Model, abstract_model
from dsv2.text import Assets
from dsv2_kernels.routing import RoutePolicy

__all__ = ["Checkpoint", "load", "open_checkpoint", "save"]

_DEFAULT_NOTICE = (
    f"Using {llama.DEFAULT_MODEL}, a small Llama rewritten exactly as a DeepSeek-V2 model. "
    "For the real one (31 GB), ask for --model deepseek-ai/DeepSeek-V2-Lite-Chat."
)


@dataclass(frozen=True)
class Checkpoint:
    """A model whose small files have been read, and whose weights have not been touched."""

    name: str
    contents: Published | Saved
    notice: str | None = None
    """A line for the user, if they did not choose this model themselves."""

    @property
    def config(self) -> Config:
        return self.contents.config

    @property
    def assets(self) -> Assets:
        return self.contents.assets

    def plan(
        self,
        *,
        dtype: DTypeLike | None = None,
        mesh: Mesh | str | None = None,
        route: str | Path | RoutePolicy | None = None,
    ) -> Model:
        """The model with shapes for weights, once it is known that they fit in memory."""
        model = abstract_model(self.config, self.contents.dtype if dtype is None else dtype, mesh, route)
        model.assets = self.assets
        if llama.is_rewritten(self.config) and model.dtype == jnp.float16:
            raise Error(f"{self.name} needs bfloat16 or float32: float16 would round its latent's weights to zero.")
        if isinstance(self.contents, Saved):
            self.contents.adapt(model)
        devices = [default_device()] if model.mesh is None else model.mesh.devices.flat
        check_weights_fit(self.name, bytes_per_device(_shapes(model).values()), devices)
        return model

    def load(
        self,
        *,
        dtype: DTypeLike | None = None,
        mesh: Mesh | str | None = None,
        route: str | Path | RoutePolicy | None = None,
    ) -> Model:
        model = self.plan(dtype=dtype, mesh=mesh, route=route)
        arrays = self.contents.read(_shapes(model))
        for path, parameter in parameters(model).items():
            parameter.set_raw_value(arrays[path])
        return model


def open_checkpoint(source: Location | None = None) -> Checkpoint:
    files = open_source(llama.DEFAULT_MODEL if source is None else source)
    if isinstance(files, Folder) and is_saved(files.path):
        return Checkpoint(files.name, Saved.open(files.path))
    return Checkpoint(files.name, Published.open(files), _DEFAULT_NOTICE if source is None else None)


def load(
    source: Location | None = None,
    *,
    dtype: DTypeLike | None = None,
    mesh: Mesh | str | None = None,
    route: str | Path | RoutePolicy | None = None,
) -> Model:
    """Loads a hub id (optionally with "@revision"), a safetensors folder, or a folder that `save` wrote.

    With no source it loads the small default model. `dtype` defaults to the checkpoint's own, and to bfloat16 for fp8.
    `mesh` shards the weights, and each process then reads only the slices that it holds.
    """
    return open_checkpoint(source).load(dtype=dtype, mesh=mesh, route=route)


def _shapes(model: Model) -> dict[str, jax.ShapeDtypeStruct]:
    return {path: parameter.get_raw_value() for path, parameter in parameters(model).items()}

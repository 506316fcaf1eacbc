"""A checkpoint as its publisher ships it: `config.json`, the text files, and safetensors."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax

from dsv2.checkpoint import llama
from dsv2.checkpoint.fp8 import read_block_shape
from dsv2.checkpoint.inventory import open_tensors, parameter_readers, published_shapes
from dsv2.checkpoint.sources import Source
from dsv2.checkpoint.transfer import transfer
from dsv2.config import MAX_CONFIG_BYTES, Config
from dsv2.config.fields import Fields
from dsv2.errors import Error
from dsv2.files import read_json
from dsv2.text import Assets


@dataclass(frozen=True)
class Published:
    source: Source
    config: Config
    assets: Assets
    dtype: str
    fp8_block: tuple[int, int] | None
    is_llama: bool

    @classmethod
    def open(cls, source: Source) -> "Published":
        path = source.find("config.json")
        if path is None:
            raise Error(f"{source.name} is not a checkpoint: it has no config.json.")
        fields, name = Fields(read_json(path, limit=MAX_CONFIG_BYTES)), f"{source.name}/config.json"
        is_llama = llama.is_llama(fields)
        try:
            values = llama.rewrite_config(fields) if is_llama else fields.values
            block = read_block_shape(fields)
        except Error as error:
            raise Error(f"{name}: {error}") from None
        config = Config.from_dict(values, name=name)
        dtype = fields.get("dtype", fields.get("torch_dtype", "bfloat16"))
        if dtype not in ("float32", "float16") or block is not None or (is_llama and dtype == "float16"):
            dtype = "bfloat16"
        return cls(source, config, Assets.read(source.find).with_stop_tokens_of(fields.values), dtype, block, is_llama)

    def read(self, weights: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
        shapes = {path: weight.shape for path, weight in weights.items()}
        wanted = llama.llama_shapes(self.config) if self.is_llama else published_shapes(shapes)
        tensors = open_tensors(self.source, self.config, wanted, self.fp8_block)
        if self.is_llama:
            tensors = llama.rewrite_tensors(self.config, tensors)
        return transfer(weights, parameter_readers(shapes, tensors))

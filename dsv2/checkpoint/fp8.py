"""Block-scaled fp8 weights, which are expanded to the model's dtype as they are read."""

from dataclasses import dataclass

import numpy as np

from dsv2.checkpoint.shards import DTYPES, Region, StoredTensor
from dsv2.config.fields import Fields
from dsv2.errors import Error

FP8 = "F8_E4M3"
SCALE_SUFFIX = "_scale_inv"

_VALUES = np.arange(256, dtype=np.uint8).view(DTYPES[FP8]).astype(np.float32)


def read_block_shape(config: Fields) -> tuple[int, int] | None:
    """The rows and columns that share a scale, or None if the checkpoint is not quantised."""
    quantisation = config.table("quantization_config")
    if not quantisation.values:
        return None
    try:
        quantisation.choice("quant_method", ("fp8",))
        quantisation.choice("fmt", ("e4m3",), "e4m3")
        sides = quantisation.get("weight_block_size")
        if not isinstance(sides, list) or len(sides) != 2:
            raise Error(f"weight_block_size must be [rows, columns], not {sides!r}.")
        rows, columns = (Fields({"weight_block_size": side}).integer("weight_block_size") for side in sides)
    except Error as error:
        raise Error(f"of quantisations only block-scaled fp8 is read, and in quantization_config {error}") from None
    return rows, columns


@dataclass(frozen=True)
class ScaledTensor:
    weight: StoredTensor
    scale: StoredTensor
    block: tuple[int, int]

    def __post_init__(self) -> None:
        blocks = tuple(-(-size // block) for size, block in zip(self.weight.shape, self.block, strict=False))
        if len(self.weight.shape) != 2 or self.scale.shape != blocks:
            raise Error(
                f"{self.scale.name} in {self.scale.file} has shape {list(self.scale.shape)}, but a weight of "
                f"{list(self.weight.shape)} in blocks of {list(self.block)} needs {list(blocks)}."
            )

    def read(self, region: Region, out: np.ndarray) -> None:
        """A block can hold only 256 values. Scaling those and looking them up beats scaling every element."""
        rows, columns = region
        height, width = self.block
        stored = np.empty(out.shape, DTYPES[FP8])
        self.weight.read(region, stored)
        codes, scales = stored.view(np.uint8), self.scale.read_all()
        table_starts = np.arange(columns.start, columns.stop) // width * len(_VALUES)
        for band in range(rows.start // height, -(-rows.stop // height)):
            here = slice(max(band * height - rows.start, 0), (band + 1) * height - rows.start)
            tables = np.outer(scales[band], _VALUES).astype(out.dtype)
            np.take(tables, codes[here] + table_starts, out=out[here], mode="clip")

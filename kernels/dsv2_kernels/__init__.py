"""The operations that the models are made of, each with a reference and gated candidates."""

from dsv2_kernels.mla_decode import mla_decode
from dsv2_kernels.sparse_mla import sparse_mla

__all__ = [
    "mla_decode",
    "sparse_mla",
]

"""The operations that the models are made of, each with a reference and gated candidates."""

from dsv2_kernels.mla_decode import mla_decode
from dsv2_kernels.mla_prefill import Spans, merge_attention, mla_prefill, pack_mask, quantise_output
from dsv2_kernels.sparse_mla import sparse_mla

__all__ = [
    "Spans",
    "merge_attention",
    "mla_decode",
    "mla_prefill",
    "pack_mask",
    "quantise_output",
    "sparse_mla",
]

"""PyTorch's attention at the shapes of `dsv2 bench`'s mla_prefill cases. Each function gives {case: seconds}."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from dsv2.bench.kernels import mla_prefill_backward
from dsv2.bench.kernels.mla_prefill import DENSE, KEY_WIDTH, MASKED, TOP_K, VALUE_WIDTH, case_name
from dsv2.bench.measure import rested_seconds


def inputs(batch: int, heads: int, length: int, value_width: int = VALUE_WIDTH) -> list[torch.Tensor]:
    return [
        torch.randn(batch, length, heads, width, device="cuda", dtype=torch.bfloat16).transpose(1, 2)
        for width in (KEY_WIDTH, KEY_WIDTH, value_width)
    ]


def attention_seconds(
    batch: int, heads: int, length: int, mask: torch.Tensor | None = None, flash: bool = False
) -> float:
    """cuDNN's or else FlashAttention-2's, which needs values as wide as the keys."""
    q, k, v = inputs(batch, heads, length, KEY_WIDTH if flash else VALUE_WIDTH)
    with torch.inference_mode(), sdpa_kernel(SDPBackend.FLASH_ATTENTION if flash else SDPBackend.CUDNN_ATTENTION):
        return rested_seconds(
            lambda: scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None),
            wait=lambda _: torch.cuda.synchronize(),
        )


def backward_seconds(batch: int, heads: int, length: int) -> float:
    qkv = [each.requires_grad_() for each in inputs(batch, heads, length)]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = scaled_dot_product_attention(*qkv, is_causal=True)
    d_out = torch.randn_like(out)
    return rested_seconds(
        lambda: torch.autograd.grad(out, qkv, d_out, retain_graph=True), wait=lambda _: torch.cuda.synchronize()
    )


def scattered_mask(length: int) -> torch.Tensor:
    """Up to TOP_K random keys from each position's past."""
    picks = torch.rand(length, length, device="cuda").tril().topk(TOP_K).indices
    return torch.zeros(length, length, dtype=torch.bool, device="cuda").scatter(1, picks, True).tril()[None, None]


def dense(flash: bool = False) -> dict[str, float]:
    return {case_name("mla_prefill", shape): attention_seconds(*shape, flash=flash) for shape in DENSE}


def masked() -> dict[str, float]:
    return {case_name("mla_prefill masked", s): attention_seconds(*s, scattered_mask(s[2])) for s in MASKED}


def backward() -> dict[str, float]:
    return {case_name("mla_prefill_backward", s): backward_seconds(*s) for s in mla_prefill_backward.DENSE}

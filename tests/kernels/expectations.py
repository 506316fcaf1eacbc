"""Which candidate serves each call on each recorded device. A new kernel has to appear here.

A row is an operation, changes to its first signature, and the winner on the devices where that is not "xla".
"""

from dsv2_kernels.quantised import Format

FP8 = Format("fp8", 128, 128)
INT4 = Format("int4", 1, 32, "bfloat16", zeros=True)
HOPPER = ("H100",)
BLACKWELL = ("B200", "RTX 5090", "GB10")
AMPERE_OR_LATER = ("A100", "L4", *HOPPER, *BLACKWELL)
TPUS = ("TPU v5e", "TPU v6e", "TPU v5p")


def on(devices, candidate):
    return dict.fromkeys(devices, candidate)


CUDA = on(AMPERE_OR_LATER, "cuda")
MMA = on(AMPERE_OR_LATER, "cuda_mma")
WGMMA = on(HOPPER, "cuda_wgmma")
PREFILL = MMA | WGMMA
RESIDENT = on(HOPPER + BLACKWELL, "cuda_resident")
SINGLE = on(HOPPER + BLACKWELL, "cuda_single")
PALLAS_TPU = on(TPUS, "pallas_tpu")
RAGGED_DOT = on(TPUS, "ragged_dot")

EXPECTATIONS = [
    ("mla_prefill", {}, PREFILL | PALLAS_TPU),
    ("mla_prefill", {"lone": True}, PREFILL | on(BLACKWELL, "cudnn") | PALLAS_TPU),
    ("mla_prefill", {"masked": True}, PREFILL | PALLAS_TPU),
    ("mla_prefill", {"key_width": 256, "value_width": 256}, PREFILL | PALLAS_TPU),
    ("mla_prefill", {"key_width": 96, "value_width": 64}, MMA),
    ("mla_prefill", {"shared_width": 64, "merged_dtype": "float32"}, PREFILL | PALLAS_TPU),
    ("mla_prefill", {"shared_width": 32}, MMA | on(HOPPER, "mosaic_gpu") | PALLAS_TPU),
    ("mla_prefill", {"dtype": "float16"}, PREFILL),
    ("mla_prefill_backward", {}, on(HOPPER, "mosaic_gpu")),
    ("mla_prefill_backward", {"key_width": 96}, {}),
    ("experts_backward", {"hidden": 2048, "width": 1408}, on(HOPPER, "mosaic_gpu")),
    ("experts_backward", {"formats": (FP8,) * 3}, {}),
    ("mla_decode", {"dtype": "float16"}, MMA),
    ("mla_decode", {"heads": 16}, MMA | PALLAS_TPU),
    ("mla_decode", {"heads": 128}, MMA | WGMMA | PALLAS_TPU),
    ("mla_decode", {"heads": 16, "cache_dtype": "fp8"}, MMA),
    ("mla_decode", {"heads": 128, "cache_dtype": "fp8"}, MMA),
    ("sparse_mla", {"heads": 128, "cache_dtype": "fp8"}, MMA),
    ("sparse_mla", {"heads": 16}, MMA),
    ("sparse_mla", {"heads": 128}, MMA | WGMMA),
    ("sparse_mla", {"dtype": "float32"}, {}),
    ("index_topk", {}, CUDA),
    ("index_topk", {"heads": 32}, CUDA),
    ("index_topk", {"dtype": "float32"}, {}),
    ("experts", {"max_tokens": None}, MMA | WGMMA | RAGGED_DOT),
    ("experts", {"max_tokens": 8}, CUDA | RAGGED_DOT),
    ("experts", {"max_tokens": 128}, MMA | on(HOPPER, "cuda_stream") | RAGGED_DOT),
    ("experts", {"max_tokens": 128, "hidden": 7168}, MMA | WGMMA | RAGGED_DOT),
    ("experts", {"max_tokens": 256, "formats": (Format("int4", 1, 32),) * 6}, MMA | on(HOPPER, "cuda_stream")),
    ("experts", {"max_tokens": 256, "formats": (FP8,) * 6}, MMA | WGMMA),
    ("experts", {"dtype": "float32"}, RAGGED_DOT),
    ("experts", {"max_tokens": 8, "formats": (FP8,) * 6}, CUDA),
    ("experts", {"max_tokens": None, "formats": (FP8,) * 3 + (None,) * 3}, MMA | WGMMA),
    ("experts", {"max_tokens": None, "formats": (FP8,) * 6}, MMA | WGMMA),
    ("experts", {"max_tokens": None, "formats": (FP8, Format("fp8", 128, 64), FP8) * 2}, MMA),
    ("experts", {"max_tokens": None, "shared_width": 96, "formats": (Format("int4", 1, 32),) * 6}, MMA),
    ("experts", {"formats": (FP8, None) * 3}, {}),
    ("experts", {"formats": (Format("int4", 1, 16),) * 6}, {}),
    ("experts", {"max_tokens": None, "formats": (None,) * 3 + (FP8,) * 3}, MMA | WGMMA | RAGGED_DOT),
    ("experts", {"max_tokens": 1, "formats": (INT4,) * 6}, CUDA | SINGLE),
    ("experts", {"max_tokens": 1, "formats": (INT4,) * 3 + (None,) * 3}, CUDA | SINGLE),
    ("experts", {"max_tokens": 1, "formats": (FP8,) * 6}, CUDA),  # Eleven scales in a row of `down`.
    ("experts", {"max_tokens": 1, "width": 704, "formats": (INT4,) * 6}, CUDA),
    ("choose_experts", {"max_tokens": 8}, CUDA | RESIDENT),
    ("choose_experts", {"max_tokens": 256}, CUDA | RESIDENT),
    ("choose_experts", {"max_tokens": None}, CUDA),
    ("choose_experts", {"experts": 65}, CUDA),
    ("choose_experts", {"bias": True}, CUDA),
    ("choose_experts", {"width": 7168}, CUDA),
    ("project", {"max_tokens": 8}, CUDA),
    ("project", {"max_tokens": 64, "weights": 1}, MMA | WGMMA),
    ("project", {"max_tokens": 64, "dtype": "float16", "out_dtype": "float16"}, MMA),
    ("project", {"max_tokens": 256}, MMA | WGMMA),
    ("project", {"max_tokens": 256, "weights": 1}, {}),
    ("project", {"max_tokens": 256, "weights": 1, "residual": True}, WGMMA),
    ("project", {"max_tokens": 256, "weights": 1, "residual": True, "width": 16384}, {}),
    ("project", {"max_tokens": 256, "gated": True}, {}),
    ("project", {"max_tokens": 256, "gated": True, "formats": (FP8, FP8)}, MMA | WGMMA),
    ("project", {"max_tokens": None}, {}),
    ("project", {"max_tokens": 8, "formats": (None, FP8)}, {}),
    ("project", {"max_tokens": 8, "formats": (FP8, FP8)}, CUDA),
    ("mla_absorb", {"max_tokens": 8}, CUDA),
    ("mla_absorb", {"max_tokens": 256}, CUDA),
    ("mla_absorb", {"cache_dtype": "fp8"}, CUDA),
    ("mla_absorb", {"max_tokens": None}, {}),
    ("mla_prepare", {}, CUDA),
    ("mla_prepare", {"cache_dtype": "fp8"}, CUDA),
    ("mla_prepare", {"latent": 1024}, {}),
    ("mla_attend", {}, on((*HOPPER, *BLACKWELL), "cuda")),
    ("mla_attend", {"heads": 20, "nope": 192, "value": 256}, on((*HOPPER, "B200"), "cuda")),
    ("mla_attend", {"heads": 128}, {}),
    ("mla_attend", {"scale": 0.0}, {}),
    ("value_up", {"max_tokens": 8}, CUDA),
    ("value_up", {"max_tokens": 256}, CUDA),
    ("value_up", {"dtype": "float32"}, {}),
    ("sample", {}, CUDA),
    ("sample", {"vocab": 50257}, {}),
]

"""Headers that CUDA candidates share, and the checks that go with them."""

from dsv2_platforms import Requires, Sm

AMPERE_OR_LATER = Requires(platforms=("cuda",), min_sm=Sm(8, 0))
STEP = 32  # The columns that a warp multiplies at a time (skinny.cuh).


def refusal(dtype: str, max_tokens: int | None, token_limit: int, **widths: int) -> str | None:
    """Why a bf16 kernel for few tokens cannot serve a call that sums over these widths, or None."""
    if dtype != "bfloat16":
        return f"needs bfloat16, not {dtype}"
    if max_tokens is None or max_tokens > token_limit:
        return f"serves at most {token_limit} tokens"
    for name, width in widths.items():
        if width % STEP:
            return f"needs {name} to be a multiple of {STEP}, not {width}"
    return None

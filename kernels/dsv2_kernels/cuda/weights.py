"""The Python side of the weight loader (weights.cuh): which weights it reads, and the flags that build it for them."""

from collections.abc import Sequence

from dsv2_kernels.quantised import Format

STEP = 32  # Widths, and groups of inputs that share a scale, are multiples of this.
WIDEST = 2**16
_SCALE_TYPES = {"float32": "float", "float16": "__half", "bfloat16": "__nv_bfloat16"}


def loader_flags(format: Format | None) -> tuple[str, ...]:
    """Weights with the same flags can share a launch, whatever the sizes of their blocks."""
    if format is None:
        return ()
    return (
        f"-DDSV2_CODES=k{format.codes.title()}",
        f"-DDSV2_SCALE={_SCALE_TYPES[format.scale_dtype]}",
        f"-DDSV2_ZEROS={str(format.zeros).lower()}",
    )


def loader_refusal(formats: Sequence[Format | None], widest: int) -> str | None:
    """Why one launch cannot read weights of these formats, which have at most `widest` inputs, or None."""
    for format in filter(None, formats):
        if format.group % STEP:
            return f"needs a scale for each multiple of {STEP} inputs, not for each {format.group}"
        if format.scale_dtype not in _SCALE_TYPES:
            return f"reads no {format.scale_dtype} scales"
        if format.codes == "fp8" and format.zeros:
            return "reads no fp8 weights with zero points"
        if widest > WIDEST:
            return f"unpacks rows of at most {WIDEST:,} inputs, not {widest:,}"
    if len(set(map(loader_flags, formats))) > 1:
        return "needs weights that are alike in their codes, their scales' dtype and having zero points"
    return None

"""The registry's controls, with our operations declared, so that a choice can be checked against their names."""

import dsv2_kernels  # noqa: F401
from dsv2_platforms import set_kernels, use_kernels

__all__ = ["set_kernels", "use_kernels"]

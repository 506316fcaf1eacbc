"""The one exception that every refusal derives from."""

from dsv2_platforms import Error

__all__ = ["Error"]

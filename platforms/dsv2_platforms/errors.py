"""Refusals and warnings. Importing this module does not import JAX."""


class Error(Exception):
    """A refusal whose message names its cause."""


class KernelUnavailable(Error):
    """No permitted candidate is ready to serve a call."""


class NotBuilt(Error):
    """A compiler, header or library is missing. The message says what to install."""


class BuildFailed(Error):
    """The compiler refused. The message holds what it said."""


class KernelFallbackWarning(RuntimeWarning):
    """A kernel made for this device is not ready, so a slower one serves its calls."""

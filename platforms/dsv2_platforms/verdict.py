"""What the gate says about one candidate, for one signature on one device."""

from dataclasses import dataclass
from enum import StrEnum


class Status(StrEnum):
    READY = "ready"
    UNSUPPORTED = "unsupported"
    NOT_BUILT = "not_built"
    BUILD_FAILED = "build_failed"
    LAUNCH_FAILED = "launch_failed"
    WRONG_RESULT = "wrong_result"
    OUT_OF_MEMORY = "out_of_memory"


# The others depend on what is installed or running just now, or cost nothing to find again.
REMEMBERED = (Status.READY, Status.LAUNCH_FAILED, Status.WRONG_RESULT)


@dataclass(frozen=True)
class Verdict:
    status: Status | None  # None is no verdict: the probe was cut short, or the device is only a description
    reason: str
    transient: bool = False  # a circumstance that the next call may find gone

    def __str__(self) -> str:
        return f"{self.status or 'no verdict'}: {self.reason}"


def out_of_memory(reason: str) -> Verdict:
    return Verdict(Status.OUT_OF_MEMORY, abridge(reason, 500), transient=True)


def abridge(message: str, limit: int = 2000) -> str:
    """A compiler's or a runtime's message, without its middle if it is long."""
    message = message.strip()
    return message if len(message) <= limit else f"{message[: limit * 2 // 3]} [...] {message[-limit // 3 :]}"

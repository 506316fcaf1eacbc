"""Probes that no child can run: on a TPU, which one process holds, or of a function defined in a notebook.

Such a probe runs behind a marker file. If it ends the process, the next start finds the marker and does not try again.
"""

import faulthandler
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from filelock import FileLock

from dsv2_platforms import store
from dsv2_platforms.children import FAULTS
from dsv2_platforms.probe import Probe, run_probe
from dsv2_platforms.verdict import Status, Verdict

_ATTEMPT = "probing\n"
_MOST_ATTEMPTS = 3
_lock = threading.Lock()  # A process has one fault handler.


def in_background[T](function: Callable[[], T]) -> Future[T]:
    """Calls a function in a new thread, which is outside every trace, mesh and context of its caller."""
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def _verdict_on(remains: str) -> Verdict | None:
    """A fault leaves its report in the marker, and a kill from outside does not. Nor does exit(), but it recurs."""
    if report := remains.replace(_ATTEMPT, "").strip():
        cause = report.splitlines()[0]
    elif remains.count(_ATTEMPT) >= _MOST_ATTEMPTS:
        cause = f"{_MOST_ATTEMPTS} times running"
    else:
        return None
    return Verdict(Status.LAUNCH_FAILED, f"it killed the process that probed it ({cause})")


def probe_in_process(probe: Probe, device: Any, key: str) -> Verdict:
    marker = store.writable_folder("markers") / key
    with _lock, FileLock(marker.with_suffix(".lock")), marker.open("a+", errors="replace") as file:
        file.seek(0)
        if verdict := _verdict_on(file.read()):
            return verdict

        def arm() -> None:
            file.write(_ATTEMPT)
            file.flush()
            os.fsync(file.fileno())
            faulthandler.enable(file)

        was_enabled = faulthandler.is_enabled()
        try:
            return in_background(lambda: run_probe(probe, device, arm)).result()
        finally:
            faulthandler.disable()
            if was_enabled and sys.__stderr__:
                faulthandler.enable(sys.__stderr__)
            marker.unlink(missing_ok=True)


def rehearse(command: list[str], attempts: int = 20) -> None:
    """Runs a command until no fault ends it. Each fault leaves a marker, so its caller can then do the same safely."""
    for _ in range(attempts):
        if -subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode not in FAULTS:
            return

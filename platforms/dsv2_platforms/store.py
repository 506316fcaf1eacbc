"""Verdicts remembered on disk, one small file each. A store that is corrupt or read-only costs a fresh probe."""

import atexit
import contextlib
import functools
import json
import os
import shutil
import tempfile
from pathlib import Path

from dsv2_platforms.verdict import REMEMBERED, Status, Verdict


def cache_folder() -> Path:
    if chosen := os.environ.get("DSV2_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "dsv2")


@functools.cache
def _scratch_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="dsv2-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def writable_folder(name: str) -> Path:
    """A folder in the cache or, when that cannot be written to, one that lasts as long as this process."""
    folder = cache_folder() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder = _scratch_folder() / name
        folder.mkdir(exist_ok=True)
    return folder


def _path(key: str) -> Path:
    return cache_folder() / "verdicts" / f"{key}.json"


def recall(key: str) -> Verdict | None:
    try:
        record = json.loads(_path(key).read_bytes())
        verdict = Verdict(Status(record["status"]), str(record["reason"]))
        return verdict if record["key"] == key and verdict.status in REMEMBERED else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def remember(key: str, verdict: Verdict, subject: str) -> None:
    if verdict.status not in REMEMBERED:
        return
    record = {"key": key, "subject": subject, "status": verdict.status, "reason": verdict.reason}
    path = _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, suffix=".partial", delete_on_close=False) as file:
            json.dump(record, file)
            file.close()
            os.replace(file.name, path)


def forget_all() -> None:
    for name in ("verdicts", "markers"):
        shutil.rmtree(cache_folder() / name, ignore_errors=True)

"""The layout of a saved model, and how one save replaces another without a moment in which neither is whole.

    dsv2.json        the format's version, the number of the save that is complete, and its weight files' sizes
    dsv2-save-1/     config.json, the text files, and weights/, which is an Orbax checkpoint

A save writes a new numbered folder, then replaces dsv2.json in one rename, and only then deletes the earlier one.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
from jax.experimental import multihost_utils

from dsv2.config.fields import Fields
from dsv2.errors import Error
from dsv2.files import Location, as_path, read_json

FORMAT_VERSION = 2
MANIFEST = "dsv2.json"
WEIGHTS = "weights"
_LOCK = ".dsv2.lock"
_SAVE = re.compile(r"dsv2-save-\d+")


def is_saved(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or (folder / _LOCK).exists() or any(_saves(folder))


def read_manifest(folder: Path) -> tuple[Fields, Path]:
    """The manifest, and the folder of the save that it vouches for."""
    path = folder / MANIFEST
    if not path.exists():
        raise Error(f"{folder} has no {MANIFEST}: the save into it was interrupted, or has not finished.")
    manifest = Fields(read_json(path))
    if (version := manifest.values.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise Error(f"{path} has format_version {version!r}. This release reads up to {FORMAT_VERSION}: upgrade dsv2.")
    try:
        return manifest, _save_folder(folder, manifest.integer("save"))
    except Error as error:
        raise Error(f"{path}: {error}") from None


def check_whole(manifest: Fields, weights: Path) -> None:
    """Finds a half-copied folder at once, and by name, where Orbax would fail somewhere in its reads."""
    found = _sizes(weights)
    for name, size in manifest.table("weight_files").values.items():
        if found.get(name) != size:
            fault = f"has {found[name]:,} bytes, not {size}" if name in found else "is missing"
            raise Error(f"The save is incomplete: {weights / name} {fault}.")


def local_folder(destination: Location) -> Path:
    if "://" in str(destination):
        raise Error(f"Cannot save to {destination}: give a folder on a mounted file system.")
    return as_path(destination).absolute()


def check_destination(destination: Location, overwrite: bool) -> Path:
    """Refuses a place where saving would destroy something. What a killed save left behind does not count."""
    folder = local_folder(destination)
    with writing_to(folder):
        if (folder / MANIFEST).exists():
            if not overwrite:
                raise Error(
                    f"{folder} already holds a model. To replace it, use --overwrite (overwrite=True in Python)."
                )
            read_manifest(folder)
        elif folder.exists() and set(folder.iterdir()) - {folder / _LOCK, *_saves(folder)}:
            raise other_files_error(folder)
    return folder


def other_files_error(folder: Path) -> Error:
    return Error(f"{folder} holds files that dsv2 did not save in this format, so it is left alone. Choose another.")


def write_save(
    destination: Location,
    manifest: Mapping[str, Any],
    files: Mapping[str, str],
    write_weights: Callable[[Path], None],
    *,
    overwrite: bool,
) -> None:
    """Every process calls this, and `write_weights` runs on all of them. The first does the rest."""
    folder = local_folder(destination)

    def begin() -> int:
        check_destination(destination, overwrite).mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(filelock.FileLock(folder / _LOCK, blocking=False))
        except filelock.Timeout:
            raise Error(f"Another process is saving to {folder}.") from None
        check_destination(destination, overwrite)  # Again, now that no other save can finish in between.
        current = _current_save(folder)
        _keep_only(folder, current)
        _save_folder(folder, current + 1).mkdir()
        return current + 1

    def commit() -> int:
        new = _save_folder(folder, number)
        contents = {"format_version": FORMAT_VERSION, "save": number, **manifest, "weight_files": _sizes(new / WEIGHTS)}
        for name, text in {**files, MANIFEST: json.dumps(contents, indent=2) + "\n"}.items():
            with (new / name).open("wb") as file:
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
        os.replace(new / MANIFEST, folder / MANIFEST)
        _keep_only(folder, number)
        return number

    with ExitStack() as held:
        number = on_first_process(begin, folder)
        try:
            with writing_to(folder):
                write_weights(_save_folder(folder, number) / WEIGHTS)
            on_first_process(commit, folder)
        except Error:
            if jax.process_index() == 0 and _current_save(folder) != number:  # It may be what has filled the disk.
                shutil.rmtree(_save_folder(folder, number), ignore_errors=True)
            raise


def _current_save(folder: Path) -> int:
    return read_manifest(folder)[0].integer("save") if (folder / MANIFEST).exists() else 0


def on_first_process(action: Callable[[], int | None], folder: Path) -> int:
    """Gives every process the first one's positive result, if any, or its failure, so that none is left waiting."""
    result = 0
    try:
        if jax.process_index() == 0:
            with writing_to(folder):
                result = action() or 1
    finally:
        if jax.process_count() > 1:
            result = int(multihost_utils.broadcast_one_to_all(np.int32(result)))
    if not result:
        raise Error(f"Process 0 could not save to {folder}; its message says why.")
    return result


def _save_folder(folder: Path, number: int) -> Path:
    return folder / f"dsv2-save-{number}"


def _sizes(folder: Path) -> dict[str, int]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def _saves(folder: Path) -> list[Path]:
    return [path for path in folder.glob("dsv2-save-*") if _SAVE.fullmatch(path.name)]


def _keep_only(folder: Path, number: int) -> None:
    for path in set(_saves(folder)) - {_save_folder(folder, number)}:
        shutil.rmtree(path)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        code = re.search(r"\[os_error_code='(\d+)'\]", str(error))
        raise Error(f"Cannot save to {folder}: {os.strerror(int(code[1])) if code else first_line(error)}") from error


def first_line(error: BaseException) -> str:
    """Without the pages of detail that TensorStore appends."""
    return re.split(r"\n| \[source locations| See full TensorStore", str(error))[0][:400]

"""Writing a folder that other tools read, so that it never holds a model that is part old and part new.

    config.json, model.safetensors, ...   the export
    .dsv2-export/files.json               its format and its files, which are all that a later export may replace
    .dsv2-export/new/                     the next export, while it is being written

Other tools fix the files' names, so no single rename can swap two exports. The file that a reader opens first is
removed before the others move, and comes back last.
"""

import json
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import filelock
import jax
import numpy as np
import safetensors.numpy
from jax.experimental import multihost_utils

from dsv2.checkpoint.folder import local_folder, on_first_process, other_files_error, writing_to
from dsv2.checkpoint.shards import INDEX_FILE, SINGLE_FILE
from dsv2.checkpoint.sources import ADAPTER_CONFIG
from dsv2.errors import Error
from dsv2.files import Location, read_json

type Tensors = dict[str, np.ndarray]

_OURS = ".dsv2-export"
_OPENED_FIRST = {"safetensors": "config.json", "peft": ADAPTER_CONFIG}


def to_host(array: jax.Array | np.ndarray) -> np.ndarray:
    """The whole array. Where it is split among processes, all of them must ask for it."""
    if isinstance(array, np.ndarray) or array.is_fully_addressable:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)


def check_export_destination(destination: Location, format: str, overwrite: bool) -> set[str]:
    """Refuses a place where exporting would destroy something. Gives the files of the earlier export there."""
    folder = local_folder(destination)
    with writing_to(folder):
        present = {path.name for path in folder.iterdir()} - {_OURS} if folder.exists() else set()
        record = read_json(path) if (path := folder / _OURS / "files.json").exists() else {}
    if present and not (record.get("format") == format and isinstance(record.get("files"), list)):
        raise other_files_error(folder)
    if present and not overwrite:
        raise Error(f"{folder} already holds an export. To replace it, use --overwrite (overwrite=True in Python).")
    return {name for name in present if name in record["files"]}


def write_export(
    destination: Location,
    format: str,
    shards: Mapping[str, Callable[[], Tensors]],
    texts: Mapping[str, str],
    *,
    overwrite: bool,
) -> None:
    """Every process calls this and makes each shard's tensors in turn. The first writes them."""
    folder, names = local_folder(destination), {*shards, *texts}
    new, opened_first = folder / _OURS / "new", _OPENED_FIRST[format]

    def begin() -> None:
        check_export_destination(folder, format, overwrite)
        new.parent.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(filelock.FileLock(new.with_name("lock"), blocking=False))
        except filelock.Timeout:
            raise Error(f"Another process is saving to {folder}.") from None
        earlier = check_export_destination(folder, format, overwrite)  # Again, now that no other export can finish.
        claimed = names | {SINGLE_FILE} if INDEX_FILE in names else names  # Readers prefer one file to an index.
        if theirs := sorted(name for name in claimed - earlier if os.path.lexists(folder / name)):
            raise Error(f"{folder / theirs[0]} is not from the earlier export, so it is left alone. Move it away.")
        shutil.rmtree(new, ignore_errors=True)
        new.mkdir()
        held.callback(shutil.rmtree, new, ignore_errors=True)

    def record(files: set[str]) -> None:
        (new / "files.json").write_text(json.dumps({"format": format, "files": sorted(files)}, indent=2) + "\n")
        os.replace(new / "files.json", new.with_name("files.json"))

    def commit() -> None:
        for name, text in texts.items():
            (new / name).write_bytes(text.encode())
        for name in names:
            shutil.copymode(new / opened_first, new / name)  # safetensors lets only the owner read its files.
            with (new / name).open("rb") as file:
                os.fsync(file.fileno())
        earlier = check_export_destination(folder, format, overwrite)
        record(earlier | names)
        for name in [opened_first, *earlier]:
            (folder / name).unlink(missing_ok=True)
        for name in [*(names - {opened_first}), opened_first]:
            os.replace(new / name, folder / name)
        record(names)

    with ExitStack() as held:
        on_first_process(begin, folder)
        for name, make in shards.items():
            on_first_process(partial(_write_tensors, make(), new / name), folder)
        on_first_process(commit, folder)


def _write_tensors(tensors: Tensors, path: Path) -> None:
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    try:
        safetensors.numpy.save_file(contiguous, path, {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(error) from None

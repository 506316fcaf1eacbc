"""Where a checkpoint's files come from: a folder, or a repository on the Hugging Face hub."""

import os
import re
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants

from dsv2.errors import Error
from dsv2.files import Location

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?", re.ASCII)
_CONCURRENT_REQUESTS = 8
ADAPTER_CONFIG = "adapter_config.json"
NO_GGUF = " GGUF is not read."


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def name(self) -> str:
        return str(self.path)

    def find(self, file: str) -> Path | None:
        return self.path / file if self.has(file) else None

    def has(self, file: str) -> bool:
        # A dangling link counts, so that reading it fails by name where skipping it would pass unseen.
        return os.path.lexists(self.path / file)

    def fetch(self, files: Collection[str]) -> dict[str, Path]:
        _require_all(self.name, {file: (self.path / file).is_file() for file in files})
        return {file: self.path / file for file in files}


@dataclass(frozen=True)
class Repository:
    """Pinned to one commit, so that all files belong together and those in the cache need no request."""

    name: str
    snapshot: Path

    @classmethod
    def open(cls, name: str, revision: str | None, first_file: str) -> "Repository":
        with _explained(name, first_file):
            config = hub.hf_hub_download(name, first_file, revision=revision)
        return cls(name, Path(config).parent)

    @property
    def commit(self) -> str:
        return self.snapshot.name

    def find(self, file: str) -> Path | None:
        if (cached := self._cached(file)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        # Weights are downloaded last, so once they are here a file that is not cached was not there to be had. A hub
        # that is unreachable, overloaded or refusing must then not stand in the way, nor be retried.
        downloaded = any(self.snapshot.glob("*.safetensors"))
        try:
            return None if downloaded and not self.has(file) else self._download(file)
        except Error as error:
            if downloaded or _status(error) == 404:
                return None
            raise

    def has(self, file: str) -> bool:
        if (cached := self._cached(file)) is not None:
            return isinstance(cached, str)
        with _explained(self.name, file):
            return hub.file_exists(self.name, file, revision=self.commit)

    def fetch(self, files: Collection[str]) -> dict[str, Path]:
        pool = ThreadPoolExecutor(_CONCURRENT_REQUESTS)
        try:
            _require_all(self.name, dict(zip(files, pool.map(self.has, files), strict=True)))
        finally:
            pool.shutdown(cancel_futures=True)
        # One at a time and on this thread, where Ctrl-C stops it; the hub's client splits a large file itself.
        return {file: self._download(file) for file in files}

    def _download(self, file: str) -> Path:
        with _explained(self.name, file):
            return Path(hub.hf_hub_download(self.name, file, revision=self.commit))

    def _cached(self, file: str) -> object:
        """The file's path, a marker if it is known not to exist, or None if the hub has to be asked."""
        return hub.try_to_load_from_cache(self.name, file, revision=self.commit)


type Source = Folder | Repository


def open_source(source: Location, first_file: str = "config.json") -> Source:
    """A folder that exists wins over a hub id of the same spelling. A repository must have `first_file`."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise Error(f"A checkpoint is a hub id or a folder, not {source!r}.")
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        return Folder(path)
    if os.path.exists(path):
        raise Error(f"{path} is a file. Give the folder that holds {first_file} and the .safetensors files.{NO_GGUF}")
    if isinstance(source, str) and (match := _HUB_ID.fullmatch(source)):
        return Repository.open(match[1], match[2], first_file)
    raise Error(f"{source} is neither a folder nor a hub id such as deepseek-ai/DeepSeek-V2-Lite-Chat.")


def is_same(one: Source, other: Source) -> bool:
    return one.path.samefile(other.path) if isinstance(one, Folder) and isinstance(other, Folder) else one == other


def _require_all(name: str, present: dict[str, bool]) -> None:
    if missing := [file for file, there in present.items() if not there]:
        raise Error(f"{name} lacks {len(missing)} of its {len(present)} shards: {some_of(missing)}.")


def some_of(names: Collection[str], most: int = 3) -> str:
    shown = ", ".join(list(names)[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


@contextmanager
def _explained(name: str, file: str) -> Iterator[None]:
    """The hub's client reports some refusals as connection errors, with the real answer further down the chain."""
    try:
        yield
    except Exception as error:  # Which HTTP library's errors come through depends on the client's version.
        status = _status(error)
        answer = f"The hub answered {status} for {file} of {name}"
        if status == 401:
            message = f"{answer}: the name is misspelt, or the model is private and needs `hf auth login`."
        elif status == 403:
            message = f"{answer}: access is forbidden. If the model is gated, accept its terms and run `hf auth login`."
        elif status == 404:
            message = f"{answer}: not found. There is no such model, revision or file, and no folder of that name here."
            message += NO_GGUF if file == "config.json" else ""
        elif status is not None:
            message = f"{answer}. Try again later."
        elif constants.HF_HUB_OFFLINE:
            message = f"{file} of {name} is not in the hub's cache here, and HF_HUB_OFFLINE is set."
        else:
            message = f"Could not download {file} of {name}: {error.__cause__ or error}"
        raise Error(message) from error


def _status(error: BaseException | None) -> int | None:
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return response.status_code
        error = error.__cause__
    return None

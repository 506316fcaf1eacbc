"""Digests of source code, so that what is cached for a kernel goes stale when the kernel is edited."""

import functools
import hashlib
import inspect
import io
import marshal
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

_INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)
_IMPORT = re.compile(r"^\s*(?:from\s+([\w.]+)\s+import\s+(\([^)]*\)|.*)|import\s+([\w.]+))", re.MULTILINE)


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _digest_reachable(start: Path, neighbours: Callable[[Path, str], Iterable[Path]]) -> str:
    texts: dict[Path, str] = {}
    waiting = [start]
    while waiting:
        path = waiting.pop()
        if path not in texts and path.is_file():
            texts[path] = path.read_text(encoding="utf-8", errors="replace")
            waiting.extend(neighbours(path, texts[path]))
    return digest(*texts.values())


def of_native(source: Path) -> str:
    """Covers a C++ or CUDA file and every header that it reaches by a quoted #include."""
    return _digest_reachable(
        source.resolve(), lambda path, text: [(path.parent / name).resolve() for name in _INCLUDE.findall(text)]
    )


@functools.cache
def _of_module(file: Path, name: str) -> str:
    package = name.partition(".")[0]
    root = file.parents[name.count(".") + (file.stem == "__init__")]

    def imported(path: Path, text: str) -> Iterator[Path]:
        for origin, members, whole in _IMPORT.findall(text):
            dotted = origin or whole
            parts = dotted.lstrip(".").split(".")
            if dots := len(dotted) - len(dotted.lstrip(".")):
                module = path.parents[dots - 1].joinpath(*parts)
            elif parts[0] == package or root == file.parent:  # A script's own helpers lie beside it.
                module = root.joinpath(*parts)
            else:
                continue
            for stem in (module, *(module / member for member in re.findall(r"\w+", members))):
                yield stem.with_suffix(".py")
            if not members or not all((module / f"{member}.py").is_file() for member in re.findall(r"\w+", members)):
                yield module / "__init__.py"

    return _digest_reachable(file, imported)


class _StatePickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, set | frozenset):  # Their order changes from process to process.
            return sorted(map(_of_state, value))
        return of_function(value) if inspect.isfunction(value) else None


def _of_state(value: Any) -> str:
    """By pickle, because a repr may hold an address, or leave out fields and the middle of an array."""
    pickled = io.BytesIO()
    try:
        _StatePickler(pickled).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return type(value).__qualname__  # The gate remembers no verdict for what does not pickle.
    return hashlib.sha256(pickled.getbuffer()).hexdigest()


def of_function(function: Any) -> str:
    """Covers a function's file and what that imports from its own package, or its code if it has no file.

    It also covers what is bound: a partial's arguments, a method's instance and a callable instance's state.
    """
    if isinstance(function, functools.partial):
        bound = (*function.args, *function.keywords.values())
        digests = [of_function(each) if callable(each) else _of_state(each) for each in bound]
        return digest(of_function(function.func), *function.keywords, *digests)
    if inspect.ismethod(function):
        return digest(of_function(function.__func__), _of_instance(function.__self__))
    if hasattr(function, "__wrapped__"):
        return of_function(function.__wrapped__)
    if not hasattr(function, "__qualname__"):
        return _of_instance(function)
    name = function.__qualname__
    if file := getattr(sys.modules.get(function.__module__), "__file__", None):
        return digest(name, _of_module(Path(file).absolute(), function.__module__))
    try:
        return digest(name, inspect.getsource(function))
    except (OSError, TypeError):
        return digest(name, marshal.dumps(getattr(function, "__code__", None)))


def _of_instance(instance: Any) -> str:
    return digest(of_function(type(instance)), _of_state(instance))

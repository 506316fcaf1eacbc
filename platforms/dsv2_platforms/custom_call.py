"""Builds XLA custom calls from the sources that ship in a package."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import jax

from dsv2_platforms.devices import Device
from dsv2_platforms.errors import BuildFailed


@dataclass(frozen=True)
class CustomCall:
    source: Path
    symbols: tuple[str, ...]
    flags: tuple[str, ...] = ()


def _text(path: Path, seen: set[Path]) -> str:
    if path in seen or not path.is_file():
        return ""
    seen.add(path)
    text = path.read_text()
    return text + "".join(_text((path.parent / n).resolve(), seen) for n in re.findall(r'#include "(.+?)"', text))


def build(call: CustomCall, device: Device) -> Path:
    sm = device.sm
    arch = f"{sm.major}{sm.minor}" + ("a" if sm.major == 9 else "") if sm else ""
    key = hashlib.sha256((_text(call.source, set()) + arch + repr(call.flags)).encode()).hexdigest()[:16]
    out = Path.home() / ".cache/dsv2/build" / f"{call.source.stem}-{key}.so"
    if not out.exists():
        out.parent.mkdir(parents=True, exist_ok=True)
        tmp = f"{out}.{os.getpid()}"
        done = subprocess.run(
            [
                "nvcc",
                "-std=c++17",
                "-O3",
                "-shared",
                "-Xcompiler",
                "-fPIC",
                f"-gencode=arch=compute_{arch},code=sm_{arch}",
                "-isystem",
                jax.ffi.include_dir(),
                *call.flags,
                str(call.source),
                "-o",
                tmp,
            ],
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise BuildFailed(done.stdout + done.stderr)
        os.replace(tmp, out)
    return out


@functools.cache
def load(call: CustomCall, device: Device) -> str:
    path = build(call, device)
    library = ctypes.CDLL(str(path))
    for symbol in call.symbols:
        jax.ffi.register_ffi_target(
            f"{path.stem}.{symbol}", jax.ffi.pycapsule(getattr(library, symbol)), platform="CUDA"
        )
    return path.stem

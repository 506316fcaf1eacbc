"""Builds an XLA custom call from the source that ships in a package, once for each architecture and compiler."""

import hashlib
import os
import re
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

import jax
import jaxlib
from filelock import FileLock

from dsv2_platforms import fingerprint, store, toolchain
from dsv2_platforms.devices import Device, Sm, host_cores
from dsv2_platforms.errors import BuildFailed, NotBuilt
from dsv2_platforms.verdict import abridge

_MISSING = re.compile(
    r"fatal error: '?(?P<header>[^\s:']+)'?(?:: No such file| file not found)|cannot find (?P<library>-l[\w+-]+)"
)
_LEAST_SHARED_MEMORY = 48 << 10  # What a block has on every card.
_FLAGS = ("-std=c++17", "-shared")
_compilers = threading.Semaphore(host_cores())


@dataclass(frozen=True)
class CustomCall:
    """A .cu file for nvcc or a .cc file for the C++ compiler, and the FFI handlers that it exports."""

    source: Path
    symbols: tuple[str, ...]
    flags: tuple[str, ...] = ()


def _architecture_flags(sm: Sm, real: Sm | None, shared_memory: int | None) -> list[str]:
    """A card that acts as another gets its own machine code, made from no instruction that the other lacks."""
    instructions, machine = min(sm, real or sm), real or sm
    # Hopper's wgmma instructions exist only in the variant that later cards cannot run.
    variant = "a" if sm == Sm(9, 0) else ""
    version = f"{instructions.major}{instructions.minor}"
    return [
        # Machine code only, so that a driver older than the compiler never has to read its PTX.
        f"-gencode=arch=compute_{version}{variant},code=sm_{machine.major}{machine.minor}{variant}",
        f"-DDSV2_SM={version}",
        f"-DDSV2_SHARED_MEMORY={shared_memory or _LEAST_SHARED_MEMORY}",
    ]


def _nvcc_command(device: Device) -> tuple[list[str], tuple[str, ...]]:
    """The compiler with its flags, and the versions of the programs that it runs."""
    if device.sm is None:
        raise NotBuilt(f"CUDA sources are built for an SM version, and {device.name} reports none")
    machine = device.real_sm or device.sm
    nvcc, host = toolchain.nvcc((machine.major, machine.minor)), toolchain.cxx()
    if device.cuda_major is not None and nvcc.release[0] > device.cuda_major:
        raise NotBuilt(
            f"nvcc {nvcc.version} makes programs that this driver ({device.driver}) cannot run: "
            f"update the driver, or install a CUDA {device.cuda_major} toolkit and name its nvcc in DSV2_NVCC"
        )
    command = [
        # The level applies to the host's code, which only launches, and whose templates take most of the build.
        *(nvcc.path, "-ccbin", host.path, "-Xcompiler", "-fPIC", "-O1"),
        *_architecture_flags(device.sm, device.real_sm, device.shared_memory),
        # The wheels keep the runtime in lib/, where nvcc does not look.
        f"-L{Path(nvcc.path).parent.parent / 'lib'}",
    ]
    return command, (nvcc.version, host.version)


def _checksum(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).digest()


def _intact(library: Path) -> bool:
    try:
        return library.with_suffix(".sha256").read_bytes() == _checksum(library)
    except OSError:
        return False


def _compile(command: list[str], call: CustomCall, library: Path) -> None:
    with _compilers, tempfile.TemporaryDirectory(dir=library.parent) as folder:
        output = Path(folder, library.name)
        done = subprocess.run(
            [*command, str(call.source), *call.flags, "-o", str(output)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env={**os.environ, "LC_ALL": "C"},
        )
        if done.returncode and (missing := _MISSING.search(done.stdout)):
            cuda = " (CUDA's own come with pip install 'dsv2[cuda13]')" if call.source.suffix == ".cu" else ""
            raise NotBuilt(
                f"{call.source.name} needs {missing['header'] or missing['library']}, which was not found: "
                f"install the package that has it{cuda}"
            )
        if done.returncode:
            # Warnings about XLA's own headers can run to pages before the first error.
            first_error = re.search(r"^.*\b(?:error|fatal)\b *:", done.stdout, re.MULTILINE)
            said = done.stdout[first_error.start() if first_error else 0 :]
            raise BuildFailed(f"{Path(command[0]).name} refused {call.source.name}: {abridge(said)}")
        library.with_suffix(".sha256").write_bytes(_checksum(output))
        output.replace(library)


def build(call: CustomCall, device: Device) -> Path:
    """The shared library for this device. Its name covers all that went into it. Raises NotBuilt or BuildFailed."""
    if not call.source.is_file():
        raise NotBuilt(f"{call.source} is missing: reinstall the package that ships it")
    if call.source.suffix == ".cu":
        command, compiler = _nvcc_command(device)
    else:
        cxx = toolchain.cxx()
        command, compiler = [cxx.path, "-fPIC", "-O2"], (cxx.version,)
    command += [*_FLAGS, "-isystem", jax.ffi.include_dir()]
    flags = [word for word in command if os.sep not in word]  # Where a tool lies does not change what it builds.
    source = fingerprint.of_native(call.source)
    inputs = (source, flags, call.flags, compiler, jaxlib.__version__, os.uname().machine)
    name = f"{call.source.stem}-{fingerprint.digest(*inputs)}.so"
    if _intact(library := store.cache_folder() / "libraries" / name):
        return library
    library = store.writable_folder("libraries") / name
    try:
        with FileLock(library.with_suffix(".lock")):
            if not _intact(library):  # Another process may have built it while we waited.
                _compile(command, call, library)
    except OSError as error:
        raise NotBuilt(f"{call.source.name} could not be built in {library.parent}: {error}") from error
    return library

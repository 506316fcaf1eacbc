"""An operation that doubles a vector, with a real CPU custom call whose signature says how it is to go wrong."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np

from dsv2_platforms import Candidate, CustomCall, Operation, Requires

X = np.arange(1, 8, dtype=np.float32)


@dataclass(frozen=True)
class Signature:
    folder: str  # Makes each test's signature new to the gate, and holds its log of probes.
    fault: str = ""
    only_while: str = ""  # If given, the fault lasts as long as this file exists.

    def probes(self):
        """The id of the process in which each probe ran."""
        log = Path(self.folder, "probes")
        return [int(line) for line in log.read_text().split()] if log.exists() else []


def reference(signature, x):
    return x + x


def examples(signature):
    with Path(signature.folder, "probes").open("a") as log:
        print(os.getpid(), file=log)
    return [(np.linspace(-1, 1, 33, dtype=np.float32),)]


def portable(target, signature, x):
    return 2 * x


def native(target, signature, x):
    call = jax.ffi.ffi_call(target.ffi("Twice"), jax.ShapeDtypeStruct(x.shape, x.dtype))
    return call(x, fault=signature.fault, only_while=signature.only_while)


SOURCE = CustomCall(Path(__file__).with_suffix(".cc"), ("Twice",), flags=("-O0",))
NATIVE = Candidate("native", native, Requires(platforms=("cpu",)), custom_call=SOURCE)


def declare(*candidates, name="twice"):
    return Operation(name, reference, examples, (), (*candidates, Candidate("xla", portable)))


def with_source(path, text):
    path.write_text(text)
    return replace(NATIVE, custom_call=replace(SOURCE, source=path))


@dataclass(eq=False, repr=False)
class Scaled:
    """A kernel with state, which a child can import. It is right when the factors' product is 2."""

    factors: object

    def run(self, target, signature, x):
        return float(np.prod(self.factors)) * x

    __call__ = run

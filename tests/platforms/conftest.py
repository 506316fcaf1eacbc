import os
import subprocess
import sys
import textwrap

import pytest

from dsv2_platforms import gate, selection
from tests.platforms import toy


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def cache(shared_cache, monkeypatch):
    """No verdict and no warning given yet. The toy's library is built once for all the tests."""
    monkeypatch.setenv("DSV2_CACHE_DIR", str(shared_cache))
    monkeypatch.delenv("DSV2_KERNELS", raising=False)
    monkeypatch.setattr(selection, "_warned", set())
    gate.forget_verdicts()
    return shared_cache


@pytest.fixture
def signature(tmp_path):
    return toy.Signature(str(tmp_path))


@pytest.fixture
def twice():
    return toy.declare(toy.NATIVE)


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Makes the command that runs some lines as a program of their own, with the toy at hand."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))

    def command(text):
        path = tmp_path / "program.py"
        start = f"from tests.platforms import toy\nsignature = toy.Signature({str(tmp_path)!r})\n"
        path.write_text(start + textwrap.dedent(text))
        return [sys.executable, str(path)]

    return command


@pytest.fixture
def together():
    """Runs commands at the same time, and gives what each printed."""

    def run(*commands):
        processes = [subprocess.Popen(each, stdout=subprocess.PIPE, text=True) for each in commands]
        try:
            outputs = [process.communicate(timeout=300)[0] for process in processes]
        finally:
            for process in processes:
                process.kill()
        assert [process.returncode for process in processes] == [0] * len(commands)
        return outputs

    return run

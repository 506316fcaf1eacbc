import os
from dataclasses import dataclass

import pytest

from dsv2.cli import main
from dsv2.cli.session import Session
from dsv2.engine.engine import Engine
from tests.checkpoints import WITH_TOKENIZER
from tests.models import load


@dataclass
class Run:
    status: int
    out: str
    err: str


@pytest.fixture(scope="session")
def shared_engine():
    return Engine(load("v2-lite"), 1024, max_batch=4, step_tokens=48, cache_tokens=512)


@pytest.fixture
def command(capsys, monkeypatch, shared_engine):
    """Runs `dsv2 ...` in this process on the tiny checkpoint. All runs share one engine, so it compiles once."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(Session, "engine", lambda *_: shared_engine)

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main([*map(str, arguments), "--model", str(WITH_TOKENIZER), "--dtype", "float32"])
        return Run(exit.value.code, *capsys.readouterr())

    return run

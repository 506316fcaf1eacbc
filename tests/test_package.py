"""The distribution as a user installs it, away from this checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import dsv2

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_public_surface():
    public = [
        "Cache",
        "Completion",
        "Config",
        "Edit",
        "Error",
        "LLM",
        "Model",
        "Score",
        "add_lora",
        "kernel_report",
        "load",
        "save",
        "set_kernels",
        "use_kernels",
    ]
    assert sorted(dsv2.__all__) == public
    assert all(getattr(dsv2, name).__doc__ for name in public)


@pytest.mark.hub
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_works(source, tmp_path):
    uv, python = (sys.executable, "-m", "uv"), tmp_path / "env" / "bin" / "python"
    if source == "wheel":
        run(*uv, "build", "--out-dir", tmp_path, ROOT, cwd=tmp_path)  # The wheel is made from the sdist.
        [requirement] = tmp_path.glob("*.whl")
    else:
        requirement = f"git+{ROOT.as_uri()}"
    run(*uv, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    run(*uv, "pip", "install", "--python", python, requirement, cwd=tmp_path)

    [site] = tmp_path.glob("env/lib/python*/site-packages")
    for package in (ROOT / "dsv2", ROOT / "kernels" / "dsv2_kernels", ROOT / "platforms" / "dsv2_platforms"):
        assert (site / package.name / "py.typed").exists()
        for data in (path for suffix in ("cu", "cuh", "jinja", "json") for path in package.rglob(f"*.{suffix}")):
            assert (site / data.relative_to(package.parent)).exists()
    assert list(site.glob("dsv2_kernels/*/*.cu"))

    command = python.with_name("dsv2")
    assert "Paris" in run(command, "generate", "--chat", "What is the capital of France?", "-t", "0", cwd=tmp_path)
    assert json.loads(run(command, "doctor", "--json", cwd=tmp_path))["operations"]["mla_prefill"]["selected"]

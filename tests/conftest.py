"""Which tests run, and on what. A marked test is deselected unless it is asked for; see tests/lanes.py for lanes."""

import os
from pathlib import Path

os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # Off a TPU, libtpu would look for a cloud metadata server.
if os.environ.get("JAX_PLATFORMS") == "cpu":  # All that libtpu needs to compile for a TPU, in each worker at once.
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Tests start other processes on the same card.

import jax
import pytest
from hypothesis import settings

from tests.lanes import Lane

jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

FLAGS = ("slow", "interpret", "compile", "hub", "published")


def pytest_addoption(parser):
    parser.addoption("--lane", choices=["cpu", "gpu", "tpu"], help="fail unless every kernel made for this device ran")
    parser.addoption("--without-libtpu", action="store_true", help="leave out the tests that compile for a TPU")
    for flag in FLAGS:
        parser.addoption(f"--{flag}", action="store_true", help=f"also run the tests marked {flag}")


def _on_accelerator(config):
    return bool({config.getoption("--lane"), config.getoption("-m")} & {"gpu", "tpu"})


def pytest_configure(config):
    if not config.getoption("--hub") and "hub" not in config.getoption("-m") and not _on_accelerator(config):
        # Tiny models spend their time being compiled, and this halves it. A real model would crawl.
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    if _on_accelerator(config):  # Nothing here is timed, and tuning XLA's own products would take most of the lane.
        os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")
    if jax.config.jax_compilation_cache_dir is None and hasattr(config, "cache") and not _on_accelerator(config):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(config.cache.mkdir("jax"))
        jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"  # Most programs here take under a second.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    if (lane := config.getoption("--lane")) and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Lane(lane))


def pytest_collection_modifyitems(config, items):
    if config.getoption("--without-libtpu"):
        _keep(config, items, lambda item: not item.get_closest_marker("libtpu"))
    if config.getoption("-m"):
        return
    lane = config.getoption("--lane")
    unwanted = {flag for flag in FLAGS if not config.getoption(f"--{flag}")} | {"gpu", "tpu"} - {lane}

    def wanted(item):
        markers = {marker.name for marker in item.iter_markers()}
        if "exclusive" in markers and hasattr(config, "workerinput"):  # scripts/test runs these afterwards.
            return False
        return not markers & unwanted and (lane in (None, "cpu") or lane in markers)

    _keep(config, items, wanted)
    if lane == "gpu" and hasattr(config, "workerinput"):
        # xdist gives each worker a run of neighbours. Dealt out in turn, the long tests of models all start early.
        workers = config.workerinput["workercount"]
        items[:] = [item for first in reversed(range(workers)) for item in items[first::workers]]


def _keep(config, items, wanted):
    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def pytest_runtest_setup(item):
    needed = {marker.name for marker in item.iter_markers()} & {"gpu", "tpu"}
    if needed and jax.default_backend() not in needed:
        pytest.fail(f"needs a {' or '.join(needed)}, and JAX found only a {jax.default_backend()}", pytrace=False)


@pytest.fixture(scope="session")
def published():
    """The folder of files that the models' publishers wrote, which this repository does not carry."""
    folder = os.environ.get("DSV2_PUBLISHED_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.fail(f"DSV2_PUBLISHED_DATA must name the folder of published files, but is {folder!r}", pytrace=False)
    return Path(folder)

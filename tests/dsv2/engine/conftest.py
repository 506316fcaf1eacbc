from dataclasses import replace

import jax
import pytest

import dsv2
from dsv2.engine.shapes import BURST
from tests.models import load


@pytest.fixture(scope="session")
def llm():
    """Small steps and a small cache, so that short prompts meet chunking and pre-emption. Otherwise as on a GPU."""
    llm = dsv2.LLM(load("v2-lite"), max_batch=4, step_tokens=48, cache_tokens=512)
    llm._engine._buckets = replace(llm._engine._buckets, burst=BURST, short_tail=4)
    llm.warm_up()
    return llm


@pytest.fixture
def compilations():
    """The programs that JAX lowers while the test runs, even those that it then finds on disk."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)

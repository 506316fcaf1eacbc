from dataclasses import replace

import jax
import pytest

import dsv2
from dsv2.engine import sizing
from dsv2.engine.request import Request
from dsv2.engine.sizing import CachePlan, working_set
from dsv2.model import page_bytes
from dsv2.model.layers import Linear
from dsv2.model.module import modules
from dsv2.presets import PRESETS
from tests.checkpoints import CHECKPOINTS
from tests.engines import engine_of

PAGE = page_bytes(PRESETS["v2-lite"], "bfloat16")
PLAN = CachePlan(PAGE, step_tokens=1, token_bytes=2 << 30, most=256 * 2560, fixed=None)


def size(monkeypatch, free, wanted, prompt=10, current=0, plan=PLAN):
    monkeypatch.setattr(sizing, "free_bytes", lambda devices: free)
    return plan.size(current, wanted, prompt, jax.devices()[:1])


def test_a_short_prompt_gets_a_small_cache_whatever_the_context_and_the_memory(monkeypatch):
    assert size(monkeypatch, 10**11, wanted=2) * PAGE < 300e6


@pytest.mark.parametrize("free", [3 << 30, 5 << 30, 44_444_444_444])
def test_a_cache_takes_most_of_what_is_free_and_leaves_the_workspace(monkeypatch, free):
    room = free - PLAN.workspace - sizing.SPARE_BYTES
    assert 0.85 * room < size(monkeypatch, free, wanted=10**6) * PAGE <= room


def test_a_cache_that_cannot_grow_stays_as_it_is(monkeypatch):
    assert size(monkeypatch, 0, wanted=10**6, current=300) == 300


def test_a_prompt_that_cannot_fit_is_refused_with_the_bytes_needed_and_the_bytes_there(monkeypatch):
    needed = 2048 * PAGE + PLAN.workspace + sizing.SPARE_BYTES
    with pytest.raises(dsv2.Error, match=f"131,072 tokens.*{needed:,} bytes.*4,000,000,000 bytes"):
        size(monkeypatch, 4 * 10**9, wanted=2050, prompt=131072)


def test_a_fixed_size_is_kept_or_refused(monkeypatch):
    assert size(monkeypatch, 10**10, wanted=10**6, plan=PLAN.fixed_at(77)) == 77
    with pytest.raises(dsv2.Error, match="are free"):
        size(monkeypatch, 10**10, wanted=1, plan=PLAN.fixed_at(10**5))


def test_a_refusal_names_settings_that_do_fit(monkeypatch):
    small = page_bytes(PRESETS["v2-lite"], "bfloat16", cache_dtype="fp8")
    plan, free = replace(PLAN, fp8_page_bytes=small), PLAN.workspace + sizing.SPARE_BYTES + 1000 * small
    with pytest.raises(
        dsv2.Error, match=r"would fit with --cache-dtype fp8.* 36,416 tokens is the most for --cache-tok"
    ):
        size(monkeypatch, free, wanted=1, plan=plan.fixed_at(1000))
    assert size(monkeypatch, free, wanted=1, plan=replace(plan, page_bytes=small).fixed_at(1000)) == 1000
    assert size(monkeypatch, free, wanted=1, plan=plan.fixed_at(36_416 // 64)) == 569
    with pytest.raises(dsv2.Error, match=r"weights\. As it is, 36,416 tokens is the most\."):
        size(monkeypatch, free, wanted=1001, prompt=64_001, plan=plan)


def test_a_refusal_names_the_largest_step_that_fits(monkeypatch):
    plan, free = replace(PLAN, step_tokens=16384, token_bytes=10**5), sizing.SPARE_BYTES + 10 * PAGE + 10**8
    with pytest.raises(dsv2.Error, match="would fit with step_tokens=1000 "):
        size(monkeypatch, free, wanted=10, prompt=640, plan=plan)
    assert size(monkeypatch, free, wanted=10, prompt=640, plan=replace(plan, step_tokens=1000)) == 10
    with pytest.raises(dsv2.Error, match=r"weights\. Choose"):
        size(monkeypatch, free, wanted=100, prompt=6400, plan=plan)


def test_the_plan_leaves_room_to_unpack_the_largest_quantised_projection():
    plain, rounded = (dsv2.load(CHECKPOINTS / "v2-lite", quantize=codes) for codes in (None, "int8"))
    more = engine_of(dsv2.LLM(rounded)).plan.reserved - engine_of(dsv2.LLM(plain)).plan.reserved
    assert more == max(module.weight[...].nbytes for module in modules(plain).values() if isinstance(module, Linear))


def test_the_need_is_that_of_one_batch_and_not_of_all_the_requests():
    few, many = ([Request([1] * 100, 641)] * n for n in (1000, 10_000))
    assert working_set(few, 16) == working_set(many, 16) == 160

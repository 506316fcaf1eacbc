from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv2_kernels import RouterRule, choose_experts
from dsv2_platforms import Error, Sm, describe
from tests.kernels.float64 import assert_close, drawing, rms_norm, serve_with_cuda, wide

# The experts and the rule of each published kind of router.
ROUTERS = {
    "v2-lite": (64, RouterRule(6)),
    "v2": (160, RouterRule(6, "softmax", 8, 3, scale=16.0)),
    "v3": (256, RouterRule(8, "sigmoid", 8, 4, True, 2.5)),
    "kimi-k2": (384, RouterRule(8, "sigmoid", 1, 1, True, 2.827)),
    "glm-4.7-flash": (64, RouterRule(4, "sigmoid", 1, 1, True, 1.8)),
    "awkward": (21, RouterRule(5, "softmax", 7, 2, True)),
    "awkward, in one group": (37, RouterRule(9, renormalise=True, scale=0.7)),
}


def choice(logits, bias, rule):
    """One token's experts and weights."""
    scores = np.exp(logits) / np.exp(logits).sum() if rule.scoring == "softmax" else 1 / (1 + np.exp(-logits))
    merit = scores + (0 if bias is None else bias)
    counted = 1 if rule.scoring == "softmax" else 2
    groups = sorted(np.split(np.arange(len(merit)), rule.groups), key=lambda ids: -np.sort(merit[ids])[-counted:].sum())
    ids = sorted(np.concatenate(groups[: rule.top_groups]), key=lambda id: (-merit[id], id))[: rule.top_k]
    return ids, scores[ids] / (scores[ids].sum() if rule.renormalise else 1) * rule.scale


def check(router, dtype, tokens, width, *, extras=True, spread=1.0):
    (experts, rule), draw = ROUTERS[router], drawing(dtype)
    x, weight = draw(tokens, width), draw(experts, width, scale=spread * width**-0.5)
    # Merits below zero: an excluded expert must lose to these too.
    bias = drawing("float32")(experts, mean=-1, scale=0.2) if rule.scoring == "sigmoid" else None
    norm, live = (draw(width, mean=1, scale=0.3), np.arange(tokens) != 1) if extras else (None, None)
    normed, ids, weights = jax.jit(partial(choose_experts, rule=rule, eps=0.1))(x, weight, bias, norm=norm, live=live)

    assert_close(normed, rms_norm(x, norm, 0.1) if extras else wide(x), dtype)
    want_ids, want = map(
        np.array, zip(*(choice(row, bias, rule) for row in wide(normed) @ wide(weight).T), strict=True)
    )
    np.testing.assert_array_equal(ids, np.where(live[:, None], want_ids, -1) if extras else want_ids)
    assert_close(weights, want, "float32")


@pytest.mark.parametrize("router", ROUTERS)
def test_every_rule(router):
    check(router, "float32", 40, 24)


def test_ties_go_to_the_first_experts():
    check("awkward", "float32", 40, 24, spread=0)


def test_bfloat16_routes_the_tokens_that_it_returns():
    check("v2-lite", "bfloat16", 200, 24)


def check_nan(dtype, router="v3", tokens=3):
    draw, (experts, rule) = drawing(dtype), ROUTERS[router]
    x, weight = draw(tokens, 128), draw(experts, 128, scale=0.1)
    route = jax.jit(partial(choose_experts, bias=None, rule=rule))
    spoilt = np.asarray(route(np.where(np.arange(tokens)[:, None] % 2, np.nan, x).astype(x.dtype), weight)[1])
    np.testing.assert_array_equal(spoilt[::2], route(x, weight)[1][::2])
    assert ((spoilt >= 0) & (spoilt < experts)).all()


def test_a_nan_token_names_real_experts_and_harms_no_other():
    check_nan("float32")


@pytest.mark.parametrize(
    ("rule", "bias", "message"),
    [
        (RouterRule(7), None, "7 of 6"),
        (RouterRule(3, groups=3), None, "3 of 2"),
        (RouterRule(1, groups=4), None, "4 groups"),
        (RouterRule(1), np.ones(5), "bias has shape"),
    ],
)
def test_refusals(rule, bias, message):
    with pytest.raises(Error, match=message):
        choose_experts(jnp.ones((2, 4)), jnp.ones((6, 4)), bias, rule)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("router", "tokens", "width", "options"),
    [
        ("v2-lite", 1, 2048, {}),
        ("v2-lite", 66, 2048, {"extras": False}),
        ("v2", 3, 5120, {}),
        ("v3", 20, 7168, {}),
        ("kimi-k2", 2, 160, {}),
        ("glm-4.7-flash", 7, 2048, {}),
        ("awkward", 256, 576, {}),
        ("awkward", 4, 32, {"spread": 0}),
        ("v3", 300, 160, {}),
        ("v2-lite", 259, 2048, {}),
        ("glm-4.7-flash", 272, 2016, {"extras": False}),
        ("awkward, in one group", 300, 288, {}),
        ("awkward, in one group", 257, 32, {"spread": 0}),
    ],
)
def test_cuda(monkeypatch, router, tokens, width, options):
    serve_with_cuda(monkeypatch, "choose_experts")
    check(router, "bfloat16", tokens, width, **options)


@pytest.mark.gpu
def test_cuda_with_a_nan_token(monkeypatch):
    serve_with_cuda(monkeypatch, "choose_experts")
    check_nan("bfloat16")
    check_nan("bfloat16", "v2-lite", 300)


@pytest.fixture
def resident(monkeypatch):
    if describe().sm < Sm(9, 0):
        pytest.skip("needs SM 9.0")
    serve_with_cuda(monkeypatch, "choose_experts", "resident")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("router", "tokens", "width", "options"),
    [
        ("v2-lite", 1, 2048, {}),
        ("v2-lite", 17, 2016, {"extras": False}),
        ("glm-4.7-flash", 131, 2048, {}),
        ("awkward, in one group", 23, 288, {}),
        ("awkward, in one group", 4, 32, {"spread": 0}),
    ],
)
def test_resident(resident, router, tokens, width, options):
    check(router, "bfloat16", tokens, width, **options)


@pytest.mark.gpu
def test_resident_with_a_nan_token(resident):
    check_nan("bfloat16", "glm-4.7-flash")

"""The model flattens quickly, and to what Flax would give, whatever has been done to it."""

import copy
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from dsv2.model import module
from dsv2.model.module import Module
from tests.models import load


class Ours(Module):
    pass


class Flaxs(nnx.Module):
    pass


CHANGES = {
    "variable": lambda node, name, value: setattr(node, name, nnx.data(nnx.Param(value))),
    "data": lambda node, name, value: setattr(node, name, nnx.data(value)),
    "static": lambda node, name, value: setattr(node, name, nnx.static(value)),
    "unannounced": lambda node, name, value: vars(node).update({name: value}),
    "deleted": lambda node, name, value: hasattr(node, name) and delattr(node, name),
    "dropped": lambda node, name, value: vars(node).pop(name, None),
}


@given(st.lists(st.tuples(st.sampled_from(list(CHANGES)), st.sampled_from("abc"), st.integers(0, 1)), max_size=12))
def test_after_any_changes_a_module_flattens_as_flaxs_does(changes):
    def own(node):
        return {name: jax.tree.leaves(value) for name, value in vars(node).items() if len(name) == 1}

    ours, flaxs, structures = Ours(), Flaxs(), []
    for change, name, value in changes:
        for node in (ours, flaxs):
            CHANGES[change](node, name, value)
        leaves, structure = jax.tree.flatten(ours)
        assert leaves == jax.tree.leaves(flaxs)
        assert jax.tree.flatten_with_path(ours) == (jax.tree.leaves_with_path(flaxs), structure)
        assert own(structure.unflatten(leaves)) == own(flaxs)
        structures.append((structure, jax.tree.structure(flaxs)))
        assert all((a == structure) == (b == structures[-1][1]) for a, b in structures)


@pytest.mark.parametrize("name", ["v2-lite", "glm-5.2"])
def test_flattening_again_sorts_nothing(name, monkeypatch):
    model = load(name)
    nodes = [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)]
    assert {type(node) for node in nodes if not isinstance(node, Module)} == {nnx.List}
    calls, reader = [], module._reader
    monkeypatch.setattr(module, "_reader", lambda *given: calls.append(given) or reader(*given))
    model.norm.extra = 1
    jax.tree.flatten(model)
    assert calls  # So Flax has registered our methods.
    calls.clear()
    jax.tree.flatten(model)
    assert not calls


@pytest.mark.parametrize(
    "duplicate",
    [
        nnx.clone,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: nnx.merge(*nnx.split(model), copy=True),
        lambda model: jax.tree.map(jnp.copy, model),
    ],
    ids=["clone", "deepcopy", "pickle", "split", "map"],
)
def test_a_copy_shares_compiled_programs_and_changes_by_itself(duplicate):
    traces = []
    total = jax.jit(lambda model: traces.append(1) or model.norm.weight[...].sum() * model.norm.eps)
    model = load("v2-lite")
    before, twin = total(model), duplicate(model)
    assert total(twin) == before and len(traces) == 1
    twin.norm.weight[...] *= 2
    assert total(twin) == 2 * before and len(traces) == 1
    twin.norm.eps *= 2
    assert (total(twin), total(model)) == (4 * before, before)


def test_a_replaced_module_is_freed():
    model, first = load("v2-lite"), jax.jit(lambda model: model.norm.weight[0])
    first(model)
    old = weakref.ref(model.lm_head.weight.get_raw_value())
    model.lm_head = None
    gc.collect()
    assert old() is None

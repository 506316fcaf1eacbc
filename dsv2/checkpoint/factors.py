"""Rearranges adapters' factors, on the host, between the ways in which a model's projections can be cut up."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from dsv2.checkpoint import llama
from dsv2.config import Config
from dsv2.model.lora import Update


def side_by_side(parts: Sequence[Update | None], outputs: int) -> Update:
    """One adapter for projections of one input whose `outputs` are concatenated.

    Their ranks add up, unless they have one first factor, as after `cut_outputs`.
    """
    present = {place: part for place, part in enumerate(parts) if part is not None}
    scale, firsts = _common_scale(list(present.values())), [part.a for part in present.values()]
    rows = [
        _padded(part.b * (part.scale / scale), place * outputs, (len(parts) - 1 - place) * outputs)
        for place, part in present.items()
    ]
    if all(np.array_equal(a, firsts[0]) for a in firsts):
        return Update(firsts[0], sum(rows), scale)
    return Update(np.concatenate(firsts, -1), np.concatenate(rows, -2), scale)


def halves(update: Update) -> list[Update | None]:
    """Undoes `side_by_side` of two stacks, by the zeros that it leaves. Where there are none, both get every rank."""
    left, right = cut_outputs(update, 2)
    in_left, in_right = (np.flatnonzero(half.b.any((0, -1))) for half in (left, right))
    if not (in_left.size or in_right.size) or in_left.max(initial=-1) >= in_right.min(initial=update.rank):
        return [left, right]
    cut = in_left[-1] + 1 if in_left.size else in_right[0]
    spans = (left, slice(cut)), (right, slice(cut, None))
    parts = (Update(half.a[..., span], half.b[:, span], half.scale) for half, span in spans)
    return [part if part.rank else None for part in parts]


def cut_outputs(update: Update, parts: int) -> list[Update]:
    return [update._replace(b=b) for b in np.split(update.b, parts, -1)]


def cut_inputs(update: Update, parts: int) -> list[Update]:
    return [update._replace(a=a) for a in np.split(update.a, parts, -2)]


def stacked(experts: Mapping[int, Update], count: int) -> Update:
    """The adapters of a layer's experts, at the largest of their ranks. An expert without one gets zeros."""
    widest, scale = max(experts.values(), key=lambda each: each.rank), _common_scale(list(experts.values()))
    a, b = np.zeros((count, *widest.a.shape), np.float32), np.zeros((count, *widest.b.shape), np.float32)
    for expert, each in experts.items():
        a[expert, :, : each.rank], b[expert, : each.rank] = each.a, each.b * (each.scale / scale)
    return Update(a, b, scale)


def rewrite_for_llama(config: Config, updates: Mapping[str, Update]) -> dict[str, Update]:
    """Rewrites adapters of a Llama's projections as `llama.py` rewrites the weights."""
    rewritten = {}
    for path, update in updates.items():
        match re.split(r"(?<=\d)\.", path):
            case [layer, "self_attn.q_proj"]:
                rewritten[path] = update._replace(b=llama.rewrite_queries(config, update.b.T).T)
            case [layer, "self_attn.k_proj" | "self_attn.v_proj"]:
                both = side_by_side([updates.get(f"{layer}.self_attn.{n}_proj") for n in "kv"], config.kv_lora_rank)
                b = llama.rewrite_keys_and_values(config, *np.split(both.b.T, 2)).T
                rewritten[f"{layer}.self_attn.kv_a_proj_with_mqa"] = both._replace(b=b)
            case [layer, name] if name.startswith("mlp.") and config.moe_layers[int(layer.removeprefix("layers."))]:
                projection = name.removeprefix("mlp.")
                cut = cut_inputs if projection == "down_proj" else cut_outputs
                shared, *routed = cut(update, 1 + config.n_routed_experts)
                rewritten[f"{layer}.mlp.shared_experts.{projection}"] = shared
                rewritten[f"{layer}.mlp.experts.{projection}"] = stacked(dict(enumerate(routed)), len(routed))
            case _:
                rewritten[path] = update
    return rewritten


def _common_scale(updates: Sequence[Update]) -> float:
    """Any but zero would do, since the factors make up the difference. Where all agree, no value changes."""
    return max(update.scale for update in updates) or 1.0


def _padded(b: np.ndarray, before: int, after: int) -> np.ndarray:
    return np.pad(b, [*[(0, 0)] * (b.ndim - 1), (before, after)])

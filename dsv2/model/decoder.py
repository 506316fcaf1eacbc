"""One layer of attention and experts, and the loop over the layers."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import jax
from flax import nnx
from flax.errors import TraceContextError
from jaxtyping import Array, Float

from dsv2.config import Config
from dsv2.errors import Error
from dsv2.model.attention import Attention
from dsv2.model.cache import LayerPages, Pages
from dsv2.model.capture import Recorder
from dsv2.model.edits import Edits
from dsv2.model.experts import MLP, MoE
from dsv2.model.layers import Init, RMSNorm, has_foreign_module, project
from dsv2.model.module import Module, has_patched_class
from dsv2.model.packing import is_tracing
from dsv2.model.step import TokenLayout
from dsv2.model.tap import ROUTER_NAMES, Tap, offered

type Hidden = Float[Array, "tokens hidden"]
type Output = tuple[Hidden, LayerPages, Array | None]  # The last is the indexer's top k, which later layers may share.


class DecoderLayer(Module):
    """Each half takes its norm as an argument, so that a kernel can fuse it into the first projection."""

    def __init__(self, config: Config, layer: int, init: Init) -> None:
        hidden = config.hidden_size
        self.input_layernorm = RMSNorm(hidden, config.rms_norm_eps, init)
        self.self_attn = Attention(config, layer, init)
        self.post_attention_layernorm = RMSNorm(hidden, config.rms_norm_eps, init)
        self.mlp = MoE(config, init) if config.moe_layers[layer] else MLP(hidden, config.intermediate_size, init)
        self.edits: Edits | None = nnx.data(None)

    def __call__(
        self, x: Hidden, layout: TokenLayout, pages: LayerPages, top_k: Array | None, record: Recorder
    ) -> Output:
        tap = Tap(layout, record, () if self.edits is None else self.edits.items)
        x, pages, top_k = self.self_attn(x, self.input_layernorm, layout, pages, top_k, record)
        return tap("hidden", self._feed_forward(x, tap)), pages, top_k

    def _feed_forward(self, x: Hidden, tap: Tap) -> Hidden:
        """x + mlp(norm(x)), where the mlp may be a user's own module."""
        mlp, norm = self.mlp, self.post_attention_layernorm

        def run() -> Hidden:
            if isinstance(mlp, MoE):
                live = tap.layout.live if tap.layout.routed is None else tap.layout.routed
                return mlp(x, norm, residual=x, live=live, record=tap.record)
            return mlp(x, norm, residual=x) if isinstance(mlp, MLP) else project(x, mlp, norm=norm, residual=x)[0]

        if not tap.wants_the_router:
            return run()
        wraps_a_router = not isinstance(mlp, MoE) and any(isinstance(node, MoE) for _, node in nnx.iter_graph(self))
        only_by_tap = tap.changes(*ROUTER_NAMES) or (isinstance(mlp, MoE) and tap.record.wants("router_logits"))
        with offered(tap, must_be_taken=wraps_a_router or only_by_tap):
            return run()


def through_layers(
    layers: Iterable[Callable[[Hidden, TokenLayout, LayerPages, Array | None], Output]],
    x: Hidden,
    layout: TokenLayout,
    pages: Pages,
) -> tuple[Hidden, Pages]:
    """The layer loop. The engine runs it too, over layers that it has compiled one by one."""
    top_k, written = None, []
    for layer, layer_pages in zip(layers, pages, strict=True):
        x, layer_pages, top_k = layer(x, layout, layer_pages, top_k)
        written.append(layer_pages)
    return x, tuple(written)


def runs_only_our_code(layer: DecoderLayer) -> bool:
    return not has_foreign_module(layer) and not has_patched_class(layer)


def traced_once_a_kind(layers: Iterable[DecoderLayer]) -> list[Callable[..., Output]]:
    """The layers' calls, with nothing captured. While a program is traced, stock layers that are alike share a trace.

    The `jit` is new each time, so it holds nothing from before a class was patched. It runs on a copy of the layer, so
    one with any of a user's code or data in it is called as it is.
    """

    def run(layer: DecoderLayer, x: Hidden, layout: TokenLayout, pages: LayerPages, top_k: Array | None) -> Output:
        return layer(x, layout, pages, top_k, record=Recorder())

    def is_ours(layer: DecoderLayer) -> bool:
        only_arrays = all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(layer))
        return only_arrays and runs_only_our_code(layer)

    shared = jax.jit(run) if is_tracing() else None
    return [partial(shared if shared and is_ours(layer) else run, layer) for layer in layers]


def rematerialised(
    layer: DecoderLayer, x: Hidden, layout: TokenLayout, pages: LayerPages, top_k: Array | None, record: Recorder
) -> Output:
    """The layer's call, of which a backward pass keeps only the inputs, and computes the rest again."""

    @jax.checkpoint
    def run(x: Hidden, pages: LayerPages, top_k: Array | None) -> tuple[Output, dict[str, dict[int, Array]]]:
        seen: dict[str, dict[int, Array]] = {name: {} for name in record.seen}
        return layer(x, layout, pages, top_k, replace(record, seen=seen)), seen

    try:
        output, seen = run(x, pages, top_k)
    except TraceContextError as error:
        raise Error(f"remat cannot run a module that changes its own state, as dropout does: {error}") from None
    for name, values in seen.items():
        record.seen[name].update(values)
    return output

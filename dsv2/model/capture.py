"""A look inside the model: values that the layers offer, computed only when somebody has asked for them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dsv2.errors import Error
from dsv2.model.packing import whole_number
from dsv2.model.step import TokenLayout

NAMES = ("hidden", "attention", "top_k", "router_logits", "experts", "expert_weights")


@dataclass(frozen=True)
class Recorder:
    """Writes into `seen[name][layer]` for the names that `seen` has and the chosen `layers`."""

    seen: Mapping[str, dict[int, Array]] = field(default_factory=dict)
    layers: frozenset[int] = frozenset()
    layer: int = 0

    @classmethod
    def of(cls, names: str | Iterable[str], layers: Iterable[int] | None, count: int) -> "Recorder":
        """For the names and layers that a caller asked of a model with `count` layers."""
        if not isinstance(layers, Iterable | None):
            raise Error(f"layers must be a list of layer numbers, not {layers!r}")
        listed = layers.tolist() if isinstance(layers, jax.Array) else layers
        chosen = range(count) if listed is None else (whole_number(layer, "a layer") for layer in listed)
        record = cls({name: {} for name in ([names] if isinstance(names, str) else names)}, frozenset(chosen))
        if unknown := record.seen.keys() - set(NAMES):
            raise Error(f"cannot capture {min(unknown)!r}; the names are {', '.join(NAMES)}")
        if missing := record.layers - set(range(count)):
            raise Error(f"there is no layer {min(missing)}; the model has layers 0 to {count - 1}")
        return record

    def __call__(self, name: str, compute: Callable[[], Array | None]) -> None:
        if self.wants(name) and (value := compute()) is not None:
            self.seen[name][self.layer] = value

    def wants(self, name: str) -> bool:
        return name in self.seen and self.layer in self.layers


def attention_weights(
    q: Float[Array, "tokens heads width"],
    k: Float[Array, "tokens heads width"],
    layout: TokenLayout,
    top_k: Int[Array, "tokens k"] | None,
    scale: float,
) -> Float[Array, "tokens heads length"]:
    """The softmax that the kernels never store: each query's weight on each position of its uncached sequence."""
    positions = jnp.arange(layout.step.plan.query_bucket)
    own = jnp.minimum(layout.step.query_starts[:, None] + positions, len(q) - 1)
    queries, keys = layout.pack(q)[own], layout.pack(k)[own]
    scores = scale * jnp.einsum(
        "bqhd,bkhd->bqhk", queries, keys, precision="highest", preferred_element_type=jnp.float32
    )
    visible = positions <= layout.positions[:, None]
    if layout.document_starts is not None:
        visible &= positions >= layout.document_starts[:, None]
    if top_k is not None:
        chosen = jnp.zeros_like(visible).at[jnp.arange(len(q))[:, None], top_k]
        visible &= chosen.set(True, mode="drop", wrap_negative_indices=False)
    return jax.nn.softmax(scores[layout.sequences, layout.positions], where=visible[:, None])

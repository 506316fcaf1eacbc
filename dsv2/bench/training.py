"""Gradients and LoRA steps of a model with random weights, compiled as a user's `jax.jit` would."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Int

from dsv2.bench.figures import Figure
from dsv2.bench.measure import rested_seconds
from dsv2.bench.work import prefill_work
from dsv2.model import Model
from dsv2.model.lora import add_lora

RANK = 16


def gradient_figures(model: Model, length: int) -> Iterator[Figure]:
    """A loss on all the logits, and then the same with every weight's gradient."""
    tokens = _tokens(model, length)
    for name, function, passes in (
        ("forward", cross_entropy, 1),
        ("forward and backward", jax.value_and_grad(cross_entropy), 3),
    ):
        yield _figure(f"{name} {length}", rested_seconds(jax.jit(function), model, tokens), model, length, passes)


def lora_figures(model: Model, length: int) -> Iterator[Figure]:
    """A step of AdamW on adapters for attention's projections, and then for the routed experts too. Adapts `model`."""
    tokens, figure = _tokens(model, length), _figure("", 0, model, length, passes=2)  # Counted without the adapters.
    for experts in (False, True)[: 1 + any(model.config.moe_layers)]:
        add_lora(model, "experts.*" if experts else "self_attn.*", rank=RANK, rngs=nnx.Rngs(0))
        yield Figure(lora_name(length, experts), _step_seconds(model, tokens), figure.flops, figure.bytes, length)


def lora_name(length: int, experts: bool) -> str:
    return f"LoRA step {length}, attention{' and experts' * experts}"


def cross_entropy(model: Model, tokens: Int[Array, "1 length"]) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens), jnp.roll(tokens, -1)).mean()


def _step_seconds(model: Model, tokens: Int[Array, "1 length"]) -> float:
    (graph, adapters, *frozen), optimiser = nnx.split(model, nnx.LoRAParam, ...), optax.adamw(1e-4)

    @jax.jit
    def step(adapters: Any, moments: Any, frozen: Any, tokens: Array) -> tuple[Any, Any, Array]:
        loss, gradients = jax.value_and_grad(lambda own: nnx.merge(graph, own, *frozen).loss(tokens))(adapters)
        changes, moments = optimiser.update(gradients, moments, adapters)
        return optax.apply_updates(adapters, changes), moments, loss

    return rested_seconds(step, adapters, jax.jit(optimiser.init)(adapters), frozen, tokens)


def _tokens(model: Model, length: int) -> Int[Array, "1 length"]:
    return jax.random.randint(jax.random.key(0), (1, length), 0, model.config.vocab_size)


def _figure(name: str, seconds: float, model: Model, length: int, passes: int) -> Figure:
    """The floor is that of so many forward passes, with every position's logits."""
    flops, size = prefill_work(model, length)
    flops += 2 * (length - 1) * model.config.vocab_size * model.config.hidden_size
    return Figure(name, seconds, passes * flops, size, length)

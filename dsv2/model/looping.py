"""Several decode steps in one program, each on the tokens that the one before drew."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from flax.errors import TraceContextError
from jaxtyping import Array, Bool, Float, Int

from dsv2.errors import Error
from dsv2.model.cache import Cache
from dsv2.model.packing import integers, whole_number

ENDED = -1  # In place of a token, for a sequence that has ended.

type Tokens = Int[Array, " batch"]
type Logits = Float[Array, "batch vocab"]
type Draw = Callable[[Logits, Int[Array, " batch"]], Tokens]


def decode_loop(
    decode: Callable[[Tokens, Bool[Array, " batch"], Cache], tuple[Logits, Cache]],
    tokens: Tokens,
    cache: Cache,
    steps: int,
    draw: Draw | None,
    stop_tokens: Any,
) -> tuple[Int[Array, "batch steps"], Cache]:
    """`decode` appends tokens to the sequences that its second argument names, and gives the others NaN logits."""
    if (steps := whole_number(steps, "steps")) < 1:
        raise Error(f"steps must be at least 1, not {steps}")
    if draw is not None and not callable(draw):
        raise Error(f"draw must be a function of the logits and the positions, not {type(draw).__name__}")
    stops = _stop_tokens(stop_tokens)

    def step(carried: tuple[Tokens, Cache], _: None) -> tuple[tuple[Tokens, Cache], Tokens]:
        tokens, cache = carried
        running = (tokens != ENDED) & (tokens[:, None] != stops).all(-1) & (cache.lengths < cache.capacity)
        logits, cache = decode(tokens, running, cache)
        drawn = integers(logits.argmax(-1) if draw is None else draw(logits, cache.lengths), "draw's ids", ("batch",))
        if drawn.shape != tokens.shape:
            raise Error(f"draw must give one id for each of {len(tokens)} sequences, not {len(drawn)}")
        sound = (logits < jnp.inf).all(-1) & (logits > -jnp.inf).any(-1)  # Minus infinity only bans a token.
        drawn = jnp.where(sound & (drawn >= 0) & (drawn < logits.shape[-1]), drawn, ENDED)
        return (drawn, cache), drawn

    try:
        # With a known count, a GPU's host enqueues every step at once. For `while_loop` it would wait for each.
        (_, cache), drawn = jax.lax.scan(step, (tokens, cache), length=steps)
    except TraceContextError as error:
        raise Error(
            "decode_steps cannot run a module or a draw that changes its own state, as dropout and nnx.Rngs do. "
            f"A draw can take its keys from jax.random.fold_in and the positions. {error}"
        ) from None
    return drawn.T, cache


def _stop_tokens(ids: Any) -> Int[Array, " stops"]:
    ids = list(ids) if isinstance(ids, Collection) and not hasattr(ids, "shape") else ids
    empty = not ids if isinstance(ids, list) else getattr(ids, "shape", None) == (0,)
    return jnp.zeros(0, jnp.int32) if empty else integers(ids, "stop_tokens", ("n",))

"""What a caller gives `model(tokens)`: padded rows of ids or embeddings, each row one sequence or several documents."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from dsv2.config import Config
from dsv2.errors import Error
from dsv2.model.packing import check_range, integers, known, numbers


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """Every array has a row for each sequence, so that devices can share the rows out."""

    rows: Int[Array, " batch"]  # Each row's index in the whole batch.
    tokens: Int[Array, "batch length"] | None
    embeddings: Float[Array, "batch length hidden"] | None
    mask: Shaped[Array, "batch length"] | None
    segment_ids: Int[Array, "batch length"] | None
    size: int = field(metadata={"static": True})  # Of the whole batch.
    length: int = field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        config: Config,
        tokens: ArrayLike | None,
        mask: ArrayLike | None,
        segment_ids: ArrayLike | None,
        embeddings: ArrayLike | None,
    ) -> "Batch":
        """Refuses wrong shapes, and wrong values where they are known. Under `jit`, `valid` finds those."""
        ids = None if tokens is None and embeddings is not None else integers(tokens, "tokens", ("batch", "length"))
        vectors = None if embeddings is None else _embeddings(embeddings, config.hidden_size)
        flags = None if mask is None else numbers(mask, "mask")
        segments = None if segment_ids is None else integers(segment_ids, "segment_ids", ("batch", "length"))

        given = {"tokens": ids, "embeddings": vectors, "mask": flags, "segment_ids": segments}
        (first, shape), *others = (
            (name, array.shape[: 2 if array is vectors else None]) for name, array in given.items() if array is not None
        )
        for name, other in others:
            if other != shape:
                raise Error(f"{name} has shape {list(other)}, but {first} has {list(shape)}")

        if (values := known(mask)) is not None and not _is_mask(values).all():
            raise Error(
                "mask must be 1 or true at tokens, and 0 or false at padding; give packed documents as segment_ids="
            )
        if (values := known(segment_ids)) is not None and not (fine := _is_packing(values)).all():
            raise Error(
                "segment_ids must be 0 at padding and positive elsewhere, with each document's tokens together, "
                f"and in row {fine.argmin()} they are not"
            )
        parts = [known(array) for array in (ids, flags, segments) if array is not None]
        if ids is not None and all(part is not None for part in parts):
            real = np.all([part != 0 for part in parts], axis=0)
            check_range(np.asarray(ids)[real], "token ids", 0, config.vocab_size - 1)
        return cls(jnp.arange(shape[0]), ids, vectors, flags, segments, *shape)

    @property
    def may_have_padding(self) -> bool:
        return self.mask is not None or self.segment_ids is not None

    @property
    def real(self) -> Bool[Array, "batch length"]:
        """False at padding."""
        real = jnp.ones_like(self.rows, bool, (len(self.rows), self.length))
        for marks in (self.mask, self.segment_ids):
            real = real if marks is None else real & (marks != 0)
        return real

    def valid(self, vocabulary: int) -> Bool[Array, " batch"]:
        """The rows in which `of` would find no fault."""
        valid = jnp.ones_like(self.rows, bool)
        if self.tokens is not None:
            valid &= ((self.tokens >= 0) & (self.tokens < vocabulary)).all(-1, where=self.real)
        if self.mask is not None:
            valid &= _is_mask(self.mask)
        if self.segment_ids is not None:
            valid &= _is_packing(self.segment_ids)
        return valid

    def ids(self, vocabulary: int) -> Int[Array, "batch length"]:
        """With 0 for padding and for unknown ids, whose NaN embeddings would spread to other sequences."""
        assert self.tokens is not None
        return jnp.where(self.real & (self.tokens >= 0) & (self.tokens < vocabulary), self.tokens, 0)

    @property
    def previous(self) -> Int[Array, "batch length"]:
        """The column of the token before each one in its document; -1 for a document's first, and for padding."""
        latest = jax.lax.cummax(jnp.where(self.real, jnp.arange(self.length), -1), axis=1)
        previous = jnp.pad(latest[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
        follows = self.real
        if self.segment_ids is not None:
            follows &= jnp.take_along_axis(self.segment_ids, previous, axis=1) == self.segment_ids
        return jnp.where(follows, previous, -1)

    @property
    def starts(self) -> Bool[Array, "batch length"]:
        """True at each document's first token."""
        return self.real & (self.previous < 0)


def _embeddings(values: ArrayLike, width: int) -> Float[Array, "batch length hidden"]:
    array = numbers(values, "embeddings")
    if array.shape[2:] != (width,) or not array.size or not jnp.issubdtype(array.dtype, jnp.floating):
        raise Error(
            f"embeddings must be floats of shape [batch, length, {width}], not {array.dtype}{list(array.shape)}"
        )
    return array


def _is_mask(mask: Any) -> Any:
    """For each row. Segment ids would be read as all true, and an additive mask the wrong way round."""
    return ((mask == 0) | (mask == 1)).all(-1)


def _is_packing(ids: Any) -> Any:
    """For each row, whether no id is negative and none returns after another. It takes NumPy's arrays and JAX's."""
    xp = ids.__array_namespace__()
    order = xp.argsort(ids, axis=1, stable=True)
    grouped, positions = (xp.take_along_axis(each, order, axis=1) for each in (ids, (ids > 0).cumsum(1)))
    interrupted = (grouped[:, 1:] > 0) & (xp.diff(grouped) == 0) & (xp.diff(positions) != 1)
    return (ids >= 0).all(-1) & ~interrupted.any(-1)

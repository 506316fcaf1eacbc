"""Changing the residual stream, or a router's choices, at chosen tokens."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Bool

from dsv2.config import Config
from dsv2.errors import Error
from dsv2.model.module import Module
from dsv2.model.packing import check_range, known, numbers, whole_number
from dsv2.model.step import TokenLayout

NAMES = ("hidden", "experts", "expert_weights")


class EditArray(nnx.Variable):
    """An argument of compiled programs, as a weight is, so none keeps an old value. It is no `nnx.Param`."""


class Edit(Module):
    """A change to what `Model.capture` gives as `seen[name][layer]`, for `Model.with_edits`.

    `name` is "hidden", "experts" or "expert_weights". Give one of `add`, `to` and `apply`. The first two are a number,
    a vector, or an array [batch, length, width]. `apply` is a module that maps rows [tokens, width], each by itself.
    `where` is booleans [batch, length], and by default all tokens. A batch or length of 1 stands for all.

    In generation, `length` counts a sequence's tokens from 0, and those beyond it are left alone.
    """

    def __init__(
        self,
        name: str,
        layer: int,
        *,
        add: ArrayLike | nnx.Variable | None = None,
        to: ArrayLike | nnx.Variable | None = None,
        apply: nnx.Module | None = None,
        where: ArrayLike | None = None,
    ) -> None:
        if not isinstance(name, str) or name not in NAMES:
            raise Error(f"cannot edit {name!r}; the names are {', '.join(NAMES)}")
        if sum(change is not None for change in (add, to, apply)) != 1:
            raise Error("an Edit takes exactly one of add=, to= and apply=")
        if name == "experts" and add is not None:
            raise Error("experts are ids, so an Edit of them takes to= or apply=, not add=")
        if apply is not None and not (isinstance(apply, nnx.Module) and callable(apply)):
            raise Error(
                f"apply must be an nnx.Module with __call__, not {type(apply).__name__}: "
                "a compiled program would keep the values that a function closes over, even after they change"
            )
        self.name, self.layer = name, whole_number(layer, "an Edit's layer")
        self.add, self.to, self.where = _variable(add, "add"), _variable(to, "to"), _variable(where, "where")
        self.apply = nnx.data(apply)

    def check(self, config: Config) -> None:
        """Refuses what does not fit the model."""
        if not 0 <= self.layer < config.num_hidden_layers:
            raise Error(f"there is no layer {self.layer}; the model has layers 0 to {config.num_hidden_layers - 1}")
        if self.name != "hidden" and not config.moe_layers[self.layer]:
            raise Error(f"cannot edit the {self.name} of layer {self.layer}, which has no router")
        self._check_arrays(config.hidden_size if self.name == "hidden" else config.router.top_k)
        if self.name == "experts" and self.to is not None and (ids := known(_array(self.to))) is not None:
            check_range(ids, "an Edit's experts", -1, config.n_routed_experts - 1)

    def __call__(self, rows: Array, layout: TokenLayout) -> Array:
        """`rows` [tokens, width], changed at the tokens that are chosen."""
        self._check_arrays(rows.shape[1])  # Again, since an array may have been replaced.
        chosen = layout.live
        if self.where is not None:
            wanted, within = _at_tokens(_array(self.where), "where", layout)
            chosen &= wanted & within
        if self.apply is not None:
            changed = self.apply(rows)
            if jnp.shape(changed) != rows.shape or not self._has_the_right_kind(changed):
                raise Error(
                    f"an Edit's module must give {rows.dtype}{list(rows.shape)}, as it is given, "
                    f"not {changed.dtype}{list(changed.shape)}"
                )
        else:
            changed = _array(self.to if self.add is None else self.add)
            if changed.ndim == 3:
                changed, within = _at_tokens(changed, "to" if self.add is None else "add", layout)
                chosen &= within
            if self.add is not None:
                changed = rows.astype(jnp.float32) + changed
        return jnp.where(chosen[:, None], changed.astype(rows.dtype), rows)

    def _has_the_right_kind(self, values: Array) -> bool:
        return self.name != "experts" or jnp.issubdtype(values.dtype, jnp.integer)

    def _check_arrays(self, width: int) -> None:
        if self.where is not None and ((where := _array(self.where)).ndim != 2 or where.dtype != bool):
            raise Error(f"where must be booleans of shape [batch, length], not {where.dtype}{list(where.shape)}")
        if self.apply is not None:
            return
        values = _array(self.to if self.add is None else self.add)
        fits = values.shape in ((), (width,)) or values.shape[2:] == (width,)
        if not fits or not self._has_the_right_kind(values):
            raise Error(
                f"an Edit of {self.name} takes {'integers' if self.name == 'experts' else 'numbers'} of shape [], "
                f"[{width}] or [batch, length, {width}], not {values.dtype}{list(values.shape)}"
            )


class Edits(Module):
    """One layer's, in the order in which they apply. They are part of the layer, so every way to run it has them."""

    def __init__(self, edits: Iterable[Edit]) -> None:
        self.items = nnx.List(edits)


def _variable(values: Any, name: str) -> Any:
    if values is None or isinstance(values, nnx.Variable):
        return nnx.data(values)
    if not (array := numbers(values, name)).size:
        raise Error(f"{name} is empty: its shape is {list(array.shape)}")
    return EditArray(jnp.copy(array))  # On a CPU, it could share its memory with a NumPy array that changes later.


def _array(held: Any) -> Array:
    return jnp.asarray(held[...] if isinstance(held, nnx.Variable) else held)


def _at_tokens(array: Array, name: str, layout: TokenLayout) -> tuple[Array, Bool[Array, " tokens"]]:
    """[batch, length, ...] as [tokens, ...], and the tokens that it reaches."""
    (batch, length), cells = array.shape[:2], layout.cells
    if cells is None and batch != 1:
        raise Error(
            f"an Edit's {name} has a batch of {batch}, but LLM batches requests as it sees fit: "
            "give a batch of 1, which applies to every request, or use Model.prefill and Model.decode"
        )
    if cells is not None and batch not in (1, cells.batch):
        raise Error(f"an Edit's {name} has a batch of {batch}, but there are {cells.batch} sequences")
    if cells is not None and cells.length is not None and length not in (1, cells.length):
        raise Error(f"an Edit's {name} has a length of {length}, but the tokens have {cells.length}")
    rows, columns = (layout.sequences, layout.positions) if cells is None else (cells.rows, cells.columns)
    return array[rows.clip(0, batch - 1), columns.clip(0, length - 1)], (columns < length) | (length == 1)

"""The base of the model's modules: an `nnx.Module` that is quick to flatten, as `jax.jit` does at every call.

Flax sorts and classifies a module's attributes each time, and for a whole model that takes longer than a decode step.
The outcome depends only on the attributes' names and on which of them are data, so it is worked out once for each such
set. No value is remembered: nothing can go stale, and nothing is kept alive.
"""

from collections.abc import Callable, Iterable
from functools import cache
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple

import jax
from flax import nnx

# Flax's attributes of every module. The second maps names to whether they are data, and is replaced, never changed.
_STATE, _IS_DATA = "_pytree__state", "_pytree__nodes"


class _Fields(NamedTuple):
    names: tuple[str, ...]  # The children's in Flax's order, then those of the static values.
    children: int
    is_data: Any
    state: Any  # The structure of Flax's state, which has no leaves.


type _Structure = tuple[_Fields, tuple[Any, ...]]
type _Reader = tuple[_Fields, Callable[[dict[str, Any]], tuple[Any, ...]], int, int]

_readers: dict[int, _Reader] = {}  # By the id of the fields' `is_data`, which they keep alive.


class Module(nnx.Module):
    """Its leaves, their order and their paths are those that Flax gives."""

    _as_written: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._as_written = {name: value for name, value in vars(cls).items() if callable(value)}

    def _pytree__flatten(self) -> tuple[tuple[Any, ...], _Structure]:
        attributes = self.__dict__
        try:
            fields, read, children, count = _readers[id(attributes[_IS_DATA])]
            if len(attributes) == count:  # So if `read` finds all its names, there are no others.
                values = read(attributes)
                return values[:children], (fields, values[children:-2])
        except KeyError:
            pass
        state = jax.tree.structure(type(attributes[_STATE])())
        reader = _reader(frozenset(attributes), attributes[_IS_DATA], state)
        fields, read, children, _ = reader
        attributes[_IS_DATA], _readers[id(fields.is_data)] = fields.is_data, reader  # Equal, and now shared.
        values = read(attributes)
        return values[:children], (fields, values[children:-2])

    def _pytree__flatten_with_paths(self) -> tuple[list[tuple[Any, Any]], _Structure]:
        children, structure = self._pytree__flatten()
        return list(zip(map(jax.tree_util.GetAttrKey, structure[0].names), children, strict=False)), structure

    @classmethod
    def _pytree__unflatten(cls, structure: Any, children: Iterable[Any]) -> "Module":
        (fields, static), module = structure, object.__new__(cls)
        vars(module).update({_STATE: fields.state.unflatten(()), _IS_DATA: fields.is_data})
        vars(module).update(zip(fields.names, (*children, *static), strict=True))
        return module


@cache
def _reader(attributes: frozenset[str], is_data: Any, state: Any) -> _Reader:
    own = attributes - {_STATE, _IS_DATA}
    data = {name for name in own if is_data.get(name)}
    fields = _Fields((*sorted(data), *sorted(own - data)), len(data), is_data, state)
    return fields, itemgetter(*fields.names, _STATE, _IS_DATA), fields.children, len(attributes)


def has_patched_class(model: nnx.Module) -> bool:
    """Whether a method of one of our modules in this one has been replaced, as `nnx.capture` does for a while."""
    classes = {type(node) for _, node in nnx.iter_graph(model) if isinstance(node, Module)}
    return any(vars(cls).get(name) is not own for cls in classes for name, own in cls._as_written.items())


def modules(model: nnx.Module) -> dict[str, Any]:
    """Every module inside this one by its dotted path, as in `layers.0.self_attn.o_proj`."""
    return {dotted(path): node for path, node in nnx.iter_graph(model) if path and isinstance(node, nnx.Module)}


def dotted(path: Iterable[Any]) -> str:
    return ".".join(map(str, path))

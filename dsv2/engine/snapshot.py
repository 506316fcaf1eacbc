"""A quick way to know that a model has not been touched. Flattening it takes longer than a decode step."""

import weakref
from collections.abc import Hashable, ValuesView
from itertools import chain
from operator import is_
from typing import Any

import jax
from flax import nnx


class Snapshot:
    """Which object each attribute and each variable of a model was. It keeps no replaced array alive."""

    def __init__(self, model: nnx.Module, weights: list[jax.Array]) -> None:
        self._tables: list[ValuesView[Any]] = []  # Views, which follow each module's attributes.
        self._variables: list[nnx.Variable] = []
        plain = self._visit(model, set())
        self._attributes = list(chain.from_iterable(self._tables))
        self._weights = [weakref.ref(weight) for weight in weights]
        # Weights that are kept anywhere else, such as in a list, could change unseen.
        self._values = self._values_now()
        self._trusted = plain and set(self._values[0]) == set(map(id, weights))

    def weights_if_untouched(self) -> list[jax.Array] | None:
        """None means only that the model has to be looked at."""
        if not self._trusted or sum(map(len, self._tables)) != len(self._attributes):
            return None
        if not all(map(is_, chain.from_iterable(self._tables), self._attributes)) or self._values_now() != self._values:
            return None
        return self.weights_if_alive()  # Or else an id may have been used again.

    def weights_if_alive(self) -> list[jax.Array] | None:
        """Whatever the model now holds."""
        weights = [weight for reference in self._weights if (weight := reference()) is not None]
        return weights if len(weights) == len(self._weights) else None

    def same_weights(self, weights: list[jax.Array]) -> bool:
        return len(weights) == len(self._weights) and all(map(is_, weights, (ref() for ref in self._weights)))

    def _values_now(self) -> tuple[list[int], Any]:
        """A quantised weight's variable holds several arrays, and their format."""
        arrays, formats = jax.tree.flatten([variable.get_raw_value() for variable in self._variables])
        return list(map(id, arrays)), formats

    def _visit(self, node: Any, seen: set[int]) -> bool:
        """Whether all that is below `node` is modules, variables and values that cannot change."""
        if isinstance(node, nnx.Variable):
            self._variables.append(node)
        elif not isinstance(node, nnx.Pytree):
            return isinstance(node, Hashable)
        elif id(node) not in seen:
            seen.add(id(node))
            self._tables.append(vars(node).values())
            return all(self._visit(value, seen) for value in vars(node).values())
        return True

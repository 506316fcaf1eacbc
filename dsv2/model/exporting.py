"""A model's steps as `jax.export` programs, which can be serialised and loaded in another process."""

import json
from collections.abc import Callable
from typing import Any

import jax

from dsv2.errors import Error
from dsv2.model.cache import Cache, LayerPages
from dsv2.model.transformer import Model
from dsv2_platforms import use_kernels

jax.export.register_namedtuple_serialization(LayerPages, serialized_name="dsv2.LayerPages")
jax.export.register_pytree_node_serialization(
    Cache,
    serialized_name="dsv2.Cache",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda text: tuple(json.loads(text)),
)


def export_step(step: Callable[..., Any], model: Model, *arguments: Any) -> jax.export.Exported:
    """`step(model, *arguments)`, such as `Model.decode`, for this process's platform and arrays of these shapes.

    The result is called as `exported.call(jax.tree.leaves(model), *arguments)`: JAX cannot serialise a Flax module's
    structure. It holds only portable kernels, since no other would have passed the gate in the process that loads it.
    """
    if not callable(step) or not isinstance(model, Model):
        raise Error(
            "export_step takes a function such as dsv2.Model.decode, and then the model, "
            f"not {type(step).__name__} and {type(model).__name__}"
        )
    weights, structure = jax.tree.flatten(model)

    def flat(weights: list[jax.Array], *arguments: Any) -> Any:
        return step(jax.tree.unflatten(structure, weights), *arguments)

    with use_kernels("xla"):
        return jax.export.export(jax.jit(flat))(weights, *arguments)

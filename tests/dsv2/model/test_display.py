import jax.numpy as jnp
from flax import nnx

from dsv2.model import abstract_model
from dsv2.presets import PRESETS


def test_a_model_shows_its_size_and_escapes_a_users_names():
    model = abstract_model(PRESETS["v2-lite"], jnp.bfloat16)
    assert "15,706,484,224" in model._repr_html_() and "31,104 bytes a token" in model._repr_html_()
    setattr(model, "<script>", nnx.Param(jnp.zeros(3)))
    assert "&lt;script&gt;" in model._repr_html_() and "<script>" not in model._repr_html_()


def test_a_parameter_added_to_a_layer_is_shown():
    model = abstract_model(PRESETS["v2-lite"].with_layers(1), jnp.bfloat16)
    model.layers[0].steering = nnx.Param(jnp.zeros(3))
    assert "layers.*.steering" in model._repr_html_()


def test_a_users_module_may_hold_what_is_no_weight():
    model = abstract_model(PRESETS["v2-lite"], jnp.bfloat16)
    model.layers[0].direction, model.layers[0].calls = jnp.zeros(3), nnx.Variable(0)
    assert "15,706,484,224" in model._repr_html_()

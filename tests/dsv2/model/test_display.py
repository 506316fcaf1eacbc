import jax.numpy as jnp
from flax import nnx

from dsv2.model import abstract_model
from dsv2.presets import PRESETS


def test_a_model_shows_its_size_and_escapes_a_users_names():
    model = abstract_model(PRESETS["v2-lite"], jnp.bfloat16)
    assert "15,706,484,224" in model._repr_html_() and "31,104 bytes a token" in model._repr_html_()
    setattr(model, "<script>", nnx.Param(jnp.zeros(3)))
    assert "&lt;script&gt;" in model._repr_html_() and "<script>" not in model._repr_html_()

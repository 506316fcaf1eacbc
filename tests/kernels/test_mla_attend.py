"""`mla_attend` against expanded attention in float64, and when it takes the fused operation."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv2_kernels import mla_attend, sample
from dsv2_kernels.value_up import OPERATION as VALUE_UP
from dsv2_platforms import Candidate, Error, Sm, assume_device, calls_of, describe, use_kernels, watch_kernels
from tests.kernels.float64 import drawing, rms_norm, rope, wide
from tests.kernels.late import greedy
from tests.kernels.test_absorbed_attention import paged
from tests.recorded import DEVICES

SCALE, PAGE_SIZE = 0.1, 64
V2_LITE, GLM, TINY = (16, 128, 64, 512, 128), (20, 192, 64, 512, 256), (3, 5, 4, 10, 7)
APART = ["mla_absorb", "mla_decode", "value_up"]
PAGES, SLOTS, TABLE, LENGTHS = range(6, 10)  # Their places among the arguments.


def problem(dtype, widths, lengths, shared=False, seed=0):
    """Each sequence's last row is new, and holds NaN until it is written. `shared` ones have the last one's pages."""
    (heads, nope, turning, latent, value), draw, rng = widths, drawing(dtype, seed), np.random.default_rng(seed)
    tokens, owners = len(lengths), lengths[-1:] if shared else lengths
    pages, table, rows = paged(rng, owners, max(lengths) // PAGE_SIZE + 2, PAGE_SIZE, latent + turning)
    if shared:
        table, rows = table.repeat(tokens, 0), [rows[0][:length] for length in lengths]
    slots = np.int32([own[-1] if len(own) else -1 for own in rows])
    pages.reshape(-1, latent + turning)[slots[slots >= 0]] = np.nan
    q, kv = draw(tokens, heads, nope + turning, scale=1.5), draw(tokens, latent + turning)
    norm, kv_b = draw(latent, mean=1, scale=0.3), draw(heads * (nope + value), latent, scale=latent**-0.5)
    angles = rng.uniform(0, 7, (tokens, turning // 2)).astype(np.float32)
    return q, kv, norm, kv_b, np.cos(angles), np.sin(angles), pages.astype(dtype), slots, table, np.int32(lengths)


def attend(widths):
    return partial(mla_attend, scale=SCALE, value_dim=widths[-1])


def assert_right(widths, arrays, out, written):
    """Head by head. In 16 bits the query, the weights, the latent and the values are each rounded once."""
    q, kv, norm, kv_b, cos, sin, pages, slots, table, lengths = arrays
    (heads, nope, _, latent, _), angles = widths, np.arctan2(wide(sin), wide(cos))
    tolerance = 1e-5 if q.dtype == np.float32 else 2 * float(jnp.finfo(q.dtype).eps)
    rows, new = wide(pages).reshape(-1, pages.shape[2]), slots >= 0
    rows[slots[new]] = np.concatenate([rms_norm(kv[:, :latent], norm, 1e-6), rope(kv[:, latent:], angles)], -1)[new]
    np.testing.assert_allclose(wide(written).reshape(rows.shape), rows, rtol=tolerance / 2, atol=1e-5)

    keys_up, values_up = np.split(wide(kv_b).reshape(heads, -1, latent), [nope], axis=1)
    for token, length in enumerate(lengths):
        own = rows.reshape(pages.shape)[table[token]].reshape(-1, pages.shape[2])[:length]
        scores = np.einsum("hn,hnc->hc", wide(q[token, :, :nope]), keys_up) @ own[:, :latent].T
        weights = np.exp(SCALE * (scores + rope(q[token, :, nope:], angles[token]) @ own[:, latent:].T))
        want = np.einsum("hc,hvc->hv", weights / weights.sum(-1, keepdims=True) @ own[:, :latent], values_up)
        error = np.linalg.norm(wide(out[token]) - want, axis=-1)
        assert (error <= tolerance * np.linalg.norm(want, axis=-1)).all()


@pytest.mark.parametrize(("lengths", "shared"), [([70, 0, 1], False), ([63, 64, 65], True)])
def test_formula(lengths, shared):
    arrays = problem("float32", TINY, lengths, shared)
    assert_right(TINY, arrays, *jax.jit(attend(TINY))(*arrays))


def operations(card="H100", widths=V2_LITE, tokens=2, **changes):
    arrays = list(problem("bfloat16", widths, [1] * tokens))
    arrays[PAGES], arrays[TABLE] = changes.get("pages", arrays[PAGES]), changes.get("table", arrays[TABLE])
    with assume_device(DEVICES[card]):
        return [operation.name for operation, _ in calls_of(attend(widths), *arrays)]


def test_it_fuses_only_where_a_kernel_fits():
    assert operations() == operations(widths=GLM, tokens=8) == ["mla_attend"]
    assert operations("A100") == operations("TPU v5e") == operations(tokens=9) == operations(widths=TINY) == APART
    assert operations(pages=np.zeros((4, PAGE_SIZE, 656), np.uint8)) == APART


def test_a_choice_of_kernels_for_one_of_its_parts_is_obeyed():
    mine = {"value_up": Candidate("mine", VALUE_UP.portable.run)}
    for rules, candidates in [("xla", {}), ("mla_decode=xla", {}), ("mla_attend=-cuda", {}), ("", mine)]:
        with use_kernels(rules, candidates=candidates):
            assert operations() == APART
    with use_kernels("cuda,experts=xla"):
        assert operations() == ["mla_attend"]


def test_a_table_for_another_batch_is_refused():
    with pytest.raises(Error, match="2 queries need a page table of 2 rows"):
        operations(table=np.zeros((3, 4), np.int32))


@pytest.fixture
def fused():
    if describe().sm < Sm(9, 0):
        pytest.skip("The fused kernels need clusters.")
    with watch_kernels() as served:
        yield
    assert {each.candidate for each in served if each.operation == "mla_attend"} == {"cuda"}


@pytest.mark.gpu
@pytest.mark.usefixtures("fused")
@pytest.mark.parametrize("widths", [V2_LITE, GLM], ids=["v2-lite", "glm"])
def test_long_uneven_and_shared_sequences(widths):
    call = jax.jit(attend(widths))
    for lengths, shared in [([40_000], False), ([9000, 0, 1, 63, 64, 65, 300, 2500], False), (range(4094, 4102), True)]:
        arrays = problem("bfloat16", widths, list(lengths), shared)
        out, written = call(*arrays)
        assert_right(widths, arrays, out, written)
        np.testing.assert_array_equal(out, call(*arrays)[0])


@pytest.mark.gpu
@pytest.mark.usefixtures("fused")
@pytest.mark.parametrize("late", [TABLE, LENGTHS], ids=["table", "lengths"])
def test_a_chain_of_calls_on_an_operand_that_the_previous_kernel_is_still_writing(late):
    """The weights and the pages are read early, on a guess at both operands. All calls leave mail in the same place."""
    rng, tokens = np.random.default_rng(0), np.arange(4)

    def layer(seed):
        arrays = list(problem("bfloat16", V2_LITE, [1500] * 4, seed=seed))
        if late == TABLE:
            arrays[TABLE] = arrays[TABLE][:, :1]
        lengths = arrays[LENGTHS] = rng.integers(1, 1500 if late == LENGTHS else PAGE_SIZE, 4, np.int32)
        arrays[SLOTS] = arrays[TABLE][tokens, (lengths - 1) // PAGE_SIZE] * PAGE_SIZE + (lengths - 1) % PAGE_SIZE
        return arrays

    @partial(jax.jit, donate_argnums=0)
    def chain(pages, layers, costs, settings):
        results = []
        for own_pages, arrays, logits in zip(pages, layers, [-each for each in costs], strict=True):
            arrays[PAGES], arrays[late] = own_pages, sample(logits, *settings)[0].reshape(arrays[late].shape)
            results.append(attend(V2_LITE)(*arrays))
        return results[0][1], results[1:]  # Nothing reads the first call's values.

    for turn in range(4):
        layers = [layer(3 * turn + index) for index in range(3)]
        costs = [np.float32(np.arange(100_000) != arrays[late].reshape(4, 1)) for arrays in layers]
        arguments = jax.device_put(([arrays[PAGES] for arrays in layers], layers, costs, greedy(4)))
        if turn == 0:  # The lowest two bits are those of the weights and the pages.
            settled = re.findall(r"AbsorbAndAttend.*settled = (\d+)", chain.lower(*arguments).compile().as_text())
            assert [int(bits) & 3 for bits in settled] == [3] * 3
        for arrays, result in zip(layers[1:], chain(*arguments)[1], strict=True):
            assert_right(V2_LITE, arrays, *result)

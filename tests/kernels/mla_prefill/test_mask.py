from functools import partial

import jax
import numpy as np
import pytest

from dsv2_kernels.mla_prefill import mask_shape, pack_mask
from tests.kernels.mla_prefill.formula import random_indices, random_spans


@pytest.mark.parametrize(
    ("queries", "keys", "padded", "words"),
    [
        (1, 0, 128, 1),
        (128, 0, 128, 4),
        (129, 0, 256, 5),
        (256, 257, 256, 9),
        (257, 64, 512, 9),
        (32768, 0, 32768, 1024),
    ],
)
def test_shape(queries, keys, padded, words):
    assert mask_shape(3, queries, keys) == (3, padded, words)


def test_exactly_the_named_keys_within_each_span_are_set():
    pack = jax.jit(partial(pack_mask, queries=150, keys=200))
    for seed in range(20):
        rng = np.random.default_rng(seed)
        spans, indices = random_spans(rng, 4, 150, 200), random_indices(rng, 150, 300, 90)
        first_keys = rng.integers(0, 100, 4, np.int32)
        want = np.zeros((4, 256, 7 * 32), np.uint8)
        for b in range(4):
            for i in range(spans.query_lens[b]):
                keys = indices[spans.query_starts[b] + i] - first_keys[b]
                want[b, i, keys[(keys >= 0) & (keys < spans.key_lens[b])]] = 1
        mask = np.asarray(pack(indices, spans, first_keys))
        np.testing.assert_array_equal(np.unpackbits(mask.view(np.uint8), axis=2, bitorder="little"), want)

"""Integers that a kernel is still writing when the next one starts: `sample` lets that start at once, and is slow."""

import numpy as np


def greedy(rows):
    """The arguments of `sample` after the logits."""
    zeros = np.zeros(rows, np.int32)
    return zeros.astype(np.float32), zeros, np.ones(rows, np.float32), np.zeros((rows, 2), np.uint32), zeros


def drawing_of(values):
    """The arguments with which `sample` gives these."""
    return np.float32(np.arange(100_000) == values[:, None]), *greedy(len(values))

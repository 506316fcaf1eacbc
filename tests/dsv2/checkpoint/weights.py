"""Comparing models' weights."""

import numpy as np

from dsv2.checkpoint.parameters import parameters


def bits(model):
    arrays = {path: np.asarray(parameter[...]) for path, parameter in parameters(model).items()}
    return {path: (array.dtype, array.shape, array.tobytes()) for path, array in arrays.items()}


def shardings(model):
    return {path: parameter.get_raw_value().sharding for path, parameter in parameters(model).items()}

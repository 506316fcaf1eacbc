"""The tiny checkpoints that scripts/make_checkpoints.py wrote with transformers, which documents their contents."""

from pathlib import Path

import numpy as np

CHECKPOINTS = Path(__file__).parent / "data" / "checkpoints"
QUANTISED = CHECKPOINTS.parent / "quantised"  # From scripts/make_quantised_checkpoints.py.
ADAPTERS = CHECKPOINTS.parent / "adapters"  # From scripts/make_adapters.py.
LLAMA = CHECKPOINTS.parent / "llama"
DENSE = ["v2-lite", "v2", "v3", "v3-fp8", "glm-4.7-flash", "youtu"]
SPARSE = ["v3.2", "glm-5", "glm-5.2"]
WITH_TOKENIZER = CHECKPOINTS / "v2-lite"


def expected(name, file="expected.npz"):
    with np.load(CHECKPOINTS / name / file) as arrays:
        return dict(arrays)

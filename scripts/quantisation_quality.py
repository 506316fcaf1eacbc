"""How much `quantize` and the fp8 cache raise a model's perplexity on a text, beside GGUF's Q4_0 on the same tensors.

    python scripts/quantisation_quality.py TEXT [--model SOURCE] [--tokens N] [--window N] [--only FORM ...]

Q4_0 needs the `gguf` package. Activations are float32, so that only the rounding in question counts.
"""

import argparse
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import dsv2
from dsv2.checkpoint.formats import is_quantisable
from dsv2.checkpoint.parameters import parameters
from dsv2.checkpoint.rounding import FORMATS

FP8_CACHE = "fp8-cache"
FORMS = ("Q4_0", *reversed(FORMATS), FP8_CACHE)


def through_q4_0(weight: np.ndarray) -> np.ndarray:
    """Each row is first scaled by a power of two, or Q4_0's float16 scales would lose a rewritten Llama's latent."""
    from gguf import GGMLQuantizationType, quants

    _, exponents = np.frexp(np.abs(weight).max(-1, keepdims=True))
    packed = quants.quantize(np.ldexp(weight, -exponents), GGMLQuantizationType.Q4_0)
    return np.ldexp(quants.dequantize(packed, GGMLQuantizationType.Q4_0), exponents)


def losses(source: str, form: str, text: str, count: int, window: int) -> np.ndarray:
    """The negative log-probability of each token. Every window starts with no context."""
    model = dsv2.load(source, dtype="float32", quantize=form if form in FORMATS else "none")
    for path, weight in parameters(model).items():
        if form == "Q4_0" and is_quantisable(path):
            weight[...] = jnp.asarray(through_q4_0(np.asarray(weight[...])))
    # A window takes four steps, so that most of what a token attends to is read back from the cache's pages.
    llm = dsv2.LLM(model, step_tokens=-(-window // 4), max_batch=1, cache_dtype="fp8" if form == FP8_CACHE else None)
    tokens = llm.tokenizer.encode(text)[: count + 1]
    windows = [tokens[start : start + window + 1] for start in range(0, len(tokens) - 1, window)]
    scores = llm.score([ids[:1] for ids in windows], [ids[1:] for ids in windows])
    return -np.concatenate([score.logprobs for score in scores])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--only", nargs="+", choices=FORMS, default=FORMS, help="to set beside the plain model")
    arguments = parser.parse_args()
    text, plain = arguments.text.read_text(encoding="utf-8"), None
    for form in ("none", *arguments.only):
        found = losses(arguments.model, form, text, arguments.tokens, arguments.window)
        plain = found if plain is None else plain
        rise, error = np.expm1((found - plain).mean()), (found - plain).std() / np.sqrt(len(found))
        print(f"{form:9} perplexity {np.exp(found.mean()):.3f}  {rise:+.2%} ± {error:.2%}", flush=True)


if __name__ == "__main__":
    main()

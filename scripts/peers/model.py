"""transformers at DeepSeek-V2-Lite's shape with random weights, timed as `dsv2 bench model` times ours."""

import statistics
import time

import torch
import transformers

REPEATS, STEPS = 3, 32


def v2_lite(layers: int = 27) -> transformers.PreTrainedModel:
    yarn = {"factor": 40.0, "mscale": 0.707, "mscale_all_dim": 0.707, "original_max_position_embeddings": 4096}
    config = transformers.DeepseekV2Config(
        first_k_dense_replace=1,
        hidden_size=2048,
        intermediate_size=10944,
        max_position_embeddings=163840,
        moe_intermediate_size=1408,
        n_group=1,
        n_routed_experts=64,
        n_shared_experts=2,
        num_attention_heads=16,
        num_experts_per_tok=6,
        num_hidden_layers=layers,
        q_lora_rank=None,
        rope_parameters={"rope_type": "yarn", "rope_theta": 10000.0, "beta_fast": 32.0, "beta_slow": 1.0, **yarn},
        topk_group=1,
        vocab_size=102400,
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def generate_seconds(model: transformers.PreTrainedModel, batch: int, length: int, new: int, **options: str) -> float:
    prompts = torch.randint(100, 100_000, (batch, length), device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    model.generate(prompts, min_new_tokens=new, max_new_tokens=new, do_sample=False, pad_token_id=0, **options)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def prefill(model: transformers.PreTrainedModel, length: int) -> float:
    _, *times = (generate_seconds(model, 1, length, 1) for _ in range(1 + REPEATS))
    return statistics.median(times)


def compiled_decode(model: transformers.PreTrainedModel, context: int) -> float:
    """One sequence with a static cache, for which `generate` compiles the step into a CUDA graph."""

    def run(new: int) -> float:
        return generate_seconds(model, 1, context, new, cache_implementation="static")

    for new in (4 + STEPS, 4):  # The longer first: it sizes the cache, so the shorter compiles nothing new.
        run(new)
    return statistics.median(run(4 + STEPS) - run(4) for _ in range(REPEATS)) / STEPS


def figures() -> dict[str, float]:
    model = v2_lite()
    prefills = {f"prefill {length}": prefill(model, length) for length in (4096, 16384)}
    return {**prefills, "decode 1x1024": compiled_decode(model, 1024)}
